"""What the losses ask of the CUDA runtime, and what they do when it fails."""

import itertools

import numpy as np
import pytest

import pyrift
from pyrift import losses
from tests.backends.emulation.arrays import to_device
from tests.backends.emulation.control import emulator, tracing


def arrays(rows, classes):
    logits = np.random.default_rng(0).normal(size=(rows, classes)).astype(np.float32)
    return to_device(logits), to_device(np.arange(rows) % classes)


def test_launches_and_waits_are_few():
    (x, labels), (long_row, label) = arrays(300, 40), arrays(1, 50_000)
    losses.mse(x, x)  # the first call allocates
    for call, launches, waits in (
        (lambda: losses.mse(x, x), 1, 1),
        (lambda: losses.mse(x, x, reduction="none"), 1, 0),
        (lambda: losses.reparameterize(x, x, x), 1, 0),
        (lambda: losses.cross_entropy(x, labels), 2, 2),
        (lambda: losses.cross_entropy(long_row, label), 3, 2),
    ):
        with tracing() as trace:
            call()
        assert (len(trace.launches), len(trace.waits)) == (launches, waits)
        assert not trace.named("cudaMalloc", "cudaHostAlloc")


def test_a_failure_at_any_call_is_an_error_or_harmless():
    logits, labels = arrays(1, 50_000)
    expected, errors = losses.cross_entropy(logits, labels), 0
    for calls in itertools.count():
        emulator.emulator_fail_after(calls)
        try:
            value, gradient = losses.cross_entropy(logits, labels)
        except (pyrift.RiftError, MemoryError):
            errors += 1
        else:
            assert value == expected.value
            assert (gradient.get() == expected.gradient.get()).all()
        if emulator.emulator_fail_after(-1):
            break
    assert errors >= 5  # three launches and two waits


def test_arrays_on_two_devices_are_refused():
    x, _ = arrays(2, 3)
    with pytest.raises(pyrift.InvalidArgumentError, match="targets is on cpu, but predictions"):
        losses.mse(x, x.get())
