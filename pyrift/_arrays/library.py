"""What pyrift needs from an array's own library, beyond the address that DLPack gives."""

import functools
from collections.abc import Callable, Iterable
from operator import attrgetter, or_
from typing import Any

import numpy as np

from pyrift._arrays.views import (
    HOST,
    NATIVE_TYPES,
    Device,
    Row,
    View,
    device_of_dlpack,
    inverse,
    name_of_type,
    numpy_type,
    view_of_capsule,
)
from pyrift._ffi.native import lib
from pyrift.errors import InvalidArgumentError

Reader = Callable[[list[Any]], list[Row] | None]
PLAIN_TYPES = {*NATIVE_TYPES, "int64"}
_dtype_of, size_of = attrgetter("dtype"), attrgetter("size")


@functools.lru_cache(maxsize=64)
def code_of_numpy_type(dtype: np.dtype) -> int | None:
    return NATIVE_TYPES.get(name_of_type(dtype))


def codes_of(arrays: list[Any], code_of: Callable[[Any], int | None]) -> list[Any] | None:
    codes = list(map(code_of, map(_dtype_of, arrays)))
    return None if None in codes else codes


def rows_if_aligned(
    addresses: list[int], sizes: Iterable[int], codes: list[int] | None
) -> list[Row] | None:
    if not codes or not all(addresses) or functools.reduce(or_, addresses) % 8:
        return None
    return list(zip(addresses, sizes, codes, strict=True))


class Library:
    """Any producer of DLPack. Its host arrays are copied through NumPy."""

    # Set by a library that treats memory as immutable, and so lets separate arrays share it.
    shares_memory_unseen = False
    # Set by a library with an autograd, which has to be told of writes and can make gradients.
    has_autograd = False

    def view(self, array: Any) -> View:
        if isinstance(array, type):
            raise TypeError(f"it is the class {array.__name__}, not an array")
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"a {type(array).__name__} is not a NumPy or DLPack array")
        on_cuda = self.device(array).backend == lib.RT_BACKEND_CUDA
        stream = 1 if on_cuda else None  # DLPack's name for the legacy default stream
        try:
            return view_of_capsule(array.__dlpack__(stream=stream, max_version=(1, 0)))
        except TypeError:  # a producer from before DLPack 1.0
            return view_of_capsule(array.__dlpack__(stream=stream))

    def device(self, array: Any) -> Device:
        return device_of_dlpack(*array.__dlpack_device__())

    def plain_rows(self, arrays: list[Any], device: Device) -> list[Row] | None:
        """A short cut past `view`. None unless all are writable, C-ordered floats on `device`.

        The arrays are of one class. A Python loop over them would take longer than a small step,
        so implementations use only `map` over built-in functions.
        """
        return None

    def readable_rows(self, arrays: list[Any], device: Device) -> list[Row] | None:
        """The same for arrays that need not be writable."""
        return self.plain_rows(arrays, device)

    def reader_like(self, arrays: list[Any], rows: list[Row]) -> Reader | None:
        """A quicker `plain_rows`, for arrays with the shapes and types of these plain ones."""
        return None

    def locate_plain(self, array: Any) -> tuple[int, str, Device] | None:
        """The address, type and device of one such array, which may also be int64."""
        return None

    def unshare(self, arrays: list[Any]) -> None:
        """Gives each array a copy of its memory, if `shares_memory_unseen`."""

    def note_write(self, array: Any) -> None:
        """Tells the library's autograd that librift has changed an array, or a list of them."""

    def watch(self, arrays: list[Any]) -> Callable[[], bool] | None:
        """A test that no array has been given other memory or another layout in place.

        None if the library's arrays cannot be changed so.
        """
        return None

    def anchors(self, arrays: list[Any]) -> object:
        """Keeps the arrays' present memory alive."""
        return arrays

    def current_stream(self, device: Device) -> int:
        return 0

    def synchronize(self) -> None:
        """Waits for the work that the library has queued on Metal."""

    def empty(self, like: View, dtype: str) -> Any:
        """An array with the shape, device and order of axes of `like`."""
        order = like.order
        if order == tuple(range(len(order))):
            return self.allocate(list(like.shape), dtype, like.device)
        return self.allocate([like.shape[axis] for axis in order], dtype, like.device).transpose(
            inverse(order)
        )

    def allocate(self, shape: list[int], dtype: str, device: Device) -> Any:
        if device != HOST:
            raise InvalidArgumentError(
                f"pyrift can allocate or convert arrays on {device} only through torch, CuPy or "
                "MLX; give each gradient the layout of its value, as float32 or float64"
            )
        return np.empty(shape, numpy_type(dtype))

    def assign(self, target: Any, source: Any) -> None:
        """Copies an array of the same shape, or the number 0."""
        with np.errstate(all="ignore"):
            _as_numpy(target)[...] = _as_numpy(source)


def _as_numpy(array: Any) -> np.ndarray:
    only_dlpack = hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
    return np.from_dlpack(array) if only_dlpack else np.asarray(array)
