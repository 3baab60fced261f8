"""What Muon asks of the CUDA runtime, and that no failure there changes anything."""

import numpy as np
import pytest

import pyrift
from tests.backends.emulation.control import emulator, faulting_after, never_waiting, tracing
from tests.backends.emulation.runs import differences, make_parameters, snapshot
from tests.support.muon import before_each_product


def matrices(count):
    return {str(index): ((4, 8), np.float32) for index in range(count)}


def stepped_once(count, **options):
    parameters = make_parameters(tensors=matrices(count))
    optimizer = pyrift.Muon(parameters, **options)
    optimizer.step([each.gradient for each in parameters.values()])
    return parameters, optimizer


@pytest.mark.parametrize("count", [1, 20])
def test_launches_and_waits_do_not_grow_with_the_matrices(count):
    _, optimizer = stepped_once(count)
    with before_each_product(lambda: None) as products, tracing() as trace:
        optimizer.step()
    # Survey, look-ahead, norms, normalising, five polynomials, the return, its check and the write.
    assert (len(trace.named("cudaLaunchKernel")), len(products)) == (12, 18)
    assert len(trace.named("cudaStreamSynchronize")) == 2


def test_an_unchecked_step_never_waits(monkeypatch):
    _, optimizer = stepped_once(3, validation="none")
    optimizer.step()
    monkeypatch.setattr("pyrift._optimizer.multiplier._multiply", lambda *_: None)
    with never_waiting():
        optimizer.step()


def test_each_runtime_call_can_fail():
    failures = 0
    for calls in range(1000):
        parameters = make_parameters(tensors=matrices(2))
        optimizer = pyrift.Muon(parameters, iterations=1)
        before = snapshot(parameters, optimizer)
        emulator.emulator_fail_after(calls)
        try:
            optimizer.step()
        except (MemoryError, pyrift.DeviceError):
            failures += 1
            emulator.emulator_fail_after(-1)
            assert not differences(before, snapshot(parameters, optimizer))
        else:
            if emulator.emulator_fail_after(-1):
                break
    assert failures >= 10


@pytest.mark.parametrize("launches", range(1, 7))
def test_a_device_lost_before_the_write_tears_nothing(launches):
    parameters, optimizer = stepped_once(2, iterations=1)
    before = snapshot(parameters, optimizer)
    with faulting_after(launches), pytest.raises(pyrift.DeviceError) as raised:
        optimizer.step()
    assert "after writing began" not in str(raised.value)
    assert not differences(before, snapshot(parameters, optimizer))
