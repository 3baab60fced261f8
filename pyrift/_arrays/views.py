"""Where an array's elements are in memory, read from NumPy or through DLPack."""

import ctypes
import functools
import importlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pyrift._ffi.native import BACKENDS, ffi, lib, name_of, query
from pyrift.errors import InvalidArgumentError

# An rt_array, as cffi takes it.
Row = tuple[int, int, int]

NATIVE_TYPES = {
    "float32": lib.RT_FLOAT32,
    "float64": lib.RT_FLOAT64,
    "bfloat16": lib.RT_BFLOAT16,
    "float16": lib.RT_FLOAT16,
}
ITEM_SIZES = {"float32": 4, "float64": 8, "bfloat16": 2, "float16": 2}
ABSENT: Row = (0, 0, 0)
_NOWHERE = 8  # the address given to an empty array, since librift takes 0 to mean absent


class Device(NamedTuple):
    backend: int
    ordinal: int

    def __str__(self) -> str:
        name = name_of(self.backend, BACKENDS)
        return name if self == HOST else f"{name}:{self.ordinal}"


HOST = Device(lib.RT_BACKEND_CPU, 0)
METAL = Device(lib.RT_BACKEND_METAL, 0)


@dataclass(slots=True)
class View:
    owner: object  # keeps the memory alive
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes; 0 where they do not matter
    dtype: str
    item_size: int
    device: Device
    writable: bool
    order: tuple[int, ...] = field(init=False)  # the axes, from the outermost in memory inwards

    def __post_init__(self) -> None:
        empty = 0 in self.shape
        pairs = zip(self.shape, self.strides, strict=True)
        self.strides = tuple(0 if empty or length == 1 else stride for length, stride in pairs)
        axes = range(len(self.shape))
        self.order = tuple(sorted(axes, key=self.strides.__getitem__, reverse=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def element_strides(self) -> list[int]:
        return [stride // self.item_size for stride in self.strides]

    def is_dense_in(self, order: tuple[int, ...]) -> bool:
        expected = self.item_size
        for axis in reversed(order):
            if self.shape[axis] != 1 and self.strides[axis] != expected:
                return 0 in self.shape
            expected *= self.shape[axis]
        return True

    @property
    def is_c_ordered(self) -> bool:
        return self.is_dense_in(tuple(range(len(self.shape))))

    def shaped(self, flat: np.ndarray) -> np.ndarray:
        """Gives this shape to as many elements, which are listed in this view's memory order."""
        in_memory = flat.reshape([self.shape[axis] for axis in self.order])
        return in_memory.transpose(inverse(self.order))

    @property
    def is_aligned(self) -> bool:
        return self.address % self.item_size == 0 or 0 in self.shape

    @property
    def can_be_written(self) -> bool:
        pairs = zip(self.shape, self.strides, strict=True)
        repeats = self.size > 0 and any(length > 1 and stride == 0 for length, stride in pairs)
        return self.writable and not repeats

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def wide_type(self) -> str:
        """float32, or float64 for elements that float32 cannot hold."""
        return "float64" if self.item_size > 4 else "float32"

    @property
    def pointer(self) -> Any:
        return ffi.cast("void*", self.row[0])

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """The elements as raw bytes, which only the host and Metal let NumPy touch."""
        return {
            "version": 3,
            "data": (self.address or _NOWHERE, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"V{self.item_size}",
        }

    @property
    def row(self) -> Row:
        size = self.size
        return self.address if size else _NOWHERE, size, NATIVE_TYPES[self.dtype]


@functools.lru_cache(maxsize=64)
def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@functools.cache
def numpy_type(name: str) -> np.dtype:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # only on demand, as it is slow to import
    return np.dtype(name)


@functools.lru_cache(maxsize=64)
def name_of_type(dtype: np.dtype) -> str:
    return ("" if dtype.isnative else "byte-swapped ") + dtype.name  # .name is slow


def view_of_numpy(array: np.ndarray) -> View:
    dtype = array.dtype
    name = name_of_type(dtype)
    address, writable = array.ctypes.data, array.flags.writeable
    return View(array, address, array.shape, array.strides, name, dtype.itemsize, HOST, writable)


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_DLPACK_BACKENDS = {1: "cpu", 3: "cpu", 2: "cuda", 13: "cuda", 8: "metal"}  # 3 pinned, 13 managed
_DLPACK_READ_ONLY_OR_COPY = 0b11


def device_of_dlpack(device_type: int, ordinal: int) -> Device:
    if device_type not in _DLPACK_BACKENDS:
        raise InvalidArgumentError(f"no backend takes DLPack device type {device_type}")
    backend = _DLPACK_BACKENDS[device_type]
    return HOST if backend == "cpu" else Device(BACKENDS[backend], ordinal)


def _register(address: int) -> tuple[object, int]:
    """An object that keeps an MTLBuffer registered, and the address of the buffer's contents."""
    buffer = ffi.cast("void*", address)
    contents = query("void*", lib.rt_metal_register_buffer, buffer)
    return ffi.gc(buffer, lib.rt_metal_unregister_buffer), int(ffi.cast("uintptr_t", contents))


def view_of_capsule(capsule: object) -> View:
    """The view owns the capsule, whose destructor frees the tensor once the view has gone."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = ffi.cast("dl_versioned_tensor*", pointer)
        tensor, writable = versioned.tensor, not versioned.flags & _DLPACK_READ_ONLY_OR_COPY
    else:
        tensor, writable = ffi.cast("dl_tensor*", pointer), True
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    item_size = max(1, tensor.bits // 8)
    strides = tuple(
        item_size * (tensor.strides[axis] if tensor.strides else math.prod(shape[axis + 1 :]))
        for axis in range(tensor.ndim)
    )
    kind = _DLPACK_KINDS.get(tensor.code, "float") if tensor.lanes == 1 else "vector"
    device = device_of_dlpack(tensor.device_type, tensor.device_id)
    owner, address = capsule, tensor.data
    if device.backend == lib.RT_BACKEND_METAL and 0 not in shape:  # `data` is the MTLBuffer
        registration, address = _register(tensor.data)
        owner = capsule, registration
    address += tensor.byte_offset
    return View(owner, address, shape, strides, f"{kind}{tensor.bits}", item_size, device, writable)
