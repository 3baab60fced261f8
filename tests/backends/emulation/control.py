"""Steers and watches the emulated CUDA runtime inside the library that RIFT_LIBRARY names."""

from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cffi

from pyrift._ffi.native import library_path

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


class Trace(list):
    def named(self, *names):
        return [call for call in self if call.name in names]

    @property
    def launches(self):
        return self.named("cudaLaunchKernel")

    @property
    def waits(self):
        """Calls that block the host. Freeing waits for the whole device."""
        return self.named(
            "cudaStreamSynchronize", "cudaEventSynchronize", "cudaFree", "cudaFreeHost"
        )


@contextmanager
def tracing():
    """Gives a list, which holds the runtime's calls once the block has ended."""
    trace, count = Trace(), ffi.new("uint64_t*")
    emulator.emulator_start_trace()
    try:
        yield trace
    finally:
        calls = emulator.emulator_stop_trace(count)
        for call in (calls[index] for index in range(count[0])):
            name = ffi.string(call.name).decode()
            trace.append(Call(name, call.device, call.stream, call.event, call.bytes))


@contextmanager
def faulting_after(launches):
    """The device is lost half way through a launch, and is back when the block ends."""
    emulator.emulator_fault_after(launches)
    try:
        yield
    finally:
        emulator.emulator_fault_after(-1)
