"""What pyrift needs from an array's own library, beyond the address that DLPack gives."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from pyrift._arrays.views import (
    HOST,
    NATIVE_TYPES,
    Device,
    View,
    device_of_dlpack,
    inverse,
    name_of_type,
    numpy_type,
    view_of_capsule,
)
from pyrift._ffi.native import lib
from pyrift.errors import InvalidArgumentError

_CODES = {**NATIVE_TYPES, "int64": lib.RT_INT64}


@functools.lru_cache(maxsize=64)
def _code_of_numpy_type(dtype: np.dtype) -> int | None:
    return _CODES.get(name_of_type(dtype))


class Way(NamedTuple):
    """How the reader looks at the arrays of a class: by default, through the buffer protocol.

    bindings/python/reader/view.c takes the fields in this order.
    """

    dtype_of: Callable[[Any], Any] = attrgetter("dtype")
    code_of: Callable[[Any], int | None] = _code_of_numpy_type
    # For a CUDA array, which has no buffer: gives its address, item size, device ordinal, shape and
    # byte strides.
    attributes_of: Callable[[Any], tuple[Any, ...]] | None = None
    # The capsule of DLPack's C exchange API, which replaces all the above. DLPack does not say
    # whether a tensor's storage was freed or its sign is lazy. The reader finds that out through
    # `header_map`, or by calling `is_sound` if there is no map.
    exchange: object = None
    header_map: bytes | None = None
    is_sound: Callable[[Any], bool] | None = None


class Library:
    """Any producer of DLPack. Its host arrays are copied through NumPy."""

    # Set by a library that treats memory as immutable, and so lets separate arrays share it.
    shares_memory_unseen = False
    # Set by a library with an autograd, which has to be told of writes and can make gradients.
    has_autograd = False
    # Set by a library whose arrays can be given other memory or another layout in place.
    changes_in_place = False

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

    def way_of(self, kind: type) -> Way | None:
        """A short cut past `view` for the arrays of exactly this class."""
        return None

    def unshare(self, arrays: list[Any]) -> None:
        """Gives each array a copy of its memory, if `shares_memory_unseen`."""

    def note_write(self, array: Any) -> None:
        """Tells the library's autograd that librift has changed an array, or a list of them."""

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

    def maker(self, array: Any, view: View, dtype: str) -> Callable[[], Any]:
        """The quickest way to call `empty` again and again for the view of this array."""
        return functools.partial(self.empty, view, dtype)

    def allocate(self, shape: list[int], dtype: str, device: Device) -> Any:
        if device != HOST:
            raise InvalidArgumentError(
                f"pyrift can allocate or convert arrays on {device} only through torch, CuPy or "
                "MLX; give each gradient the layout of its value, as float32 or float64"
            )
        return np.empty(shape, numpy_type(dtype))

    def allocate_scratch(self, size: int, device: Device) -> Any:
        """At least `size` bytes, for `strided` to make arrays of."""
        return self.allocate([-(-size // 8)], "float64", device)

    def strided(
        self, scratch: Any, dtype: str, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Any:
        """An array over a part of `scratch`. The offset and the strides are in elements."""
        kind = numpy_type(dtype)
        in_bytes = [stride * kind.itemsize for stride in strides]
        return self._over(scratch, kind, offset * kind.itemsize, shape, in_bytes)

    def _over(
        self, array: Any, dtype: np.dtype, offset: int, shape: Sequence[int], strides: list[int]
    ) -> Any:
        return np.ndarray(tuple(shape), dtype, array, offset, strides)

    def working_on(self, device: Device, stream: int) -> AbstractContextManager[object]:
        """Within this, the library queues its work on that CUDA stream, and warns of no NaN."""
        return np.errstate(all="ignore")

    def multiply_stacks(self, a: Any, b: Any, out: Any) -> None:
        if isinstance(out, np.ndarray):
            np.matmul(a, b, out=out)
        else:
            out[...] = a @ b

    def assign(self, target: Any, source: Any) -> None:
        """Copies an array of the same shape, or the number 0."""
        with np.errstate(all="ignore"):
            _as_numpy(target)[...] = _as_numpy(source)


def _as_numpy(array: Any) -> np.ndarray:
    only_dlpack = hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
    return np.from_dlpack(array) if only_dlpack else np.asarray(array)
