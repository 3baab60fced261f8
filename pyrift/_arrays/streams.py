"""Orders pyrift's GPU work with that of the libraries whose arrays it touches."""

from collections.abc import Iterable
from typing import Any

from pyrift._arrays.library import Library
from pyrift._arrays.views import Device
from pyrift._ffi.native import check, ffi, integer, lib
from pyrift.errors import DeviceError


def handle_of(stream: Any) -> int:
    """The cudaStream_t of a torch or CuPy stream, or one given as an integer."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    return integer("stream", handle, "uintptr_t")


class Ordered:
    """Gives the stream to work on: `chosen`, or else the first library's current one.

    The work follows what each library has queued on its current stream, and what they queue next
    follows the work, so their arrays can be read, rewritten and freed as usual.
    Metal has no streams: the host waits for each library, and then librift for its own work.
    """

    __slots__ = ("_device", "_optimizer", "_others", "_stream")

    def __init__(
        self,
        device: Device,
        libraries: Iterable[Library],
        chosen: int | None = None,
        optimizer: Any = None,
    ) -> None:
        if device.backend == lib.RT_BACKEND_METAL:
            for library in libraries:
                library.synchronize()
        on_cuda = device.backend == lib.RT_BACKEND_CUDA
        streams = [library.current_stream(device) for library in libraries] if on_cuda else [0]
        stream = streams[0] if chosen is None else chosen
        self._device, self._optimizer = device, optimizer
        self._stream = ffi.cast("void*", stream)
        self._others = [ffi.cast("void*", other) for other in streams if other != stream]

    def __enter__(self) -> Any:
        for other in self._others:
            self._wait(self._stream, other)
        return self._stream

    def __exit__(self, error_type: object, *_: object) -> None:
        for other in self._others if error_type is None else ():
            self._wait(other, self._stream)

    def _wait(self, stream: Any, other: Any) -> None:
        try:
            check(lib.rt_stream_wait(self._device, stream, other))
        except DeviceError:
            # The optimizer's own error is the better one: it says if a write was cut short.
            if self._optimizer:
                check(lib.rt_adam_set_stream(self._optimizer, self._stream))
                check(lib.rt_adam_synchronize(self._optimizer))
            raise
