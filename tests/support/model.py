"""Parameters on a device under an optimizer, with every step checked against the oracle."""

from contextlib import contextmanager

import numpy as np
import pytest

import pyrift
from tests.reference import decoder, oracle

SHAPES = {"matrix": (7, 19), "bias": (5,), "scalar": (), "empty": (0, 3)}


def normal(rng, shape, dtype):
    drawn = np.float64 if dtype == np.float64 else np.float32
    return rng.standard_normal(shape, drawn).astype(dtype)


def random_arrays(seed, dtype=np.float32, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: normal(rng, shape, dtype) for name, shape in shapes.items()}


def bits(arrays):
    return {key: (array.dtype, array.shape, array.tobytes()) for key, array in arrays.items()}


def assert_stored(results, values, state):
    """Each of the oracle's results is what was stored, to within its format's rounding."""
    actual = decoder.decode(values, state)
    for key, (exact, tolerance) in results.items():
        with np.errstate(all="ignore"):
            rounding = decoder.rounding(key, np.abs(exact) + tolerance, values, state)
            if key.startswith("ema."):  # it may have taken in the value as that was stored
                value_key = key.replace("ema", "value", 1)
                size = np.abs(results[value_key].exact) + results[value_key].tolerance
                rounding = decoder.rounding(value_key, size, values, state)
            expected = oracle.Expected(exact, tolerance + np.where(tolerance < np.inf, rounding, 0))
        assert expected.admits(actual[key]).all(), f"{key} is {actual[key]}, not {expected}"


class Model:
    """`groups` maps each parameter's name to the overrides of a group of its own."""

    def __init__(self, device, variant, values=None, groups=None, **options):
        self.device, self.variant, self.groups = device, variant.using(**options), groups
        values = random_arrays(0) if values is None else values
        self.parameters = {
            name: pyrift.Parameter(device.put(value), device.put(np.zeros_like(value)))
            for name, value in values.items()
        }
        self.optimizer = self.variant(
            [pyrift.Group({name: self[name]}, **groups[name]) for name in values]
            if groups
            else self.parameters
        )

    def __getitem__(self, name):
        return self.parameters[name]

    def values(self):
        return {name: self.device.get(p.value) for name, p in self.parameters.items()}

    def gradients(self):
        present = {name: p for name, p in self.parameters.items() if p.gradient is not None}
        return {name: self.device.get(p.gradient) for name, p in present.items()}

    def write_gradients(self, gradients):
        for name, gradient in gradients.items():
            self.device.write(self[name].gradient, gradient)

    def randomize_gradients(self, seed):
        rng, old = np.random.default_rng([1, seed]), self.gradients()
        self.write_gradients({n: normal(rng, g.shape, g.dtype) for n, g in old.items()})

    def train(self, steps, *, checked=False):
        """Steps on random gradients that depend only on the step count."""
        for _ in range(steps):
            self.randomize_gradients(self.optimizer.step_count)
            self.checked_step() if checked else self.optimizer.step()
        return self

    def numbers(self):
        """What the stored bits stand for, by "value.<name>" and slot key."""
        return decoder.decode(self.values(), self.optimizer.state())

    def outcome(self):
        """Values and state, bit for bit."""
        return bits(self.values()), bits(self.optimizer.state())

    def snapshot(self):
        counts = self.optimizer.skipped_step_count, self.optimizer.slow_step_count
        return self.outcome(), bits(self.gradients()), counts, self.optimizer.options

    @contextmanager
    def refuses(self, error, match):
        """The block must raise, and change nothing."""
        before = self.snapshot()
        with pytest.raises(error, match=match):
            yield
        assert self.snapshot() == before

    def predict(self, gradients, gradient_scale=1.0):
        """The oracle's norm, its clip scale, and its results by "value.<name>" and state key."""
        rule, options = self.variant
        state, numbers = self.optimizer.state(), self.numbers()
        norm = oracle.norm(gradients.values(), gradient_scale)
        maximum = (oracle.DEFAULTS[rule] | options)["maximum_gradient_norm"]
        clip_scale, results = oracle.clip_scale(norm, maximum), {}
        for name, gradient in gradients.items():
            own = oracle.DEFAULTS[rule] | options | (self.groups[name] if self.groups else {})
            own["learning_rate"] *= own.pop("learning_rate_scale", 1)
            fields = oracle.slots(rule, own) + oracle.running_numbers(rule, own)
            slots = {field: numbers[f"{field}.{name}"] for field in fields}
            count = int(state.get(f"step.{name}", state["step"])) + 1
            scale = gradient_scale * clip_scale
            value = numbers[f"value.{name}"]
            expected = oracle.update(rule, own, value, gradient, scale, slots, count)
            results |= {f"{field}.{name}": result for field, result in expected.items()}
        return norm, clip_scale, results

    def checked_step(self, passed=None, *, gradient_scale=1.0):
        """Steps on the bound gradients, or on `passed` device arrays, and checks all results."""
        get = self.device.get
        gradients = {n: get(g) for n, g in passed.items()} if passed else self.gradients()
        norm, clip_scale, results = self.predict(gradients, gradient_scale)
        count, bound = self.optimizer.step_count, bits(self.gradients())

        stats = self.optimizer.step(passed, gradient_scale=gradient_scale)

        assert (stats.step, self.optimizer.step_count) == (count + 1, count + 1)
        assert not stats.skipped
        if self.variant.options.get("validation") != "none":
            assert stats.gradient_norm == pytest.approx(norm, rel=1e-6, abs=1e-320)
        assert stats.clip_scale == pytest.approx(clip_scale, rel=1e-6, abs=1e-320)
        assert_stored(results, self.values(), self.optimizer.state())
        if passed:
            assert bits({name: get(array) for name, array in passed.items()}) == bits(gradients)
            assert bits(self.gradients()) == bound
        else:
            assert not any(gradient.any() for gradient in self.gradients().values())
        return stats
