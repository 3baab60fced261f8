"""A gradient that is a list of rows takes the step that its dense form takes."""

import numpy as np
import pytest

import pyrift
from pyrift import InvalidArgumentError, NonFiniteError, SparseRows
from tests.support.model import Model, assert_stored, bits, normal, random_arrays
from tests.support.variants import ADAM, FORMATS, SGD, Variant

# The rows straddle blocks of int8 state, and the last block is not whole.
SHAPES = {"table": (45, 3, 7), "bias": (5,)}
ADAGRAD = Variant("Adagrad", {"learning_rate": 0.1, "initial_accumulator_value": 0.1})
PLAIN_SGD = Variant("SGD", {"learning_rate": 0.1})
RESTING = [PLAIN_SGD, ADAGRAD, ADAGRAD.using(learning_rate_decay=0.5, maximize=True)]
MOVING = [
    PLAIN_SGD.using(momentum=0.9),
    PLAIN_SGD.using(weight_decay=0.1),
    ADAGRAD.using(ema_decay=0.5),
    ADAM,
]
BATCHES = [[44, 3, 4, 3, 20, 0], [], [7] * 11 + [8, 30, 7], list(range(45))]


def dense(indices, rows, shape=SHAPES["table"]):
    whole = np.zeros(shape, rows.dtype)
    np.add.at(whole, np.array(indices, int), rows)
    return whole


def eighths(seed, count, dtype=np.float32):
    """Their sums are exact in any order."""
    return (np.random.default_rng(seed).integers(-16, 17, (count, 3, 7)) / 8).astype(dtype)


def assert_same_as_dense(device, variant, format, **options):
    options["state_precision"] = format.precision
    ours, theirs = (
        Model(device, variant, random_arrays(0, format.dtype, SHAPES), **options) for _ in range(2)
    )
    for step, indices in enumerate(BATCHES * 2):
        rows, bias = eighths(step, len(indices)), device.put(np.full(5, 0.5, np.float32))
        whole = device.put(dense(indices, rows))
        table = whole if step == 4 else SparseRows(indices, device.put(rows))
        assert ours.optimizer.step([table, bias]) == theirs.optimizer.step([whole, bias])
        assert bits(ours.values()) == bits(theirs.values())
        assert bits(ours.numbers()) == bits(theirs.numbers())


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("variant", RESTING + MOVING, ids=str)
def test_the_step_is_the_dense_one_bit_for_bit(device, variant, format):
    assert_same_as_dense(device, variant, format)


@pytest.mark.parametrize("format", FORMATS[::2], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"maximum_gradient_norm": 1}, {"epsilon": 1e-30}, {"state_storage": "paged", "page_size": 64}],
    ids=["clipped", "in double", "paged"],
)
def test_under_other_options(device, format, options):
    assert_same_as_dense(device, ADAGRAD, format, **options)


def test_rows_may_lie_across_allocations_of_paged_state(device):
    shape, indices = (3000, 1000), [2097, 2098, 2999, 0]  # the first allocation ends in row 2097
    paged = {"state_storage": "paged", "page_size": 4096}
    models = [Model(device, ADAGRAD, {"w": np.zeros(shape, np.float32)}, **o) for o in (paged, {})]
    rows = device.put(normal(np.random.default_rng(0), (4, 1000), np.float32))
    for model in models:
        model.optimizer.step([SparseRows(indices, rows)])
    assert models[0].outcome() == models[1].outcome()
    assert np.flatnonzero(models[0].values()["w"].all(1)).tolist() == sorted(indices)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rows_of_any_type_and_layout_match_the_oracle(device, dtype, order):
    table = random_arrays(0, shapes={"table": (45, 7, 3)})["table"].swapaxes(1, 2)
    model = Model(device, ADAGRAD, {"table": table}, maximum_gradient_norm=1)
    indices = np.array([[9, 0], [2, 0], [9, 0], [9, 0]], np.uint8)[:, 0]
    rows = eighths(0, 4, dtype).copy(order)
    norm, _, results = model.predict({"table": dense(indices, rows)})
    stats = model.optimizer.step([SparseRows(indices, device.put(rows))])
    assert stats.gradient_norm == pytest.approx(norm, rel=1e-6)
    assert_stored(results, model.values(), model.optimizer.state())


@pytest.mark.parametrize("variant", RESTING, ids=str)
def test_other_rows_are_not_even_read(device, variant):
    model = Model(device, variant, random_arrays(0, shapes=SHAPES))
    table = model.values()["table"]
    table[9, 0, 1] = np.nan
    device.write(model["table"].value, table)
    rows = device.put(eighths(0, 2))
    model.optimizer.step({"table": SparseRows([8, 10], rows)})
    with model.refuses(NonFiniteError, "element 190 of the value of 'table'"):
        model.optimizer.step({"table": SparseRows([8, 9], rows)})


@pytest.mark.parametrize("variant", [PLAIN_SGD, MOVING[0]], ids=str)
def test_a_bad_step_names_the_element_and_changes_nothing(device, variant):
    model = Model(device, variant, random_arrays(0, np.float16, SHAPES))
    rows = eighths(0, 3)
    rows[2, 0, 1] = np.inf
    with model.refuses(NonFiniteError, "element 190 of the gradient of 'table' is inf"):
        model.optimizer.step({"table": SparseRows([30, 2, 9], device.put(rows))})
    rows[:] = 0
    rows[::2, 0, 1] = 4e5  # only their sum is too much
    with model.refuses(NonFiniteError, "element 190 .* overflow float16; its gradient is 800000"):
        model.optimizer.step({"table": SparseRows([9, 2, 9], device.put(rows))})


@pytest.mark.parametrize(
    ("indices", "shape", "words"),
    [
        ([0, 45], (2, 3, 7), "index 1 of the gradient of 'table' is 45, and there are 45 rows"),
        ([-1, 0], (2, 3, 7), "index 0 .* is -1"),
        ([0.0, 1.0], (2, 3, 7), "vector of integers"),
        ([[0, 1]], (2, 3, 7), "vector of integers"),
        ([0, 1], (3, 3, 7), r"shape \(3, 3, 7\), not \(2, 3, 7\)"),
    ],
)
def test_bad_rows_are_refused(device, indices, shape, words):
    model = Model(device, SGD, random_arrays(0, shapes=SHAPES))
    with model.refuses(InvalidArgumentError, words):
        model.optimizer.step({"table": SparseRows(indices, device.put(np.ones(shape)))})


def test_a_value_whose_rows_are_not_in_one_piece_is_refused(device):
    model = Model(device, SGD, {"table": np.ones((4, 3), order="F")})
    with model.refuses(InvalidArgumentError, "outermost in memory"):
        model.optimizer.step([SparseRows([0], device.put(np.ones((1, 3))))])


def test_a_lone_table_takes_its_rows_bare_as_it_does_an_array(device):
    table = device.put(np.zeros((3, 1)))
    pyrift.SGD(table, learning_rate=1).step(SparseRows([1], device.put(np.ones((1, 1)))))
    assert device.get(table).tolist() == [[0], [-1], [0]]


def test_only_a_step_takes_them(device):
    rows = SparseRows([0], device.put(np.ones((1, 3))))
    with pytest.raises(InvalidArgumentError, match="only be passed to a step"):
        pyrift.GradientAccumulator([device.put(np.ones((4, 3)))]).add([rows])
    with pytest.raises(InvalidArgumentError, match="only be passed to a step"):
        pyrift.global_gradient_norm([rows])


def test_optimizers_step_together_under_one_norm(device):
    models = [Model(device, PLAIN_SGD, {"w": np.zeros((4, 1))}) for _ in range(2)]
    gradients = [[SparseRows([2, 2], device.put(np.array([[1.0], [x]])))] for x in (2, 3)]
    stats = pyrift.step_together([model.optimizer for model in models], gradients)
    assert stats.gradient_norm == 5
    assert [model.values()["w"][2, 0] for model in models] == pytest.approx([-0.3, -0.4])
