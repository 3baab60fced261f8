"""Runs a loss on a test device, from and to NumPy arrays."""

import numpy as np

from pyrift import losses
from tests.reference import loss_oracle

TOLERANCE = {"float32": 5e-6, "float64": 1e-13}


def put(device, item):
    return device.put(item) if isinstance(item, np.ndarray) else item


def listed(gradient):
    return [] if gradient is None else list(gradient) if type(gradient) is tuple else [gradient]


def fetch(device, loss):
    value = loss.value if type(loss.value) is float else device.get(loss.value)
    return value, [None if x is None else device.get(x) for x in listed(loss.gradient)]


def run(device, name, *inputs, out=None, **options):
    """The value, and a list of gradients. `out` is already on the device."""
    loss = getattr(losses, name)(
        *(put(device, item) for item in inputs),
        **({} if out is None else {"out": out}),
        **{key: put(device, item) for key, item in options.items()},
    )
    return fetch(device, loss)


def assert_close(actual, expected, dtype):
    """Each element is held to its own size and to that of the largest, for sums cancel."""
    tolerance, expected = TOLERANCE[np.dtype(dtype).name], np.asarray(expected)
    assert np.shape(actual) == expected.shape
    sizes = abs(np.atleast_1d(expected))
    allowed = tolerance * (sizes + sizes.max(initial=0))
    excess = abs(actual - expected) - allowed
    assert (excess <= 0).all(), f"{(~(excess <= 0)).sum()} are off, by up to {excess.max()}"


def assert_matches(result, expected, dtype):
    assert_close(result[0], expected[0], dtype)
    for ours, theirs in zip(result[1], expected[1], strict=True):
        assert ours.dtype == dtype
        assert_close(ours, theirs, dtype)


def check(device, name, inputs, options, **shared):
    result = run(device, name, *inputs, **options, **shared)
    assert_matches(result, loss_oracle.evaluate(name, inputs, options, **shared), inputs[0].dtype)
    return result


def as_bytes(result):
    return [np.asarray(item).tobytes() for item in (result[0], *result[1])]
