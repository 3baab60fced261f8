"""A small CUDA array library over emulated device memory, which the host cannot touch."""

import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pyrift._arrays import libraries, views
from pyrift._arrays.library import Library
from pyrift._ffi import native
from tests.backends.emulation.control import (
    Current,
    capturing,
    emulator,
    enqueue,
    ffi,
    never_waiting,
)
from tests.support.devices import Device

DLPACK_CUDA, DLPACK_MANAGED = 2, 13
DLPACK_BFLOAT = 4


class Buffer:
    """Poisoned device memory, freed with the last array over it."""

    def __init__(self, size, ordinal=0, managed=False):
        pointer = emulator.emulator_allocate(size, ordinal, managed)
        if not pointer:
            raise MemoryError
        weakref.finalize(self, emulator.emulator_free, pointer).atexit = False
        if Current.graph:
            Current.graph.kept.append(self)
        self.dlpack_device = DLPACK_MANAGED if managed else DLPACK_CUDA, ordinal
        address = int(ffi.cast("uintptr_t", pointer))
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "u1",
        }

    def array(self, shape, dtype, offset=0, strides=None):
        addresses = np.ndarray(shape, dtype, np.asarray(self), offset, strides)
        return DeviceArray(addresses, self.dlpack_device)


class DeviceArray:
    """NumPy does the address arithmetic, on an array whose elements are never read."""

    __module__ = "emulated_arrays"  # pyrift finds an array's Library by this

    def __init__(self, addresses, dlpack_device):
        self._addresses, self.dlpack_device = addresses, dlpack_device
        self.shape, self.dtype = addresses.shape, addresses.dtype

    def __getitem__(self, index):
        if isinstance(index, np.ndarray):
            shape = np.broadcast_to(0, self.shape)[index].shape
            return self._computed(shape, self.dtype, lambda: self._read()[index])
        return DeviceArray(self._addresses[*np.index_exp[index], ...], self.dlpack_device)

    def __setitem__(self, index, source):
        def updated():
            data = self._read()
            data[index] = _contents(source)
            return data

        self._fill(updated)

    def __iadd__(self, other):
        self._fill(lambda: self._read() + other._read())
        return self

    def __ne__(self, number):
        return self._computed(self.shape, bool, lambda: self._read() != number)

    def __array_function__(self, function, types, arguments, keywords):
        if function is not np.where:
            return NotImplemented
        condition, array, other = arguments
        return self._computed(
            array.shape, array.dtype, lambda: np.where(condition._read(), array._read(), other)
        )

    def astype(self, dtype, copy=True):
        is_same = dtype == self.dtype and not copy
        return self if is_same else self._computed(self.shape, dtype, self._read)

    def reshape(self, shape):
        is_dense = self._addresses.flags.c_contiguous
        dense = self if is_dense else self.astype(self.dtype)
        return DeviceArray(dense._addresses.reshape(shape), self.dlpack_device)

    def view(self, dtype):
        return DeviceArray(self._addresses.view(dtype), self.dlpack_device)

    def transpose(self, axes=None):
        return DeviceArray(self._addresses.transpose(axes), self.dlpack_device)

    @property
    def T(self):
        return self.transpose()

    def __matmul__(self, other):
        shape = np.broadcast_shapes(self.shape[:-2], other.shape[:-2])
        shape += (self.shape[-2], other.shape[-1])
        dtype = (np.ones((1, 1), self.dtype) @ np.ones((1, 1), other.dtype)).dtype
        return self._computed(shape, dtype, lambda: self._read() @ other._read())

    def __dlpack_device__(self):
        return self.dlpack_device

    def __dlpack__(self, *, stream=None, max_version=None):
        is_bfloat = self.dtype.name == "bfloat16"  # which NumPy does not export
        capsule = self._addresses.view(np.uint16 if is_bfloat else self.dtype).__dlpack__()
        tensor = native.ffi.cast("dl_tensor*", views._capsule_pointer(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = self.dlpack_device
        tensor.code = DLPACK_BFLOAT if is_bfloat else tensor.code
        return capsule

    def get(self):
        emulator.emulator_wait()
        return self._read()

    def set(self, data):
        """During a capture, the graph keeps `data` and writes it at each replay."""
        self._fill(lambda: _contents(data))

    def _fill(self, compute):
        enqueue(lambda: self._write(compute()))

    def _computed(self, shape, dtype, compute):
        result = empty(shape, dtype, self.dlpack_device[1])
        result._fill(compute)
        return result

    def _read(self):
        return self._fetch()[0].copy()

    def _write(self, data):
        mirror, memory, remote = self._fetch()
        with np.errstate(all="ignore"):
            mirror[...] = data
        emulator.emulator_copy(remote, ffi.from_buffer(memory), memory.size)

    def _fetch(self):
        """The array over a host copy of the memory that it spans, that copy, and its origin."""
        addresses = self._addresses
        begin, end = byte_bounds(addresses)
        memory = np.empty(end - begin if addresses.size else 0, np.uint8)
        remote = ffi.cast("void*", begin)
        emulator.emulator_copy(ffi.from_buffer(memory), remote, memory.size)
        if not addresses.size:
            return np.empty(self.shape, self.dtype), memory, remote
        offset = addresses.ctypes.data - begin
        return np.ndarray(self.shape, self.dtype, memory, offset, addresses.strides), memory, remote


def _contents(source):
    return source._read() if isinstance(source, DeviceArray) else source


def empty(shape, dtype, ordinal=0, managed=False):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return Buffer(size, ordinal, managed).array(shape, dtype)


def to_device(data, ordinal=0, managed=False):
    """A C-ordered copy that ends within 16 bytes of a guard page."""
    array = empty(data.shape, data.dtype, ordinal, managed)
    array.set(data)
    return array


class EmulatedLibrary(Library):
    stream = 0  # the current one, outside a capture

    def current_stream(self, device):
        return Current.stream if Current.graph else self.stream

    def allocate(self, shape, dtype, device):
        return empty(shape, views.numpy_type(dtype), device.ordinal)

    def _over(self, array, dtype, offset, shape, strides):
        return DeviceArray(
            super()._over(array._addresses, dtype, offset, shape, strides), array.dlpack_device
        )

    def assign(self, target, source):
        target.set(source)


libraries.LIBRARIES[DeviceArray.__module__] = EmulatedLibrary


class EmulatedDevice(Device):
    name = "emulated"
    effort = 0.1

    def upload(self, data):
        buffer = Buffer(data.size)
        buffer.array(data.shape, data.dtype).set(data)
        return buffer

    def strided(self, buffer, offset, shape, strides, dtype):
        return buffer.array(shape, dtype, offset, strides)

    def get(self, array):
        return array.get()

    def write(self, array, data):
        array.set(data)

    def never_waiting(self):
        return never_waiting()

    def capture(self, work):
        with capturing() as graph:
            work()
        return graph
