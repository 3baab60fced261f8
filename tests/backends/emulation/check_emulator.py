"""That the emulator's strict mode and its captures catch what they are there to catch."""

import numpy as np
import pytest

import pyrift
from tests.backends.emulation.arrays import to_device
from tests.backends.emulation.control import CaptureError, capturing, never_waiting, tracing


@pytest.fixture
def parameter():
    return pyrift.Parameter(*(to_device(np.full(5, x, np.float32)) for x in (0, 1)))


OFFENCES = {
    "cudaStreamSynchronize": lambda parameter, _: pyrift.global_gradient_norm([parameter]),
    "cudaMemcpyAsync": lambda _, optimizer: optimizer.state(),
    "cudaMalloc": lambda parameter, _: pyrift.Adam([parameter]),
    "cudaFree": lambda _, optimizer: optimizer.close(),
    "reading an array": lambda parameter, _: parameter.value.get(),
}


@pytest.mark.parametrize("name", OFFENCES)
def test_strict_mode_names_a_wait_or_an_allocation(parameter, name):
    optimizer = pyrift.Adam([parameter])
    with pytest.raises(AssertionError, match=name), never_waiting():
        OFFENCES[name](parameter, optimizer)


def test_traces_nest(parameter):
    with pyrift.SGD([parameter], validation="none") as optimizer, tracing() as outer:
        optimizer.step()
        with never_waiting() as inner:
            optimizer.step()
    assert (len(outer.launches), len(inner.launches)) == (2, 1)


def test_captured_work_runs_at_each_replay_and_not_before(parameter):
    value = parameter.value
    with capturing() as graph:
        value += parameter.gradient
    assert not value.get().any()
    for number in (1, 2):
        parameter.gradient.set(number)
        graph.replay()
    assert (value.get() == 3).all()


def test_a_capture_refuses_a_read(parameter):
    with pytest.raises(CaptureError, match="reading an array"), capturing():
        parameter.value.get()


def test_a_capture_refuses_an_allocation(parameter):
    with pytest.raises(CaptureError, match=r"cuda(Malloc|HostAlloc)"), capturing():
        pyrift.Adam([parameter])
