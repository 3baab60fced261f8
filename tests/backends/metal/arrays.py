"""A small array library over MTLBuffers: real ones on a Mac, and elsewhere the stand-in's.

Like a GPU's, its writes are only queued, and happen when it is synchronised.
"""

import collections
import ctypes
import sys
import threading
import weakref

import numpy as np

from pyrift._arrays import libraries, views
from pyrift._arrays.library import Library
from pyrift._ffi import native
from tests.support.devices import Device

DLPACK_METAL, DLPACK_BFLOAT = 8, 4
SHARED, MANAGED, PRIVATE = 0, 1 << 4, 2 << 4

_FRAMEWORK = "/System/Library/Frameworks/Metal.framework/Metal"
_metal = ctypes.CDLL(_FRAMEWORK if sys.platform == "darwin" else native.library_path)
_metal.sel_registerName.restype = _metal.MTLCopyAllDevices.restype = ctypes.c_void_p


def send(receiver, selector, *words):
    method = ctypes.CFUNCTYPE(*[ctypes.c_size_t] * (3 + len(words)))(("objc_msgSend", _metal))
    return method(receiver, _metal.sel_registerName(selector), *words)


_all = _metal.MTLCopyAllDevices()
GPUS = [send(_all, b"objectAtIndex:", index) for index in range(send(_all, b"count"))]
GPU = next((gpu for gpu in GPUS if send(gpu, b"hasUnifiedMemory") & 0xFF), GPUS[0])

_queued, _turn = collections.deque(), threading.RLock()


def synchronize():
    with _turn, np.errstate(all="ignore"):
        while _queued:
            target, source = _queued.popleft()
            target[...] = source


class Buffer:
    def __init__(self, size, options=SHARED, gpu=GPU):
        self.object = send(gpu, b"newBufferWithLength:options:", max(size, 1), options)
        if not self.object:
            raise MemoryError
        weakref.finalize(self, send, self.object, b"release").atexit = False
        self.contents = 64 if options == PRIVATE else send(self.object, b"contents")
        self.__array_interface__ = {
            "version": 3,
            "data": (self.contents, False),
            "shape": (size,),
            "typestr": "u1",
        }

    def array(self, shape, dtype, offset=0, strides=None):
        return MetalArray(self, np.ndarray(shape, dtype, np.asarray(self), offset, strides))


class MetalArray:
    __module__ = "metal_arrays"  # pyrift finds an array's Library by this

    def __init__(self, buffer, elements):
        self.buffer, self._elements = buffer, elements
        self.shape, self.dtype = elements.shape, elements.dtype

    def __getitem__(self, index):
        return MetalArray(self.buffer, self._elements[*np.index_exp[index], ...])

    def transpose(self, axes=None):
        return MetalArray(self.buffer, self._elements.transpose(axes))

    def __dlpack_device__(self):
        return DLPACK_METAL, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        is_bfloat = self.dtype.name == "bfloat16"  # which NumPy does not export
        capsule = self._elements.view(np.uint16 if is_bfloat else self.dtype).__dlpack__()
        tensor = native.ffi.cast("dl_tensor*", views._capsule_pointer(capsule, b"dltensor"))
        tensor.device_type, tensor.code = DLPACK_METAL, DLPACK_BFLOAT if is_bfloat else tensor.code
        tensor.data, tensor.byte_offset = self.buffer.object, tensor.data - self.buffer.contents
        return capsule

    def get(self):
        synchronize()
        return self._elements.copy()

    def item(self):
        return self.get().item()

    def set(self, data):
        source = data._elements if isinstance(data, MetalArray) else np.array(data)
        _queued.append((self._elements, source))


def empty(shape, dtype, **where):
    return Buffer(int(np.prod(shape)) * np.dtype(dtype).itemsize, **where).array(shape, dtype)


def to_device(data):
    array = empty(data.shape, data.dtype)
    array.set(data)
    return array


class MetalLibrary(Library):
    def synchronize(self):
        synchronize()

    def allocate(self, shape, dtype, device):
        return empty(shape, views.numpy_type(dtype))

    def assign(self, target, source):
        target.set(source)


libraries.LIBRARIES[MetalArray.__module__] = MetalLibrary


class MetalDevice(Device):
    name = backend = "metal"
    effort = 0.1

    def upload(self, data):
        return to_device(data).buffer

    def strided(self, buffer, offset, shape, strides, dtype):
        return buffer.array(shape, dtype, offset, strides)

    def get(self, array):
        return array.get()

    def write(self, array, data):
        array.set(data)
