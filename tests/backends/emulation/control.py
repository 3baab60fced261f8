"""Steers and watches the emulated CUDA runtime inside the library that RIFT_LIBRARY names."""

from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cffi

from pyrift._ffi.native import library_path
from tests.support.devices import without_collection

ffi = cffi.FFI()
ffi.cdef((Path(__file__).parent / "cuda" / "control.h").read_text())
emulator = ffi.dlopen(library_path)
if not hasattr(emulator, "emulator_allocate"):
    raise ImportError(
        "set RIFT_LIBRARY to a librift_emulated.so, as tests/backends/test_emulation.py does"
    )


class Call(NamedTuple):
    name: str
    device: int
    stream: int
    event: int
    bytes: int
    waits: bool


class Trace(list):
    def named(self, *names):
        return [call for call in self if call.name in names]

    @property
    def launches(self):
        return self.named("cudaLaunchKernel")

    @property
    def waits(self):
        """Calls that block the host. Freeing waits for the whole device."""
        return [call for call in self if call.waits]

    @property
    def allocations(self):
        return self.named("cudaMalloc", "cudaHostAlloc")


@contextmanager
def tracing():
    """Gives a list, which holds the runtime's calls once the block has ended."""
    trace, count = Trace(), ffi.new("uint64_t*")
    first = emulator.emulator_start_trace()
    try:
        yield trace
    finally:
        calls = emulator.emulator_stop_trace(count)
        for call in (calls[index] for index in range(first, count[0])):
            name = ffi.string(call.name).decode()
            waits = bool(call.waits)
            trace.append(Call(name, call.device, call.stream, call.event, call.bytes, waits))


@contextmanager
def never_waiting():
    """Traces the block, and fails if it waits for the device, allocates or frees."""
    with without_collection(), tracing() as trace:
        yield trace
    if forbidden := trace.waits + trace.allocations:
        raise AssertionError(f"waited or allocated: {[call.name for call in forbidden]}")


class CaptureError(AssertionError):
    """The captured work did something that CUDA forbids."""


class Graph:
    """Captured work. It keeps the arrays that were made during its capture, as torch's does."""

    def __init__(self):
        self.handle, self.kept, self.failures = None, [], []

    @property
    def launch_count(self):
        return emulator.emulator_launch_count(self.handle)

    def replay(self):
        emulator.emulator_replay(self.handle)
        if self.failures:
            raise self.failures.pop()


class Current:
    """What the emulated array library sees: the graph that is being captured, and its stream."""

    graph = stream = None


@contextmanager
def capturing(stream=0xC0):
    """Makes `stream` current, and records its work in the Graph that this gives."""
    graph, refusal = Graph(), ffi.new("const char**")
    with without_collection():
        emulator.emulator_begin_capture(stream)
        Current.stream, Current.graph = stream, graph
        try:
            yield graph
        finally:
            Current.stream = Current.graph = None
            handle = emulator.emulator_end_capture(refusal)
            if not handle:
                raise CaptureError(ffi.string(refusal[0]).decode())
            graph.handle = ffi.gc(handle, emulator.emulator_free_graph)


def enqueue(work):
    """Runs `work` as a kernel of the caller's would run: now, or at each replay if captured."""
    graph = Current.graph
    if graph is None:
        work()
        return
    failures = graph.failures
    callback = ffi.callback("void(void)", work, onerror=lambda _, error, __: failures.append(error))
    graph.kept.append(callback)
    emulator.emulator_capture_work(Current.stream, callback)


@contextmanager
def faulting_after(launches):
    """The device is lost half way through a launch, and is back when the block ends."""
    emulator.emulator_fault_after(launches)
    try:
        yield
    finally:
        emulator.emulator_fault_after(-1)
