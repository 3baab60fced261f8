"""Clipping, scaling, refusing and skipping: the parts of a step that all rules share."""

import math

import numpy as np
import pytest

from pyrift import InvalidArgumentError, NonFiniteError
from tests.support.model import Model, random_arrays
from tests.support.variants import ADAM, RMSPROP, SGD

NONFINITE = [math.nan, math.inf, -math.inf]


def plant(device, array, element, number):
    data = device.get(array)
    data.flat[element] = number
    device.write(array, data)


@pytest.mark.parametrize(("maximum", "scale"), [(1, 0.2), (5, 1), (6, 1), (None, 1)])
def test_clipping_is_by_the_norm_over_all_groups(device, maximum, scale):
    zeros = {"a": np.zeros(1, np.float32), "b": np.zeros(1, np.float64)}
    groups = {"a": {}, "b": {}}
    model = Model(device, SGD, zeros, groups, learning_rate=1, maximum_gradient_norm=maximum)
    model.write_gradients({"a": 3, "b": 4})
    assert model.checked_step() == (1, 5, scale, False)
    assert [*model.values().values()] == pytest.approx([-3 * scale, -4 * scale])


def test_gradient_scale_undoes_loss_scaling_exactly(device, variant):
    plain, scaled = Model(device, variant), Model(device, variant)
    plain.write_gradients(random_arrays(1))
    scaled.write_gradients({name: 1024 * g for name, g in random_arrays(1).items()})
    assert scaled.checked_step(gradient_scale=1 / 1024) == plain.checked_step()
    assert scaled.outcome() == plain.outcome()


@pytest.mark.parametrize("scale", [0, -1, *NONFINITE, "2", None, True])
def test_a_bad_gradient_scale_is_refused(device, scale):
    model = Model(device, ADAM, on_nonfinite="skip")
    with model.refuses(InvalidArgumentError, "gradient_scale"):
        model.optimizer.step(gradient_scale=scale)


@pytest.mark.parametrize("number", NONFINITE)
@pytest.mark.parametrize("role", ["value", "gradient"])
def test_a_nonfinite_number_is_named_and_changes_nothing(device, rule, storage, role, number):
    model, untroubled = (Model(device, rule, **storage).train(1) for _ in range(2))
    model.randomize_gradients(1)
    array = getattr(model["matrix"], role)
    good = device.get(array)
    plant(device, array, 132, number)
    with model.refuses(NonFiniteError, f"element 132 of the {role} of 'matrix' is {number}"):
        model.optimizer.step()
    device.write(array, good)
    assert model.train(1).outcome() == untroubled.train(1).outcome()


def test_messages_number_elements_in_memory_order(device):
    model = Model(device, ADAM, {"p": np.zeros((2, 3), np.float32, order="F")})
    model.write_gradients({"p": np.float32([[0, np.nan, 0], [0, 0, 0]])})
    with model.refuses(NonFiniteError, "element 2 of"):
        model.optimizer.step()


@pytest.mark.parametrize("element", [0, 16, 132])
@pytest.mark.parametrize(("rule", "slot"), [(ADAM, "exp_avg_sq"), (RMSPROP, "square_avg")], ids=str)
def test_a_finite_gradient_that_overflows_state_is_refused(device, rule, slot, storage, element):
    model = Model(device, rule, maximum_gradient_norm=None, **storage).train(1)
    model.randomize_gradients(1)
    plant(device, model["matrix"].gradient, element, 1e21)
    with model.refuses(NonFiniteError, rf"element {element} of the {slot} of 'matrix'.*1e\+21"):
        model.optimizer.step()
    model.optimizer.maximum_gradient_norm = 1
    assert model.optimizer.step().gradient_norm == pytest.approx(1e21)


@pytest.mark.parametrize("validation", ["full", "gradients"])
def test_a_value_that_would_overflow_is_refused(device, dtype, validation):
    large = np.full(1, np.finfo(dtype).max * 0.75, dtype)
    values = {"fine": np.ones(3, dtype), "large": large}
    model = Model(device, SGD, values, learning_rate=1, validation=validation)
    model.write_gradients({"fine": 1, "large": -large})
    with model.refuses(NonFiniteError, "element 0 of the value of 'large'"):
        model.optimizer.step()
    model.write_gradients({"large": large})
    model.checked_step()
    assert model.values()["large"] == 0


def test_a_norm_beyond_double_is_an_overflow(device):
    model = Model(device, ADAM, {"p": np.ones(4)})
    model.write_gradients({"p": 1e308})
    with model.refuses(NonFiniteError, "norm overflows"):
        model.optimizer.step()
    model.checked_step(gradient_scale=0.5e-8)


@pytest.mark.parametrize("key", ["step", "step.bias"])
def test_a_count_that_would_overflow_is_refused(device, rule, key):
    model = Model(device, rule)
    model.optimizer.load_state(model.optimizer.state() | {key: 2**63 - 2})
    model.train(1, checked=True).randomize_gradients(0)
    with model.refuses(NonFiniteError, "step count"):
        model.optimizer.step()


def test_the_fast_path_returns_after_a_slow_step(device, rule):
    model = Model(device, rule, maximum_gradient_norm=1)
    model.write_gradients({"bias": 3e38})
    model.checked_step()
    assert model.train(3, checked=True).optimizer.slow_step_count == 1


@pytest.mark.parametrize("number", NONFINITE)
def test_a_skipped_step_only_zeroes_the_gradients(device, rule, storage, number):
    model = Model(device, rule, on_nonfinite="skip", **storage).train(1)
    before = model.outcome()
    model.randomize_gradients(1)
    plant(device, model["bias"].gradient, 4, number)
    stats = model.optimizer.step()
    assert (stats.step, stats.skipped, math.isfinite(stats.gradient_norm)) == (1, True, False)
    assert (model.outcome(), model.optimizer.skipped_step_count) == (before, 1)
    assert not any(gradient.any() for gradient in model.gradients().values())
    assert model.train(1).outcome() == Model(device, rule).train(2).outcome()


def test_an_overflow_is_skipped_and_passed_gradients_are_not_written(device):
    model = Model(device, ADAM, on_nonfinite="skip", maximum_gradient_norm=None)
    model.randomize_gradients(0)
    before, passed = model.snapshot(), device.put(np.full(5, 1e21, np.float32))
    assert model.optimizer.step({"bias": passed}).skipped
    assert model.snapshot()[:2] == before[:2]
    assert (device.get(passed) == np.float32(1e21)).all()


def test_a_skipped_first_step_leaves_no_trace(device):
    options = {"learning_rate": 0.1, "momentum": 0.9, "dampening": 0.5, "on_nonfinite": "skip"}
    model = Model(device, SGD, {"p": np.float32([1])}, **options)
    for gradient in (np.inf, 1):
        model.write_gradients({"p": gradient})
        model.optimizer.step()
    assert model.values()["p"] == pytest.approx(0.9)


def test_a_nonfinite_value_is_never_skipped(device):
    model = Model(device, ADAM, on_nonfinite="skip")
    model.write_gradients({"matrix": np.nan})
    plant(device, model["bias"].value, 1, np.inf)
    with model.refuses(NonFiniteError, "value of 'bias'"):
        model.optimizer.step()


@pytest.mark.parametrize("validation", ["gradients", "none"])
def test_validation_changes_no_ordinary_result(device, variant, validation):
    variant = variant.using(maximum_gradient_norm=None)
    expected = Model(device, variant).train(2).outcome()
    assert Model(device, variant, validation=validation).train(2).outcome() == expected


@pytest.mark.parametrize("learning_rate", [1e-3, 1e7], ids=["fast", "slow"])
@pytest.mark.parametrize("number", NONFINITE)
def test_validating_gradients_lets_a_bad_value_be(device, rule, number, learning_rate):
    options = {"validation": "gradients", "learning_rate": learning_rate, "ema_decay": 0}
    model, untroubled = Model(device, rule, **options), Model(device, rule, **options).train(1)
    plant(device, model["bias"].value, 0, number)
    assert model.train(1).outcome()[1] == untroubled.outcome()[1]
    assert (model.values()["bias"][1:] == untroubled.values()["bias"][1:]).all()
    model.write_gradients({"scalar": number})
    with model.refuses(NonFiniteError, "gradient of 'scalar'"):
        model.optimizer.step()


@pytest.mark.parametrize("rule", [ADAM, SGD.using(momentum=0.9), RMSPROP], ids=str)
def test_coupled_decay_never_carries_a_bad_value_into_state(device, rule):
    model = Model(device, rule, validation="gradients", weight_decay=0.1)
    plant(device, model["bias"].value, 0, np.nan)
    with model.refuses(NonFiniteError, "value of 'bias'"):
        model.optimizer.step()


def test_without_validation_nothing_is_measured(device):
    model = Model(device, SGD, validation="none")
    model.write_gradients({"scalar": np.nan})
    stats = model.optimizer.step()
    assert (stats.step, stats.clip_scale, math.isnan(stats.gradient_norm)) == (1, 1, True)
    assert np.isnan(model.values()["scalar"])


def test_zero_gradients_touches_nothing_else(device, rule):
    model = Model(device, rule).train(1)
    before = model.outcome()
    model.write_gradients({"matrix": 1, "bias": np.nan})
    model["scalar"].gradient = None
    model.optimizer.zero_gradients()
    assert not any(gradient.any() for gradient in model.gradients().values())
    assert model.outcome() == before
