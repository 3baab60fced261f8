"""The places where the contract tests can put their arrays."""

import contextlib
import gc
import importlib
from types import SimpleNamespace

import ml_dtypes
import numpy as np

ALIGNMENT = 64


@contextlib.contextmanager
def without_collection():
    """An optimizer that an earlier test left in a cycle would wait and free when collected."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Device:
    """A subclass supplies `upload`, `strided`, `get` and `write`."""

    name: str
    backend = "cuda"
    effort = 1.0  # the share of the property tests' cases that it has time for

    def upload(self, data):
        """A device copy of flat uint8 data, aligned to ALIGNMENT or more."""
        raise NotImplementedError

    def strided(self, buffer, offset, shape, strides, dtype):
        """An array over an uploaded buffer, which it keeps alive. Offset and strides are bytes."""
        raise NotImplementedError

    def get(self, array):
        """A NumPy copy of any array of this device, one that pyrift allocated included."""
        raise NotImplementedError

    def write(self, array, data):
        """Overwrites the array with host data that broadcasts to its shape."""
        raise NotImplementedError

    def never_waiting(self):
        """A block that fails if it waits for the device, as far as that can be seen."""
        return contextlib.nullcontext()

    def capture(self, work):
        """Calls `work` under capture, and gives a CUDA graph with a `replay` method."""
        raise NotImplementedError

    def put(self, array):
        """A copy with the same type and strides, and the same offset from alignment."""
        return self.put_together(array)[0]

    def put_together(self, *views):
        """Copies views of one NumPy array so that they overlap as they did."""
        views = [np.asarray(view) for view in views]
        begins, ends = zip(*map(np.lib.array_utils.byte_bounds, views), strict=True)
        origin = min(begins) // ALIGNMENT * ALIGNMENT
        data = np.zeros(((max(ends) - origin) // ALIGNMENT + 1) * ALIGNMENT, np.uint8)
        layouts = [(v.ctypes.data - origin, v.shape, v.strides, v.dtype) for v in views]
        for view, layout in zip(views, layouts, strict=True):
            Cpu().strided(data, *layout)[...] = view
        buffer = self.upload(data)
        return [self.strided(buffer, *layout) for layout in layouts]


class Cpu(Device):
    name = backend = "cpu"

    def upload(self, data):
        padded = np.empty(data.size + ALIGNMENT, np.uint8)
        buffer = padded[-padded.ctypes.data % ALIGNMENT :][: data.size]
        buffer[:] = data
        return buffer

    def strided(self, buffer, offset, shape, strides, dtype):
        return np.ndarray(shape, dtype, buffer, offset, strides)

    def get(self, array):
        return np.array(array)

    def write(self, array, data):
        array[...] = data


class Torch(Device):
    name = "torch"
    effort = 0.25

    def __init__(self, where="cuda"):
        self.torch, self.backend = importlib.import_module("torch"), where

    def upload(self, data):
        return self.torch.from_numpy(data).to(self.backend, copy=True)

    def strided(self, buffer, offset, shape, strides, dtype):
        size = dtype.itemsize
        typed = buffer.view(getattr(self.torch, dtype.name))
        return typed.as_strided(shape, [stride // size for stride in strides], offset // size)

    def get(self, array):
        if array.dtype is self.torch.bfloat16:  # which torch does not give to NumPy
            return self.get(array.view(self.torch.int16)).view(ml_dtypes.bfloat16)
        return array.cpu().numpy().copy()

    def write(self, array, data):
        data = np.array(data)
        widened = data.astype(np.float32) if data.dtype == ml_dtypes.bfloat16 else data
        array.copy_(self.torch.from_numpy(widened))

    def capture(self, work):
        graph = self.torch.cuda.CUDAGraph()
        with without_collection(), self.torch.cuda.stream(self.torch.cuda.Stream()):
            graph.capture_begin()
            try:
                work()
            finally:
                graph.capture_end()
        return graph


class CuPy(Device):
    name = "cupy"
    effort = 0.25

    def __init__(self):
        self.cupy = importlib.import_module("cupy")

    def upload(self, data):
        return self.cupy.asarray(data)

    def strided(self, buffer, offset, shape, strides, dtype):
        return self.cupy.ndarray(shape, dtype, buffer.data + offset, strides)

    def get(self, array):
        return array.get()

    def write(self, array, data):
        full = np.empty(array.shape, array.dtype)
        full[...] = data
        array[...] = self.cupy.asarray(full)

    def capture(self, work):
        with without_collection(), self.cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        return SimpleNamespace(replay=graph.launch)


def _emulated():
    return importlib.import_module("tests.backends.emulation.arrays").EmulatedDevice()


def _metal():
    return importlib.import_module("tests.backends.metal.arrays").MetalDevice()


DEVICES = {
    "cpu": Cpu,
    "torch-cpu": lambda: Torch("cpu"),
    "torch": Torch,
    "cupy": CuPy,
    "emulated": _emulated,
    "metal": _metal,
}
