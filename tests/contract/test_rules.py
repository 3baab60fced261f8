"""What each rule computes."""

import numpy as np
import pytest

import pyrift
from tests.support.model import Model, random_arrays
from tests.support.variants import ADAM, ADAMW, RMSPROP, SGD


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
    [ADAM.using(weight_decay=0.1), ADAMW.using(amsgrad=True), RMSPROP.using(momentum=0.9)],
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
    model = Model(device, rule, weight_decay=0).train(1)
    before = model.values()["bias"]
    model.checked_step()
    assert (model.values()["bias"] != before).all()


@pytest.mark.parametrize("epsilon", [1e-8, 1e-15, 1e-40])
@pytest.mark.parametrize(("rule", "slot"), [(ADAM, "exp_avg_sq"), (RMSPROP, "square_avg")], ids=str)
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
