"""A model under Muon, with every step checked against Muon's oracle."""

from contextlib import contextmanager

import numpy as np
import pytest

from pyrift._optimizer import multiplier
from tests.reference import decoder, muon_oracle, oracle
from tests.support.model import Model
from tests.support.variants import Variant

MUON = Variant("Muon", {})
SHAPES = {
    "wide": (5, 19),
    "twin": (5, 19),
    "tall": (16, 4),
    "square": (7, 7),
    "kernel": (6, 2, 3, 3),
    "row": (1, 6),
    "one": (1, 1),
    "empty": (0, 3),
}


def relative_error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def spectrum(rng, shape, decay):
    """A wide matrix whose singular values are 1, 2**-decay, 3**-decay and so on."""
    left, right = (np.linalg.qr(rng.standard_normal((side, shape[0])))[0] for side in shape)
    return left * np.arange(1.0, shape[0] + 1) ** -decay @ right.T


@contextmanager
def before_each_product(action):
    """Gives a list that grows by one with each product."""
    taken, multiply = [], multiplier._multiply

    def act_and_multiply(*arguments):
        action()
        taken.append(None)
        multiply(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiplier, "_multiply", act_and_multiply)
        yield taken


class MuonModel(Model):
    def __init__(self, device, values, groups=None, **options):
        super().__init__(device, MUON, values, groups, **{"learning_rate": 0.5} | options)

    def multiply_with(self, product_type=None, **tuning):
        optimizer, binding = self.optimizer, self.optimizer._binding
        library = binding.values.libraries[0]
        optimizer._multiplier = multiplier.Multiplier(
            library, binding.device, product_type, **tuning
        )
        optimizer._multiplier.attach(optimizer._handle)

    def checked_step(self, passed=None):
        get, options = self.device.get, self.variant.options
        gradients = {n: get(g) for n, g in passed.items()} if passed else self.gradients()
        norm = oracle.norm(gradients.values(), 1.0)
        scale = oracle.clip_scale(norm, options.get("maximum_gradient_norm"))
        before = self.numbers()

        stats = self.optimizer.step(passed)

        assert not stats.skipped and stats.clip_scale == pytest.approx(scale, rel=1e-6)
        assert passed or not any(gradient.any() for gradient in self.gradients().values())
        values, state, after = self.values(), self.optimizer.state(), self.numbers()
        for name, gradient in gradients.items():
            value_key, buffer_key = f"value.{name}", f"momentum_buffer.{name}"
            own = options | (self.groups[name] if self.groups else {})
            scaled = scale * gradient.astype(np.float64)
            value, buffer = muon_oracle.update(before[value_key], before[buffer_key], scaled, own)
            is_double = values[name].dtype == np.float64
            slack = 1e-14 if is_double else 1e-6
            rounding = decoder.rounding(buffer_key, np.abs(buffer) + slack, values, state)
            assert (np.abs(after[buffer_key] - buffer) <= slack + rounding).all(), name
            # Other types have bfloat16 directions, and may have bfloat16 products.
            allowed = 1e-10 if is_double else 0.03
            moved = np.linalg.norm(value - before[value_key])
            assert np.linalg.norm(after[value_key] - value) <= allowed * moved, name
        return stats
