"""CuPy's arrays."""

import importlib
from operator import attrgetter
from typing import Any

from pyrift._arrays.library import (
    PLAIN_TYPES,
    Library,
    code_of_numpy_type,
    codes_of,
    rows_if_aligned,
    size_of,
)
from pyrift._arrays.views import (
    Device,
    Row,
    View,
    name_of_type,
    numpy_type,
    view_of_capsule,
)
from pyrift._ffi.native import lib


class CuPy(Library):
    def __init__(self) -> None:
        self._cupy = importlib.import_module("cupy")

    def view(self, array: Any) -> View:
        return view_of_capsule(array.__dlpack__(stream=-1))

    def plain_rows(self, arrays: list[Any], device: Device) -> list[Row] | None:
        places = set(map(attrgetter("flags.c_contiguous", "data.device_id"), arrays))
        if device.backend != lib.RT_BACKEND_CUDA or places != {(True, device.ordinal)}:
            return None
        addresses = list(map(attrgetter("data.ptr"), arrays))
        return rows_if_aligned(
            addresses, map(size_of, arrays), codes_of(arrays, code_of_numpy_type)
        )

    def locate_plain(self, array: Any) -> tuple[int, str, Device] | None:
        dtype, data = name_of_type(array.dtype), array.data
        if dtype in PLAIN_TYPES and array.flags.c_contiguous and data.ptr and not data.ptr % 8:
            return data.ptr, dtype, Device(lib.RT_BACKEND_CUDA, data.device_id)
        return None

    def current_stream(self, device: Device) -> int:
        return int(self._cupy.cuda.get_current_stream(device.ordinal).ptr)

    def allocate(self, shape: list[int], dtype: str, device: Device) -> Any:
        with self._cupy.cuda.Device(device.ordinal):
            return self._cupy.empty(shape, numpy_type(dtype))

    def assign(self, target: Any, source: Any) -> None:
        with target.device:
            target[...] = source
