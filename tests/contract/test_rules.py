"""What each rule computes."""

import numpy as np
import pytest

import pyrift
from tests.reference import oracle
from tests.support.model import Model, random_arrays
from tests.support.variants import ADAGRAD, ADAM, ADAMW, FORMATS, LION, PRECISIONS, RMSPROP, SGD


def test_steps_match_the_oracle(device, variant, dtype, storage):
    model = Model(device, variant, random_arrays(0, dtype), **storage).train(4, checked=True)
    assert model.optimizer.slow_step_count == 0


def test_passed_gradients_match_the_oracle_and_are_only_read(device, variant, dtype):
    model = Model(device, variant, random_arrays(0, dtype))
    model.randomize_gradients(0)
    for seed in (1, 2):
        model.checked_step({name: device.put(g) for name, g in random_arrays(seed, dtype).items()})


@pytest.mark.parametrize("epsilon", [1e-8, 1e-15])
@pytest.mark.parametrize(
    "rule",
    [ADAM.using(weight_decay=0.1), ADAMW.using(amsgrad=True), RMSPROP.using(momentum=0.9), ADAGRAD],
    ids=str,
)
def test_long_ordinary_runs_stay_on_the_fast_path(device, rule, epsilon):
    model = Model(device, rule, epsilon=epsilon)
    sizes = [0, 1e-20, 1e-6, 1e-3, 1, 1e4]
    batches = [
        [device.put(np.asarray(np.float32(size) * g)) for g in random_arrays(1).values()]
        for size in sizes
    ]
    steps = int(20_000 * device.effort)
    for step in range(steps):
        model.optimizer.learning_rate = 1e-3 * np.sin(np.pi * step / steps)
        model.optimizer.step(batches[step // 50 % len(batches)])
    assert (model.optimizer.step_count, model.optimizer.slow_step_count) == (steps, 0)


def test_late_steps_stay_on_the_fast_path(device, variant):
    model = Model(device, variant).train(1)
    model.optimizer.load_state(model.optimizer.state() | {"step": 2**62})
    assert model.train(2, checked=True).optimizer.slow_step_count == 0


@pytest.mark.parametrize(
    ("rule", "gradient", "expected"),
    [
        (ADAM.using(learning_rate=0.01), 100, 0.99),
        (ADAM.using(learning_rate=0.01), -0.001, 1.01),
        (ADAM.using(learning_rate=0.1, weight_decay=0.1), 0, 0.9),
        (ADAMW.using(learning_rate=0.1, weight_decay=0.1), 0, 0.99),
        (ADAM.using(learning_rate=0.1), 1e21, 0.9),
        (SGD.using(learning_rate=0.1, momentum=0.9, dampening=0.5), 1, 0.9),
        (RMSPROP, 5, 0.9),
        (LION.using(learning_rate=0.1, weight_decay=0.5), -0.1, 1.05),
        (ADAGRAD.using(learning_rate=0.1), -7, 1.1),
        (ADAGRAD.using(learning_rate=0.1, initial_accumulator_value=16), 3, 0.94),
    ],
    ids=str,
)
def test_a_first_step_from_one(device, rule, gradient, expected):
    model = Model(device, rule, {"p": np.float32([1])})
    model.write_gradients({"p": gradient})
    model.checked_step()
    assert model.values()["p"] == pytest.approx(expected, abs=3e-7)


def test_scalar_and_empty_tensors(device, storage):
    values = {str(shape): np.ones(shape, np.float32) for shape in [(), (1,), (0,)]}
    model = Model(device, ADAM, values, learning_rate=0.1, **storage)
    model.write_gradients(values)
    model.checked_step()
    assert [model.values()[name].item() for name in ("()", "(1,)")] == pytest.approx([0.9, 0.9])


def test_only_empty_tensors(device, rule, storage):
    model = Model(device, rule, {"p": np.ones(0, np.float32)}, **storage)
    assert model.checked_step() == (1, 0, 1, False)


def test_a_first_step_of_zeros_counts_and_moves_nothing(device, rule):
    model = Model(device, rule, weight_decay=0)
    values, _ = model.outcome()
    assert model.checked_step() == pyrift.StepStats(1, 0.0, 1.0, False)
    assert model.outcome()[0] == values


def test_a_later_zero_gradient_moves_values_through_momentum(device, rule):
    model = Model(device, rule, weight_decay=0).train(2)
    before = model.values()["bias"]
    model.checked_step()
    assert ((model.values()["bias"] != before) == (rule != ADAGRAD)).all()  # which has none


@pytest.mark.parametrize("epsilon", [1e-8, 1e-15, 1e-40])
@pytest.mark.parametrize(
    ("rule", "slot"), [(ADAM, "exp_avg_sq"), (RMSPROP, "square_avg"), (ADAGRAD, "sum")], ids=str
)
def test_a_positive_second_moment_is_never_stored_as_zero(device, rule, slot, dtype, epsilon):
    tiny = np.finfo(dtype).smallest_normal
    model = Model(device, rule, {"p": np.ones(2, dtype)}, epsilon=epsilon)
    model.write_gradients({"p": np.array([1e6 * tiny, 0], dtype)})
    for _ in range(2):
        model.checked_step()
        assert model.optimizer.state()[f"{slot}.p"].tolist() == [tiny, 0]


@pytest.mark.parametrize("epsilon", [1e-8, 1e-15])
def test_a_centered_variance_that_cancels_stays_finite(device, epsilon):
    model = Model(device, RMSPROP, centered=True, alpha=0.1, epsilon=epsilon)
    for _ in range(15):
        model.write_gradients(random_arrays(1))
        model.checked_step()


@pytest.mark.parametrize("kind", FORMATS, ids=str)
def test_ordinary_training_never_takes_the_double_path(device, rule, kind):
    """It lasts until the slack in the bounds of int8 state has made them be measured afresh."""
    values = random_arrays(0, kind.dtype)
    optimizer = Model(device, rule, values, state_precision=kind.precision).optimizer
    batches = [
        [device.put(g) for g in random_arrays(seed, kind.dtype).values()] for seed in range(7)
    ]
    for step in range(int(1000 * device.effort)):
        optimizer.step(batches[step % len(batches)])
    assert optimizer.slow_step_count == 0


@pytest.mark.parametrize("precision", PRECISIONS)
def test_adagrads_sum_starts_at_its_initial_value(device, dtype, precision):
    values = random_arrays(0, dtype, {"long": (70_000,), "short": (3,)})
    rule = ADAGRAD.using(initial_accumulator_value=0.1, state_precision=precision)
    model = Model(device, rule, values)
    sums, rounding = model.numbers()["sum.long"], 1e-7 if precision == "float32" else 2**-5
    assert sums == pytest.approx(0.1, rel=rounding)
    assert sums.mean(dtype=float) == pytest.approx(0.1, rel=1e-4)

    paged = Model(device, rule, values, state_storage="paged", page_size=192)
    loaded = Model(device, rule, values, initial_accumulator_value=5)
    loaded.optimizer.load_state(model.optimizer.state())
    assert model.outcome() == paged.outcome() == loaded.outcome()


@pytest.mark.parametrize("validation", ["gradients", "none"])
@pytest.mark.parametrize("rate", [1e-3, 1e-40], ids=["fast path", "double path"])
@pytest.mark.parametrize("kind", FORMATS, ids=str)
def test_an_infinite_value_stays_infinite(device, rule, kind, rate, validation):
    """Coupled decay is left out: it carries the infinity into the state, as it does in torch."""
    decay = 0.1 if rule.rule in oracle.DECOUPLED_DECAY else 0
    rule = rule.using(learning_rate=rate, weight_decay=decay, validation=validation)
    rule = rule.using(state_precision=kind.precision, maximum_gradient_norm=None)
    # Whole vectors, blocks and warps, and a tail.
    shapes = {"whole": (256,), "ragged": (83,)}
    finite = random_arrays(0, kind.dtype, shapes)
    masked = {name: value.copy() for name, value in finite.items()}
    for value in masked.values():
        value[1::4], value[2::4] = -np.inf, np.inf
    model, plain = Model(device, rule, masked).train(3), Model(device, rule, finite).train(3)

    for name, value in model.values().items():
        is_masked = np.isinf(masked[name])
        assert (value[is_masked] == masked[name][is_masked]).all()
        # The proof refuses an infinite float16, so its neighbours are computed in double.
        tolerance = 2**-10 if kind.dtype == np.float16 else 0
        neighbours = plain.values()[name][~is_masked].astype(float)
        assert value[~is_masked].astype(float) == pytest.approx(neighbours, rel=tolerance, abs=0)
    assert all(
        np.isfinite(x).all()
        for key, x in model.numbers().items()
        if not key.startswith(("value.", "ema."))
    )
