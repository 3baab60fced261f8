"""torch's tensors."""

import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import mul
from typing import Any

from pyrift._arrays.library import Library, Way
from pyrift._arrays.views import HOST, METAL, Device, View, view_of_capsule
from pyrift._ffi.native import lib


@functools.cache
def _meta_device() -> Any:
    return importlib.import_module("torch").device("meta")


def has_memory(tensor: Any) -> bool:
    """Whether every element of a strided tensor lies in memory that its storage really has.

    `data_ptr()` does not tell. Fake and meta tensors, the wrappers of torch.func, wrapper
    subclasses and tensors whose storage was freed all report their offset from address 0, and a
    storage can be shrunk under a tensor. An empty tensor needs no memory.
    """
    try:
        if not tensor.numel():
            return True
        storage = tensor.untyped_storage()
        # A fake tensor's storage is a meta one, which warns when asked for its address.
        if storage.device == _meta_device() or not storage.data_ptr():
            return False
        if tensor.is_contiguous():
            extent = tensor.numel()
        else:
            extent = 1 + sum(map(mul, tensor.shape, tensor.stride())) - sum(tensor.stride())
        return bool((tensor.storage_offset() + extent) * tensor.itemsize <= storage.nbytes())
    except RuntimeError:  # it has no storage, or one with no address
        return False


def _is_sound(tensor: Any) -> bool:
    return has_memory(tensor) and not (tensor.is_neg() or tensor.is_conj())


class Torch(Library):
    has_autograd = changes_in_place = True

    def __init__(self) -> None:
        torch = self._torch = importlib.import_module("torch")
        self._private = importlib.import_module("pyrift._arrays.torch_private")
        self._increment_version = torch.autograd.graph.increment_version
        self._device = functools.cache(
            lambda device: torch.device(str(device).replace("metal", "mps"))
        )

    def view(self, array: Any) -> View:
        if array.is_neg():
            raise TypeError("it is negated lazily; call resolve_neg() on it")
        if array.layout is not self._torch.strided:
            raise TypeError(f"its layout is {array.layout}; call to_dense() on it")
        # Under a mode such as FakeTensorMode, detaching a real tensor gives one without memory.
        if not (has_memory(array) and has_memory(detached := array.detach())):
            raise TypeError("it has no memory of its own")
        return view_of_capsule(self._torch.utils.dlpack.to_dlpack(detached))

    def device(self, array: Any) -> Device:
        if array.is_cuda:
            return Device(lib.RT_BACKEND_CUDA, array.get_device())
        return METAL if array.is_mps else HOST  # other kinds are refused when they are viewed

    def way_of(self, kind: Any) -> Way | None:
        """None for a subclass that takes over torch's functions: it may stand for anything."""
        tensor, parameter = self._torch.Tensor, self._torch.nn.Parameter
        if not issubclass(kind, tensor) or kind.__torch_dispatch__ is not tensor.__torch_dispatch__:
            return None
        owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
        exchange = getattr(tensor, "__dlpack_c_exchange_api__", None)  # torch 2.9 has none
        if owner not in (tensor, parameter) or exchange is None:
            return None
        return Way(exchange=exchange, header_map=self._private.map_headers(), is_sound=_is_sound)

    def note_write(self, array: Any) -> None:
        self._increment_version(array)
        self._torch.clear_autocast_cache()  # its casts of the old contents go by no version

    def anchors(self, arrays: list[Any]) -> object:
        # Assigning to `.data` would free the memory of a tensor, but not of its storage.
        return list(map(self._torch.Tensor.untyped_storage, arrays))

    def current_stream(self, device: Device) -> int:
        return int(self._private.current_stream(device.ordinal))

    def synchronize(self) -> None:
        self._torch.mps.synchronize()

    def empty(self, like: View, dtype: str) -> Any:
        torch, device = self._torch, self._device(like.device)
        return torch.empty_permuted(
            like.shape, like.order, dtype=getattr(torch, dtype), device=device
        )

    def maker(self, array: Any, view: View, dtype: str) -> Callable[[], Any]:
        like = array.detach()  # which stays as it is when the array is changed in place
        if type(like) is self._torch.Tensor and view.dtype == dtype:
            return functools.partial(self._torch.empty_like, like)
        return super().maker(array, view, dtype)

    def allocate(self, shape: list[int], dtype: str, device: Device) -> Any:
        torch = self._torch
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device(device))

    def allocate_scratch(self, size: int, device: Device) -> Any:
        with self._torch.inference_mode(False):  # a later step may be outside that mode
            return super().allocate_scratch(size, device)

    def strided(
        self, scratch: Any, dtype: str, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Any:
        with self._torch.inference_mode(False):
            return scratch.view(getattr(self._torch, dtype)).as_strided(shape, strides, offset)

    def working_on(self, device: Device, stream: int) -> AbstractContextManager[object]:
        if device == HOST or stream == self.current_stream(device):
            return nullcontext()
        cuda, ordinal = self._torch.cuda, device.ordinal
        chosen = cuda.ExternalStream(stream, ordinal) if stream else cuda.default_stream(ordinal)
        context: AbstractContextManager[object] = cuda.stream(chosen)
        return context

    def multiply_stacks(self, a: Any, b: Any, out: Any) -> None:
        out.baddbmm_(a, b, beta=0)

    def assign(self, target: Any, source: Any) -> None:
        # Not under no_grad: Ctrl-C can leave that mode on.
        target.detach()[...] = source.detach() if hasattr(source, "detach") else source
