"""NumPy's arrays."""

from operator import attrgetter
from typing import Any

import numpy as np

from pyrift._arrays.library import PLAIN_TYPES, Library, code_of_numpy_type, codes_of, size_of
from pyrift._arrays.views import (
    HOST,
    Device,
    Row,
    View,
    name_of_type,
    view_of_numpy,
)
from pyrift._ffi.native import ffi

_ADDRESS = ffi.typeof("uintptr_t")
_POINTERS, _ADDRESSES = ffi.typeof("void*[]"), ffi.typeof("uintptr_t*")
_is_carray = attrgetter("flags.carray")
_is_c_ordered, _is_aligned = attrgetter("flags.c_contiguous"), attrgetter("flags.aligned")


class NumPy(Library):
    def view(self, array: Any) -> View:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("its mask would be ignored")
        return view_of_numpy(array)

    def device(self, array: Any) -> Device:
        return HOST

    def plain_rows(self, arrays: list[Any], device: Device) -> list[Row] | None:
        return self._rows(arrays, device) if all(map(_is_carray, arrays)) else None

    def readable_rows(self, arrays: list[Any], device: Device) -> list[Row] | None:
        is_plain = all(map(_is_c_ordered, arrays)) and all(map(_is_aligned, arrays))
        return self._rows(arrays, device) if is_plain else None

    def _rows(self, arrays: list[Any], device: Device) -> list[Row] | None:
        if device != HOST or type(arrays[0]) is not np.ndarray:
            return None
        codes = codes_of(arrays, code_of_numpy_type)
        if not codes:
            return None
        pointers = ffi.new(_POINTERS, list(map(ffi.from_buffer, arrays)))
        addresses = ffi.unpack(ffi.cast(_ADDRESSES, pointers), len(arrays))
        return list(zip(addresses, map(size_of, arrays), codes, strict=True))

    def locate_plain(self, array: Any) -> tuple[int, str, Device] | None:
        dtype = name_of_type(array.dtype)
        if dtype in PLAIN_TYPES and type(array) is np.ndarray and array.flags.carray:
            return int(ffi.cast(_ADDRESS, ffi.from_buffer(array))), dtype, HOST
        return None
