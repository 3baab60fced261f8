"""A GPU for the drop-in's tests: a real one, or the emulator working on torch's CPU tensors."""

import contextlib
import importlib
from unittest import mock

import torch

from pyrift._arrays.views import Device
from pyrift._ffi.native import lib
from pyrift.torch import _tensors
from pyrift.torch._optimizer import handle, queue
from tests.support.devices import Torch


class Real:
    place, backend = "cuda:0", "nccl"

    @contextlib.contextmanager
    def in_use(self):
        yield self

    @contextlib.contextmanager
    def never_waiting(self):
        """torch's own waits raise. Captures and the emulator show that librift has none."""
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def capture(self, work):
        return Torch().capture(work)


class Emulated:
    """librift's launches are emulated and captured. torch's operations run at once, as ever."""

    place, backend = "cpu", "gloo"

    def __init__(self):
        self._control = importlib.import_module("tests.backends.emulation.control")
        self.never_waiting = self._control.never_waiting

    @contextlib.contextmanager
    def in_use(self):
        current, emulator = self._control.Current, self._control.emulator
        gpu = Device(lib.RT_BACKEND_CUDA, 0)
        new_tally = queue._new_tally

        def tally_in_graph(device):
            tally = new_tally(device)
            self._control.enqueue(lambda: tally.numpy().fill(0))  # which keeps it alive too
            return tally

        with (
            mock.patch.object(queue, "_new_tally", tally_in_graph),
            mock.patch.object(_tensors, "native_device", lambda _: gpu),
            mock.patch.object(handle, "native_device", lambda _: gpu),
            mock.patch.object(handle, "TORCH", current_stream=lambda _: current.stream or 0),
            mock.patch.object(torch.cuda, "is_initialized", lambda: True),
            mock.patch.object(
                torch.cuda, "is_current_stream_capturing", lambda: bool(current.graph)
            ),
        ):
            emulator.emulator_manage_host_memory(True)
            yield self
            emulator.emulator_manage_host_memory(False)

    def capture(self, work):
        with self._control.capturing() as graph:
            work()
        return graph
