"""Cross-entropy's cap, temperature and entropy, where the oracle's cases do not reach."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pyrift._losses.cross_entropy import Entropy, make_options, run_cross_entropy
from tests.reference import loss_oracle
from tests.support.loss_runs import assert_close, check, run


def with_entropy(device, logits, labels, upstream, entropy_upstream, **settings):
    """The terms, the entropies and the gradient, which replaces the logits."""
    logits, entropies = device.put(logits), device.put(np.full_like(upstream, 7))
    entropy = Entropy(entropies, device.put(entropy_upstream))
    arguments = logits, device.put(labels), None, make_options(**settings)
    terms, _ = run_cross_entropy(*arguments, "none", True, logits, device.put(upstream), entropy)
    return map(device.get, (terms, entropies, logits))


@pytest.mark.parametrize("shape", [(1, 1), (301, 3), (37, 131), (3, 2101), (2, 70_001)], ids=str)
@pytest.mark.parametrize("settings", [{}, {"temperature": 0.7, "softcap": 4.0}], ids=str)
def test_entropy_and_temperature_match_the_oracle(device, dtype, shape, settings):
    (logits, labels), _ = loss_oracle.CASES[0].sample(shape, dtype)
    upstream, other = np.random.default_rng(1).normal(size=(2, shape[0])).astype(dtype)
    terms, entropies, gradient = with_entropy(device, logits, labels, upstream, other, **settings)
    kept = labels != -100
    own = loss_oracle.evaluate("cross_entropy", (logits, labels), settings, "none", upstream)
    entropy = loss_oracle.evaluate("entropy", (logits,), settings, "none", other * kept)
    assert_close(terms, own[0], dtype)
    assert_close(entropies, entropy[0] * kept, dtype)
    assert_close(gradient, own[1][0] + entropy[1][0], dtype)


@pytest.mark.parametrize("columns", [4, 300])
def test_masked_logits_and_ignored_rows_leave_no_nan(device, dtype, columns):
    logits = np.full((3, columns), -math.inf, dtype)
    logits[0, [1, -1]], logits[1], logits[2, :2] = 5, math.nan, (0, 50)
    factors = np.array([1, math.inf, 1], dtype)
    labels = np.array([1, -100, 1])
    terms, entropies, gradient = with_entropy(device, logits, labels, factors, factors)
    tail = math.exp(-50)
    assert_allclose(terms, [math.log(2), 0, tail], 1e-5)
    assert_allclose(entropies, [math.log(2), 0, 51 * tail], 1e-5)
    expected = np.zeros_like(logits)
    expected[0, [1, -1]], expected[2, :2] = (-0.5, 0.5), (51 * tail, -51 * tail)
    assert_allclose(gradient, expected, 1e-5)


@pytest.mark.parametrize("softcap", [0.1, 30, 1e6])
def test_a_cap_is_accurate_whatever_its_size(device, dtype, softcap):
    inputs, _ = loss_oracle.CASES[0].sample((20, 150), dtype)
    check(device, "cross_entropy", inputs, {"softcap": softcap})


def test_a_cap_tames_infinities_and_keeps_a_nan(device, dtype):
    logits = np.array([[math.inf, -math.inf], [math.nan, 0]], dtype)
    options = {"softcap": 1.0, "reduction": "none"}
    terms, (gradient,) = run(device, "cross_entropy", logits, np.array([1, 1]), **options)
    assert_allclose(terms, [math.log(1 + math.e**2), math.nan], 1e-6)
    assert_allclose(gradient, [[0, 0], [math.nan] * 2])
