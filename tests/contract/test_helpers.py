"""The norm, clipping and the accumulator."""

import math

import numpy as np
import pytest

from pyrift import (
    GradientAccumulator,
    InvalidArgumentError,
    NonFiniteError,
    Parameter,
    clip_gradient_norm,
    clip_gradient_value,
    global_gradient_norm,
)
from tests.reference import oracle
from tests.support.model import Model, bits, random_arrays
from tests.support.variants import ADAM

clips = pytest.mark.parametrize("clip", [clip_gradient_norm, clip_gradient_value])


@pytest.mark.parametrize(
    ("gradients", "expected"),
    [
        ([np.broadcast_to(np.float32(0.1), 2**22)], 204.8),
        ([np.float32([3e19, 4e19])], 5e19),
        ([np.float32([3e38] * 4)], 6e38),
        ([np.float32([3 * 2.0**-149, 4 * 2.0**-149])], 5 * 2.0**-149),
        ([np.array([3e300]), np.array([4e300]), np.float32([1e38])], 5e300),
        ([np.array([3e-300]), np.array([4e-300]), np.float32([0])], 5e-300),
        ([np.array([3 * 5e-324, 4 * 5e-324])], 5 * 5e-324),
        ([np.array([1e-300]), np.float32([2])], 2),
        ([np.float16([3, 4])], 5),
        ([np.zeros(0), np.zeros(3)], 0),
        ([], 0),
        ([np.array([1e308] * 4)], math.inf),
        ([np.float32([1, -np.inf])], math.inf),
        ([np.array([1e300]), np.float32([np.nan])], math.nan),
    ],
)
def test_the_norm_neither_drifts_nor_overflows(device, gradients, expected):
    norm = global_gradient_norm([device.put(gradient.copy()) for gradient in gradients])
    assert norm == pytest.approx(expected, rel=1e-7, abs=0, nan_ok=True)


def test_the_norm_takes_any_listing_and_equals_the_steps(device):
    model = Model(device, ADAM)
    model.randomize_gradients(0)
    model["scalar"].gradient = None
    before, parameters = model.snapshot(), model.parameters
    arrays = {name: parameter.gradient for name, parameter in parameters.items()}
    norms = set(map(global_gradient_norm, [parameters, parameters.values(), arrays]))
    norms.add(global_gradient_norm(array for array in arrays.values()))
    assert model.snapshot() == before
    assert norms == {model.checked_step().gradient_norm}


def test_clipping_scales_all_tensors_together(device, dtype):
    a, b = device.put(np.array([3], dtype)), device.put(np.array([4], dtype))
    assert clip_gradient_norm([a, Parameter(device.put(np.ones(1)), b), None], 1) == 5
    assert [device.get(a).item(), device.get(b).item()] == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize(
    ("gradient", "maximum"),
    [(np.float32([3e38, 2e38]), 1e-3), (np.array([3e300, 4e300]), 1), (np.float32([3e38]), 1e-30)],
)
def test_clipping_by_a_factor_below_the_float_range(device, gradient, maximum):
    array = device.put(gradient)
    norm = clip_gradient_norm([array], maximum)
    assert norm == pytest.approx(oracle.norm([gradient]))
    np.testing.assert_allclose(device.get(array), gradient.astype(float) / norm * maximum, 2e-7)


@clips
@pytest.mark.parametrize("limit", [100, 1e300])
def test_gradients_within_the_limit_keep_their_bits(device, clip, limit):
    gradient = np.float32([1, -0.0, 1e-45, -50])
    array = device.put(gradient)
    clip([array], limit)
    assert device.get(array).tobytes() == gradient.tobytes()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("clip", "expected"),
    [(clip_gradient_norm, [-1.5, 9, 2, 9]), (clip_gradient_value, [-2.5, 9, 2.5, 9])],
)
def test_clipping_writes_through_a_sliced_view(device, dtype, clip, expected):
    base = np.array([-3, 9, 4, 9], dtype)
    whole, sliced = device.put_together(base, base[::2])
    clip([sliced], 2.5)
    assert device.get(whole).tolist() == expected


@clips
def test_refused_clipping_changes_nothing(device, clip):
    base = np.full(8, 5, np.float32)
    whole, first, middle, even = device.put_together(base, base[:4], base[3:], base[::2])
    for gradients, limit, error, match in [
        ({"a": first, "b": device.put(np.array([1, np.nan]))}, 1, NonFiniteError, "1 of.*'b'"),
        ({"a": even, "b": device.put(np.float32([np.inf]))}, 1, NonFiniteError, "'b' is inf"),
        ({"a": first, "b": first}, 1, InvalidArgumentError, "share memory"),
        ({"a": first, "b": middle}, 1, InvalidArgumentError, "'a'.*'b'"),
        ({"a": first, "b": even}, 1, InvalidArgumentError, "share memory"),
        ({"a": first, "b": device.put(np.ones(2, int))}, 1, InvalidArgumentError, "'b' is int64"),
        *(([first], bad, InvalidArgumentError, "must be") for bad in (-1, 0, math.nan, None)),
    ]:
        with pytest.raises(error, match=match):
            clip(gradients, limit)
        assert (device.get(whole) == 5).all()


def test_the_mean_is_weighted_and_ready_for_a_step(device, dtype):
    model = Model(device, ADAM, {n: v.copy("F") for n, v in random_arrays(0, dtype).items()})
    accumulator = GradientAccumulator(model.parameters)
    for weights in ([3, 0, 1, 0.5], [1e-60, 1e-60]):
        batches = [random_arrays(seed) for seed in range(len(weights))]
        for batch, weight in zip(batches, weights, strict=True):
            accumulator.add([device.put(gradient) for gradient in batch.values()], weight)
        mean = accumulator.mean()
        assert list(mean) == list(model.parameters)
        for name, array in mean.items():
            stacked = np.array([batch[name] for batch in batches], np.float64)
            expected = np.tensordot(weights, stacked, 1) / sum(weights)
            actual = device.get(array)
            assert actual.dtype == dtype
            np.testing.assert_allclose(actual, expected, rtol=0, atol=8 * np.finfo(dtype).eps)
        model.checked_step(mean)


def test_micro_batches_give_the_gradient_of_the_whole_batch(device):
    """Cross-entropy at logits [0, 0], with targets [0] and then [1, 1, 1]."""
    accumulator = GradientAccumulator([device.put(np.zeros(2, np.float32))])
    accumulator.add([device.put(np.float32([-0.5, 0.5]))], weight=1)
    accumulator.add([device.put(np.float32([0.5, -0.5]))], weight=3)
    assert device.get(accumulator.mean()["0"]).tolist() == [0.25, -0.25]


def test_a_missing_gradient_counts_as_zero_unless_it_always_is(device):
    four = device.put(np.float32([4]))
    accumulator = GradientAccumulator({name: device.put(np.float32([0])) for name in "abc"})
    accumulator.add({"a": four})
    accumulator.add({"b": four}, weight=3)
    assert {n: device.get(m).item() for n, m in accumulator.mean().items()} == {"a": 1, "b": 3}
    assert device.get(four) == 4


def test_a_mean_outlives_the_next_and_passes_on_no_nan(device):
    accumulator = GradientAccumulator([device.put(np.zeros(1))])
    means = []
    for number in (1, np.nan, 2):
        accumulator.add([device.put(np.array([number], float))])
        means.append(accumulator.mean()["0"])
    np.testing.assert_array_equal([device.get(mean).item() for mean in means], [1, np.nan, 2])


def test_a_mean_of_the_largest_floats_does_not_overflow(device, dtype):
    largest = np.finfo(dtype).max
    gradient = device.put(np.array([largest, -largest]))
    accumulator = GradientAccumulator([device.put(np.zeros(2, dtype))])
    for _ in range(30):
        accumulator.add([gradient])
    np.testing.assert_allclose(device.get(accumulator.mean()["0"]), [largest, -largest], 1e-6)


def test_a_refused_micro_batch_is_not_counted(device):
    gradients = {name: device.put(gradient) for name, gradient in random_arrays(1).items()}
    accumulator = GradientAccumulator(Model(device, ADAM).parameters)
    with pytest.raises(InvalidArgumentError, match="nothing has been added"):
        accumulator.mean()
    accumulator.add({"bias": gradients["bias"]})
    for batch, weight, match in [
        *((gradients, bad, "weight") for bad in (-1, math.nan, math.inf, "1")),
        (gradients | {"typo": gradients["bias"]}, 1, "'typo'"),
        (gradients | {"scalar": gradients["bias"]}, 1, "'scalar' has shape"),
    ]:
        with pytest.raises(InvalidArgumentError, match=match):
            accumulator.add(batch, weight)
    mean = {name: device.get(array) for name, array in accumulator.mean().items()}
    assert bits(mean) == bits({"bias": random_arrays(1)["bias"]})
