"""16-bit arrays give float32's results, rounded once."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pyrift import losses
from tests.reference import loss_oracle
from tests.reference.loss_oracle import CASES, INFO_NCE
from tests.support.loss_runs import TOLERANCE, assert_close, put, run


@pytest.fixture(params=[ml_dtypes.bfloat16, np.float16], ids=["bfloat16", "float16"])
def half(request, device):
    if device.name == "cupy" and request.param is ml_dtypes.bfloat16:
        pytest.importorskip("cupy", minversion="14")
    return request.param


def narrowed(item, half):
    return item.astype(half) if isinstance(item, np.ndarray) and item.dtype.kind == "f" else item


def widened(item, half):
    return item.astype(np.float64) if getattr(item, "dtype", None) == half else item


def expect(name, inputs, options, half, **shared):
    wide = [widened(array, half) for array in inputs]
    options, shared = ({k: widened(v, half) for k, v in d.items()} for d in (options, shared))
    return loss_oracle.evaluate(name, wide, options, **shared)


def assert_rounded_once(actual, expected, dtype):
    assert actual.dtype == dtype
    sizes, limits = abs(expected), ml_dtypes.finfo(dtype)
    rounding = np.maximum(float(limits.eps) * sizes, float(limits.smallest_subnormal)) / 2
    allowed = rounding + TOLERANCE["float32"] * (sizes + sizes.max())
    assert (abs(actual.astype(np.float64) - expected) <= allowed).all()


@pytest.mark.parametrize("case", [*CASES, INFO_NCE], ids=str)
@pytest.mark.parametrize("shape", [(70, 3), (37, 131), (2, 70_001)], ids=str)
@pytest.mark.parametrize("narrow", ["all", "first", "others"])
def test_any_mixture_with_float32(device, half, case, shape, narrow):
    (first, *others), options = case.sample(shape, np.float32)
    if narrow != "others":
        first = first.astype(half)
    if narrow != "first":
        others = [narrowed(array, half) for array in others]
        options = {key: narrowed(option, half) for key, option in options.items()}
    inputs = first, *others
    value, gradients = run(device, case.name, *inputs, **options, upstream=3)
    expected = expect(case.name, inputs, options, half, upstream=3)
    assert_close(value, expected[0], np.float32)
    for ours, theirs, array in zip(gradients, expected[1], inputs, strict=False):
        assert_rounded_once(ours, theirs, array.dtype)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("offset", [0, 1, 2])
def test_terms_are_float32_and_out_may_be_the_input(device, half, case, offset):
    inputs, options = case.sample((5, 301), np.float32)
    inputs = [narrowed(array, half) for array in inputs]
    terms = expect(case.name, inputs, options, half, reduction="none")[0]
    shared = {"reduction": "none", "upstream": np.cos(terms).astype(half)}
    expected = expect(case.name, inputs, options, half, **shared)
    memory = np.full(inputs[0].size + offset + 1, 7, half)
    memory[offset:-1] = inputs[0].ravel()
    whole, first = device.put_together(memory, memory[offset:-1].reshape(5, 301))
    second = put(device, inputs[1])
    out = (first, second) if case.gradient_count == 2 else first
    values, gradients = run(
        device, case.name, first, second, *inputs[2:], **options, **shared, out=out
    )
    assert values.dtype == np.float32
    assert_close(values, expected[0], np.float32)
    for ours, theirs in zip(gradients, expected[1], strict=True):
        assert_rounded_once(ours, theirs, half)
    assert (np.delete(device.get(whole), np.s_[offset:-1]) == 7).all()


def test_every_number_is_read_and_written_exactly(device, half):
    numbers = np.arange(1 << 16, dtype=np.uint16).view(half)
    with np.errstate(invalid="ignore"):
        wide = numbers.astype(np.float32)
        is_kept = ~(abs(wide) < np.finfo(np.float32).tiny)
    zeros = device.put(np.zeros_like(wide))
    out = device.put(np.zeros_like(wide))
    losses.reparameterize(device.put(numbers), zeros, zeros, out=out)
    assert_array_equal(device.get(out)[is_kept], wide[is_kept])

    finite = np.sort(wide[is_kept & np.isfinite(wide)])
    ties = finite[:-1] / 2 + finite[1:] / 2
    ties = ties[abs(ties) > 1e-37]
    wide = np.concatenate([ties, np.nextafter(ties, 0), np.float32([3.4e38, -np.inf, np.nan])])
    zeros, out = device.put(np.zeros_like(wide)), device.put(np.zeros(wide.size, half))
    losses.reparameterize(device.put(wide), zeros, zeros, out=out)
    with np.errstate(over="ignore"):
        assert_array_equal(device.get(out).astype(np.float32), wide.astype(half).astype(np.float32))


def test_upstream_is_applied_before_float16_underflows(device):
    logits, labels = np.zeros((4096, 2), np.float16), np.zeros(4096, np.int64)
    logits[:, 0] = 12  # the gradient of the mean is 1.5e-9, and float16 ends at 6e-8
    value, (gradient,) = run(device, "cross_entropy", logits, labels, upstream=2**20)
    assert value == pytest.approx(np.log1p(np.exp(-12)), rel=1e-6)
    assert (gradient == np.float16(2**8 / (1 + np.exp(12))) * np.float16([-1, 1])).all()


def test_reparameterize(device, half):
    arrays = np.random.default_rng(0).normal(size=(4, 1001)).astype(half)
    mean, log_variance, noise, upstream = arrays.astype(np.float64)
    placed = [device.put(array.copy()) for array in arrays]
    spread = np.exp(log_variance / 2) * noise
    assert_rounded_once(device.get(losses.reparameterize(*placed[:3])), mean + spread, half)
    for_mean, for_log_variance = map(device.get, losses.reparameterize_backward(*placed[1:]))
    assert_rounded_once(for_mean, upstream, half)
    assert_rounded_once(for_log_variance, upstream * spread / 2, half)
