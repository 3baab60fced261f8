"""That the emulator's strict mode and its captures catch what they are there to catch."""

import contextlib

import numpy as np
import pytest

import pyrift
from pyrift._arrays.libraries import view_of
from pyrift._ffi.native import check, ffi, lib
from tests.backends.emulation.arrays import to_device
from tests.backends.emulation.control import CaptureError, capturing, never_waiting, tracing

STREAM, OTHER_STREAM = 0xC0, 0xB0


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


def test_a_capture_refuses_a_wait_even_on_another_stream():
    other, to, source = ffi.cast("void*", 0xD0), ffi.new("char*"), ffi.new("char*")
    with pytest.raises(CaptureError, match="cudaStreamSynchronize: not permitted"), capturing():
        assert lib.rt_copy((lib.RT_BACKEND_CUDA, 0), other, to, source, 1) != lib.RT_OK


def follow(stream, other):
    streams = (ffi.cast("void*", each) for each in (stream, other))
    check(lib.rt_stream_wait((lib.RT_BACKEND_CUDA, 0), *streams))


def double_on(stream, array, factor):
    fields = ffi.sizeof("rt_loss"), (lib.RT_BACKEND_CUDA, 0), ffi.cast("void*", stream), 5, 1
    rows = ([view_of(each, "an array").row] for each in (array, factor))
    check(lib.rt_rescale_gradient([fields], *rows))


def test_a_capture_refuses_an_event_from_outside():
    refusal = pytest.raises(CaptureError, match="outside the capture")
    with refusal, capturing(STREAM), contextlib.suppress(pyrift.DeviceError):
        follow(STREAM, OTHER_STREAM)


@pytest.mark.parametrize("joins", [True, False])
def test_a_stream_that_follows_a_capture_is_captured_and_has_to_be_joined(parameter, joins):
    two = to_device(np.float32([2]))
    refusal = pytest.raises(CaptureError, match="not waited for")
    with contextlib.nullcontext() if joins else refusal, capturing(STREAM) as graph:
        follow(OTHER_STREAM, STREAM)
        double_on(OTHER_STREAM, parameter.gradient, two)
        if joins:
            follow(STREAM, OTHER_STREAM)
    assert (parameter.gradient.get() == 1).all()
    if joins:
        graph.replay()
        assert (parameter.gradient.get() == 2).all()
