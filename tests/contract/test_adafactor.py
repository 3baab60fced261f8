"""Adafactor, and with it the sums over rows, columns and whole tensors."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import pyrift
from tests.reference import adafactor as reference
from tests.reference import oracle
from tests.support.model import Model, bits, random_arrays
from tests.support.variants import HALVES, Variant

ADAFACTOR = Variant("Adafactor", {})
SLOTS = "variance", "row_var", "col_var"
SHAPES = {"matrix": (7, 19), "stack": (2, 3, 5), "bias": (5,), "scalar": (), "empty": (0, 3)}


def make(device, dtype=np.float32, shapes=SHAPES, **options):
    return Model(device, ADAFACTOR, random_arrays(0, dtype, shapes), **options)


def uneven_gradients(model, seed, size=1.0):
    """Rows and columns differ widely in size, so that a wrong factor shows."""
    rng, gradients = np.random.default_rng(seed), {}
    for name, old in model.gradients().items():
        gradient = size * rng.standard_normal(old.shape)
        for axis, length in enumerate(old.shape):
            gradient = gradient * np.exp(
                rng.uniform(-1, 1, (length,) + (1,) * (old.ndim - axis - 1))
            )
        gradients[name] = np.asarray(gradient, old.dtype)
    return gradients


def checked_step(model, gradients, gradient_scale=1.0):
    model.write_gradients(gradients)
    options, before, state = model.variant.options, model.numbers(), model.optimizer.state()
    norm = oracle.norm(gradients.values(), gradient_scale)
    scale = gradient_scale * oracle.clip_scale(norm, options.get("maximum_gradient_norm"))
    model.optimizer.step(gradient_scale=gradient_scale)
    after, dtypes = model.numbers(), {name: v.dtype for name, v in model.values().items()}
    for name, gradient in gradients.items():
        if not gradient.size:
            continue
        value = before[f"value.{name}"]
        slots = {slot: before[f"{slot}.{name}"] for slot in SLOTS if f"{slot}.{name}" in before}
        count = int(state.get(f"step.{name}", state["step"])) + 1
        own = options | (model.groups[name] if model.groups else {})
        expected, slots = reference.step(
            own, dtypes[name], value, gradient.astype(float) * scale, slots, count
        )
        precision = np.finfo(value.dtype)
        least = 2.0**-32 if dtypes[name] == np.float16 else precision.tiny
        tolerance = precision.eps * (np.abs(value) + 16 * np.abs(expected - value)) + least
        tolerance += 16 * precision.eps * own.get("weight_decay", 0) * np.abs(value)
        assert (np.abs(after[f"value.{name}"] - expected) <= tolerance).all(), name
        for slot, exact in slots.items():
            stored = after[f"{slot}.{name}"]
            np.testing.assert_allclose(stored, exact, 32 * precision.eps, precision.tiny)
            assert stored.shape == exact.shape
    assert not any(gradient.any() for gradient in model.gradients().values())


def train(model, steps, size=1.0):
    for _ in range(steps):
        checked_step(model, uneven_gradients(model, model.optimizer.step_count, size))
    return model


@pytest.mark.parametrize("dtype", [np.float32, np.float64, *HALVES], ids=lambda t: t.__name__)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"learning_rate": 0.7, "weight_decay": 0.1, "maximize": True, "maximum_gradient_norm": 2},
        {"beta2_decay": -0.3, "epsilon1": 0.5, "epsilon2": 3, "update_threshold": 1.1},
        {"beta2_decay": 0, "epsilon1": 1e-30, "validation": "gradients"},
        {"validation": "none", "ema_decay": 0.5},
    ],
    ids=lambda options: "-".join(options),
)
def test_steps_match_the_oracle(device, dtype, options):
    assert train(make(device, dtype, **options), 3).optimizer.slow_step_count == 0


@pytest.mark.parametrize("size", [1e-3, 1e-6, 1e-12])
def test_small_gradients_meet_the_floors(device, dtype, size):
    train(make(device, dtype), 2, size)


def test_a_first_step_by_hand(device):
    """The factors' product is [[1, 4], [1, 4]] exactly, and the values' root mean square is 5."""
    model = Model(device, ADAFACTOR, {"p": np.float32([[1, 7], [7, 1]])}, learning_rate=0.1)
    model.write_gradients({"p": np.float32([[1, -2], [-1, 2]])})
    model.optimizer.step()
    state = model.optimizer.state()
    assert model.values()["p"].tolist() == [[0.5, 7.5], [7.5, 0.5]]
    assert (state["row_var.p"].tolist(), state["col_var.p"].tolist()) == ([[2.5], [2.5]], [[1, 4]])


# Lines of one element, short ones, ones in several parts, and tensors of several tiles.
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1),
        (1, 70),
        (70, 1),
        (9, 50, 1, 1),
        (30, 41, 3, 3),
        (5, 3, 7, 7),
        (4, 300, 3),
        (3, 9001),
        (4200, 5),
        (2, 130, 1030),
        (2100, 17),
        (70_001,),
    ],
    ids=str,
)
def test_shapes(device, shape):
    train(make(device, shapes={"before": (3,), "p": shape, "after": (2, 2)}), 2)


def in_order(array, order):
    """A copy whose axes lie in memory in this order."""
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


@pytest.mark.parametrize("shape", [(40, 70), (2, 5, 3, 3), (3, 2, 1, 4), (2, 3, 4, 1)], ids=str)
def test_every_order_of_axes_gives_the_result_of_the_usual_one(device, shape):
    value = random_arrays(0, shapes={"p": shape})["p"]
    orders = itertools.permutations(range(len(shape)))
    model = Model(device, ADAFACTOR, {str(order): in_order(value, order) for order in orders})
    first = next(iter(model.parameters))
    for seed in range(2):
        checked_step(model, dict.fromkeys(model.parameters, uneven_gradients(model, seed)[first]))
    numbers = model.numbers()
    for key, each in numbers.items():
        assert (each == numbers[f"{key.partition('.')[0]}.{first}"]).all(), key


def test_state_moves_between_orders_of_axes(device):
    usual = train(make(device, shapes={"p": (4, 5, 3, 2)}), 2)
    other = Model(device, ADAFACTOR, {"p": in_order(usual.values()["p"], (3, 0, 2, 1))})
    other.optimizer.load_state(usual.optimizer.state())
    assert train(other, 1).outcome() == train(usual, 1).outcome()


def test_types_groups_and_counts_mix(device):
    values = {t.__name__: random_arrays(0, t)["matrix"] for t in (np.float32, bfloat16, np.float64)}
    groups = {"float32": {}, "bfloat16": {}, "float64": {"epsilon2": 5, "weight_decay": 0.2}}
    model = Model(device, ADAFACTOR, values, groups)
    gradient, model["float32"].gradient = model["float32"].gradient, None
    train(model, 1, 1e-3)
    model["float32"].gradient = gradient
    train(model, 2, 1e-3)


def test_only_factors_are_kept(device):
    optimizer = make(device, shapes={"matrix": (300, 200), "bias": (200,)}).optimizer
    assert set(optimizer.state()) == {"step", "variance.bias", "row_var.matrix", "col_var.matrix"}
    assert optimizer.state_payload_bytes == 4 * (300 + 200 + 200)


@pytest.mark.parametrize("epsilon1", [None, 1e-30, 0])
def test_rows_and_matrices_of_zeros_stay_where_they_are(device, dtype, epsilon1):
    model = make(device, dtype, epsilon1=epsilon1)
    before, gradients = model.values(), uneven_gradients(model, 0)
    gradients["matrix"][2] = gradients["matrix"][:, 3] = gradients["stack"][1] = 0
    gradients["bias"][0] = 0
    model.write_gradients(gradients)
    model.optimizer.step()
    for name, value in model.values().items():
        assert np.isfinite(value).all()
        assert ((value == before[name]) == (gradients[name] == 0)).all()


@pytest.mark.parametrize("epsilon1", [None, 0])
@pytest.mark.parametrize("dtype", [np.float32, *HALVES], ids=lambda t: t.__name__)
def test_ordinary_training_never_takes_the_double_path(device, dtype, epsilon1):
    optimizer = make(device, dtype, epsilon1=epsilon1).optimizer
    batches = [[device.put(g) for g in random_arrays(s, dtype, SHAPES).values()] for s in range(7)]
    for step in range(int(300 * device.effort)):
        optimizer.step(batches[step % len(batches)])
    assert optimizer.slow_step_count == 0


def test_steps_that_cannot_be_proved_are_still_right(device):
    values = random_arrays(0, shapes=SHAPES | {"long": (3, 3000)})
    huge = Model(device, ADAFACTOR, {name: value * 1e35 for name, value in values.items()})
    assert train(huge, 2).optimizer.slow_step_count == 2
    model = Model(device, ADAFACTOR, values)
    gradients = uneven_gradients(model, 0)
    gradients["long"][2, 2999] = 1e19  # whose square only just fits float32
    checked_step(model, gradients)
    assert model.optimizer.slow_step_count == 1


@pytest.mark.parametrize("shape", [(3, 3), (5, 40)], ids=str)
def test_a_huge_row_leaves_the_others_their_own_size(device, shape):
    """In float32, another row's factor over the mean of all would underflow."""
    model = make(device, shapes={"p": shape}, spike_factor=None)
    gradients = uneven_gradients(model, 0, 1e-4)
    gradients["p"][0] *= 1e21
    checked_step(model, gradients)
    model.optimizer.load_state(model.optimizer.state())  # so that the factors are measured
    train(model, 1, 1e-4)


def test_factors_whose_product_overflows_change_nothing(device):
    model = make(device, shapes={"p": (40, 40)})
    gradient = np.zeros((40, 40), np.float32)
    gradient[0] = gradient[:, 0] = 5e18
    model.write_gradients({"p": gradient})
    with model.refuses(pyrift.NonFiniteError, "variance of 'p' would overflow"):
        model.optimizer.step()


def test_a_tiny_rate_is_not_lost(device):
    value = np.full((2, 2), 1e-37, np.float32)
    model = Model(device, ADAFACTOR, {"p": value}, epsilon2=0, learning_rate=0.01)
    model.write_gradients({"p": 1})
    model.optimizer.step()
    np.testing.assert_allclose(model.values()["p"], 0.99e-37, 1e-6)


def test_a_huge_gradient_is_clipped_before_it_is_squared(device, dtype):
    model = make(device, dtype, maximum_gradient_norm=1)
    checked_step(model, uneven_gradients(model, 0, float(np.finfo(dtype).max) ** 0.9))


@pytest.mark.parametrize(
    ("gradient", "error", "message"),
    [
        (np.nan, pyrift.NonFiniteError, "gradient of 'stack'"),
        (1e30, pyrift.NonFiniteError, "variance of 'stack' would overflow float32"),
    ],
)
def test_a_bad_gradient_changes_nothing(device, gradient, error, message):
    model = train(make(device, ema_decay=0.9), 1)
    gradients = uneven_gradients(model, 1)
    gradients["stack"][1, 2, 3] = gradient
    model.write_gradients(gradients)
    with model.refuses(error, message):
        model.optimizer.step()

    skipping = train(make(device, on_nonfinite="skip"), 1)
    before = skipping.outcome()
    skipping.write_gradients(gradients)
    assert skipping.optimizer.step().skipped
    assert skipping.outcome() == before


@pytest.mark.parametrize(("dtype", "value"), [(np.float16, 65000), (np.float32, 3.39e38)])
def test_a_value_that_would_overflow_changes_nothing(device, dtype, value):
    model = Model(device, ADAFACTOR, {"p": np.full((3, 4), value, dtype)}, validation="gradients")
    gradient = np.ones((3, 4), dtype)
    gradient[1, 2] = -1
    model.write_gradients({"p": gradient})
    with model.refuses(pyrift.NonFiniteError, "element 6 of the value of 'p'"):
        model.optimizer.step()


def test_an_infinite_value_is_refused_as_it_would_spoil_its_whole_tensor(device):
    model = Model(device, ADAFACTOR, {"p": np.float32([1, -np.inf])}, validation="gradients")
    model.write_gradients({"p": 1})
    with model.refuses(pyrift.NonFiniteError, "element 1 of the value of 'p'"):
        model.optimizer.step()


def test_a_spike_is_scaled_down_before_it_reaches_the_factors(device):
    model = make(device).train(21)
    model.write_gradients(uneven_gradients(model, 0, 1e6))
    assert model.optimizer.step().clip_scale < 1e-5
    assert model.optimizer.spike_count == 1
    assert model.optimizer.state()["row_var.matrix"].max() < 10


def test_the_average_follows_the_values(device, dtype):
    model = train(make(device, dtype, ema_decay=0.75), 1)
    first = model.values()
    for name, value in train(model, 1).values().items():
        average = model.optimizer.state()[f"ema.{name}"]
        np.testing.assert_allclose(average, 0.75 * first[name] + 0.25 * value, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16], ids=lambda t: t.__name__)
def test_a_checkpoint_resumes_exactly(device, dtype, tmp_path):
    whole, resumed = make(device, dtype).train(2), make(device, dtype)
    pyrift.save_checkpoint(tmp_path / "run", whole.parameters, whole.optimizer)
    pyrift.load_checkpoint(tmp_path / "run", resumed.parameters, resumed.optimizer)
    assert resumed.optimizer.epsilon1 is None
    assert resumed.train(2).outcome() == whole.train(2).outcome()


def test_a_state_of_other_shapes_or_signs_is_refused(device):
    model = make(device).train(1)
    state = model.optimizer.state()
    for wrong, message in [
        ({"row_var.matrix": np.ones((7, 19), np.float32)}, r"not \(7, 1\)"),
        ({"col_var.matrix": -np.ones((1, 19), np.float32)}, "col_var of 'matrix'"),
        ({"variance.matrix": np.ones((7, 19), np.float32)}, "no state 'variance.matrix'"),
        ({"row_var.bias": np.ones(5, np.float32)}, "no state 'row_var.bias'"),
    ]:
        with model.refuses(pyrift.InvalidArgumentError, message):
            model.optimizer.load_state(state | wrong)


def test_it_steps_together_with_another_rule(device):
    joint, alone = make(device), make(device).train(1)
    other = Model(device, Variant("SGD", {}))
    joint.randomize_gradients(0)
    pyrift.step_together([joint.optimizer, other.optimizer])
    assert bits(joint.numbers()) == bits(alone.numbers())


@pytest.mark.parametrize(
    "options",
    [
        {"state_storage": "paged"},
        {"state_precision": "int8"},
        {"state_precision": "bfloat16"},
        {"capturable": True},
        {"beta2_decay": 0.1},
        {"update_threshold": 0.5},
        {"epsilon1": -1},
    ],
    ids=str,
)
def test_senseless_options_are_refused_by_name(device, options):
    with pytest.raises(pyrift.InvalidArgumentError, match=next(iter(options))):
        make(device, **options)
