"""What pyrift needs from an array's own library, beyond the address that DLPack gives."""

import functools
import importlib
from collections.abc import Callable, Iterable
from operator import attrgetter, or_
from typing import Any

import numpy as np

from pyrift._native import ffi, lib
from pyrift._views import (
    HOST,
    METAL,
    NATIVE_TYPES,
    Device,
    Row,
    View,
    device_of_dlpack,
    inverse,
    name_of_type,
    numpy_type,
    view_of_capsule,
    view_of_numpy,
)
from pyrift.errors import InvalidArgumentError

_PLAIN_TYPES = {*NATIVE_TYPES, "int64"}
_ADDRESS = ffi.typeof("uintptr_t")
_POINTERS, _ADDRESSES = ffi.typeof("void*[]"), ffi.typeof("uintptr_t*")
_dtype_of, _size_of, _is_carray = map(attrgetter, ("dtype", "size", "flags.carray"))
_is_c_ordered, _is_aligned = attrgetter("flags.c_contiguous"), attrgetter("flags.aligned")


@functools.lru_cache(maxsize=64)
def _code_of_numpy_type(dtype: np.dtype) -> int | None:
    return NATIVE_TYPES.get(name_of_type(dtype))


def _codes_of(arrays: list[Any], code_of: Callable[[Any], int | None]) -> list[Any] | None:
    codes = list(map(code_of, map(_dtype_of, arrays)))
    return None if None in codes else codes


def _rows(addresses: list[int], sizes: Iterable[int], codes: list[int] | None) -> list[Row] | None:
    if not codes or not all(addresses) or functools.reduce(or_, addresses) % 8:
        return None
    return list(zip(addresses, sizes, codes, strict=True))


class Library:
    """Any producer of DLPack. Its host arrays are copied through NumPy."""

    # Set by a library whose arrays can be given other memory in place.
    address_of: Callable[[Any], int] | None = None
    # Set by one that takes memory to be immutable, and so lets separate arrays have the same.
    shares_memory_unseen = False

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
        """A short cut past `view`, if all are writable, C-ordered float32 or float64 on `device`.

        The arrays are of one class. Python code per array would take longer than a small step, so
        these go through `map` alone.
        """
        return None

    def readable_rows(self, arrays: list[Any], device: Device) -> list[Row] | None:
        """The same for arrays that need not be writable."""
        return self.plain_rows(arrays, device)

    def locate_plain(self, array: Any) -> tuple[int, str, Device] | None:
        """The address, type and device of one such array, which may also be int64."""
        return None

    def unshare(self, arrays: list[Any]) -> None:
        """Gives each array a copy of its memory, if `shares_memory_unseen`."""

    def note_write(self, array: Any) -> None:
        """Tells the library that librift has changed the array."""

    def anchor(self, array: Any) -> object:
        """Keeps the array's present memory alive."""
        return array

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
        codes = _codes_of(arrays, _code_of_numpy_type)
        if not codes:
            return None
        pointers = ffi.new(_POINTERS, list(map(ffi.from_buffer, arrays)))
        addresses = ffi.unpack(ffi.cast(_ADDRESSES, pointers), len(arrays))
        return list(zip(addresses, map(_size_of, arrays), codes, strict=True))

    def locate_plain(self, array: Any) -> tuple[int, str, Device] | None:
        dtype = name_of_type(array.dtype)
        if dtype in _PLAIN_TYPES and type(array) is np.ndarray and array.flags.carray:
            return int(ffi.cast(_ADDRESS, ffi.from_buffer(array))), dtype, HOST
        return None


class Jax(Library):
    def view(self, array: Any) -> View:
        view = super().view(array)
        view.writable = False  # its capsules do not say that its arrays are immutable
        return view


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
        return _rows(addresses, map(_size_of, arrays), _codes_of(arrays, _code_of_numpy_type))

    def locate_plain(self, array: Any) -> tuple[int, str, Device] | None:
        dtype, data = name_of_type(array.dtype), array.data
        if dtype in _PLAIN_TYPES and array.flags.c_contiguous and data.ptr and not data.ptr % 8:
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


class Mlx(Library):
    shares_memory_unseen = True  # even `copy.deepcopy` does, and so does work not yet evaluated

    def __init__(self) -> None:
        self._mlx = importlib.import_module("mlx.core")

    def unshare(self, arrays: list[Any]) -> None:
        for array in arrays:
            array[...] = self._mlx.array(array)  # which keeps a dense layout
        self._mlx.eval(arrays)

    def synchronize(self) -> None:
        self._mlx.synchronize()

    def allocate(self, shape: list[int], dtype: str, device: Device) -> Any:
        return self._mlx.zeros(shape, getattr(self._mlx, dtype), stream=self._mlx.cpu)

    def assign(self, target: Any, source: Any) -> None:
        self.synchronize()
        is_own = isinstance(source, self._mlx.array)
        super().assign(self._elements(target), self._elements(source) if is_own else source)

    def _elements(self, array: Any) -> np.ndarray:
        view = self.view(array)
        return np.asarray(view).view(numpy_type("bool" if view.dtype == "bool8" else view.dtype))


class Torch(Library):
    def __init__(self) -> None:
        torch = self._torch = importlib.import_module("torch")
        self._types = {getattr(torch, name): code for name, code in NATIVE_TYPES.items()}
        self.address_of = torch.Tensor.data_ptr
        self._names = {getattr(torch, name): name for name in _PLAIN_TYPES}
        self._device = functools.cache(
            lambda device: torch.device(str(device).replace("metal", "mps"))
        )

    def view(self, array: Any) -> View:
        if array.is_neg():
            raise TypeError("it is negated lazily; call resolve_neg() on it")
        if array.numel() and not array.data_ptr():
            raise TypeError("it has no memory of its own")
        return view_of_capsule(self._torch.utils.dlpack.to_dlpack(array.detach()))

    def device(self, array: Any) -> Device:
        if array.is_cuda:
            return Device(lib.RT_BACKEND_CUDA, array.get_device())
        return METAL if array.is_mps else HOST  # other kinds are refused when they are viewed

    def plain_rows(self, arrays: list[Any], device: Device) -> list[Row] | None:
        tensor = self._torch.Tensor
        # On Metal, data_ptr is no address.
        if set(map(attrgetter("device"), arrays)) != {self._device(device)} or device == METAL:
            return None
        try:
            addresses = list(map(tensor.data_ptr, arrays))
        except RuntimeError:  # sparse
            return None
        if not all(map(tensor.is_contiguous, arrays)) or any(map(tensor.is_neg, arrays)):
            return None
        return _rows(addresses, map(tensor.numel, arrays), _codes_of(arrays, self._types.get))

    def locate_plain(self, array: Any) -> tuple[int, str, Device] | None:
        dtype = self._names.get(array.dtype)
        if not dtype or array.layout is not self._torch.strided or not array.is_contiguous():
            return None
        address = array.data_ptr()
        if not address or address % 8 or array.is_neg() or not (array.is_cpu or array.is_cuda):
            return None
        return address, dtype, self.device(array)

    def note_write(self, array: Any) -> None:
        self._torch.autograd.graph.increment_version(array)

    def anchor(self, array: Any) -> object:
        return array.detach()  # assigning to .data would otherwise free the memory

    def current_stream(self, device: Device) -> int:
        return int(self._torch._C._cuda_getCurrentRawStream(device.ordinal))

    def synchronize(self) -> None:
        self._torch.mps.synchronize()

    def empty(self, like: View, dtype: str) -> Any:
        torch, device = self._torch, self._device(like.device)
        return torch.empty_permuted(
            like.shape, like.order, dtype=getattr(torch, dtype), device=device
        )

    def allocate(self, shape: list[int], dtype: str, device: Device) -> Any:
        torch = self._torch
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device(device))

    def assign(self, target: Any, source: Any) -> None:
        with self._torch.no_grad():
            target[...] = source


# By the package that defines an array's class, or a base of it.
LIBRARIES: dict[str, Callable[[], Library]] = {
    "numpy": NumPy,
    "torch": Torch,
    "cupy": CuPy,
    "jax": Jax,
    "jaxlib": Jax,
    "mlx": Mlx,
}


@functools.cache
def _library_named(package: str) -> Library:
    return LIBRARIES.get(package, Library)()


def library_of(array: Any) -> Library:
    return _library_of_class(array.__class__)


@functools.lru_cache(maxsize=64)
def _library_of_class(kind: type) -> Library:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    known = (package for package in packages if package in LIBRARIES)
    is_array = hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic)
    return _library_named(next(known, "") if is_array else "")


def make_safe_to_write(arrays: list[Any]) -> bool:
    """Sees that writing to these arrays changes no other. True if that has moved any."""
    libraries = map(_library_of_class, set(map(type, arrays)))
    sharing = {library for library in libraries if library.shares_memory_unseen}
    for library in sharing:
        library.unshare([array for array in arrays if library_of(array) is library])
    return bool(sharing)


def device_of(array: Any) -> Device:
    return library_of(array).device(array)


def view_of(array: Any, label: str) -> View:
    try:
        return library_of(array).view(array)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidArgumentError(f"{label} cannot be used: {error}") from error
