"""CuPy's arrays."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import numpy as np

from pyrift._arrays.library import Library, Way
from pyrift._arrays.views import Device, View, numpy_type, view_of_capsule

_WAY = Way(attributes_of=attrgetter("data.ptr", "itemsize", "data.device_id", "shape", "strides"))


class CuPy(Library):
    def __init__(self) -> None:
        self._cupy = importlib.import_module("cupy")

    def view(self, array: Any) -> View:
        return view_of_capsule(array.__dlpack__(stream=-1))

    def way_of(self, kind: type) -> Way | None:
        return _WAY if issubclass(kind, self._cupy.ndarray) else None

    def current_stream(self, device: Device) -> int:
        return int(self._cupy.cuda.get_current_stream(device.ordinal).ptr)

    def allocate(self, shape: list[int], dtype: str, device: Device) -> Any:
        with self._cupy.cuda.Device(device.ordinal):
            return self._cupy.empty(shape, numpy_type(dtype))

    def _over(
        self, array: Any, dtype: np.dtype, offset: int, shape: Sequence[int], strides: list[int]
    ) -> Any:
        return self._cupy.ndarray(tuple(shape), dtype, array.data + offset, tuple(strides))

    @contextmanager
    def working_on(self, device: Device, stream: int) -> Iterator[None]:
        cuda, is_current = self._cupy.cuda, stream == self.current_stream(device)
        with (
            cuda.Device(device.ordinal),
            nullcontext() if is_current else cuda.ExternalStream(stream),
        ):
            yield

    def assign(self, target: Any, source: Any) -> None:
        with target.device:
            target[...] = source
