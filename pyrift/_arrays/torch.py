"""torch's tensors."""

import functools
import importlib
from collections.abc import Callable, Iterable
from operator import add, attrgetter, le, mul
from typing import Any

from pyrift._arrays.library import (
    PLAIN_TYPES,
    Library,
    Reader,
    codes_of,
    rows_if_aligned,
)
from pyrift._arrays.views import (
    HOST,
    METAL,
    NATIVE_TYPES,
    Device,
    Row,
    View,
    view_of_capsule,
)
from pyrift._ffi.native import lib

_bytes_of, _item_size_of = attrgetter("nbytes"), attrgetter("itemsize")
_device_of, _is_on_cpu = attrgetter("device"), attrgetter("is_cpu")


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


class Torch(Library):
    has_autograd = True

    def __init__(self) -> None:
        torch = self._torch = importlib.import_module("torch")
        self._private = importlib.import_module("pyrift._arrays.torch_private")
        self._types = {getattr(torch, name): code for name, code in NATIVE_TYPES.items()}
        self._plain_classes = {torch.Tensor, torch.nn.Parameter}
        self._capacity_of = torch.UntypedStorage.nbytes
        self._increment_version = torch.autograd.graph.increment_version
        self._names = {getattr(torch, name): name for name in PLAIN_TYPES}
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

    def dense_addresses(self, tensors: list[Any]) -> list[int] | None:
        """`has_memory` for many tensors at once, whose elements have no gaps between them.

        Gives their addresses, or None if any has to be looked at alone, as an empty one does.
        """
        if not self._plain_classes.issuperset(map(type, tensors)):
            return None
        return self._addresses(tensors, map(_bytes_of, tensors))

    def _addresses(self, tensors: list[Any], byte_counts: Iterable[int]) -> list[int] | None:
        tensor, ends = self._torch.Tensor, byte_counts
        try:
            addresses = list(map(tensor.data_ptr, tensors))
            capacities = map(self._capacity_of, map(tensor.untyped_storage, tensors))
            if any(map(tensor.storage_offset, tensors)):
                offsets = map(tensor.storage_offset, tensors)
                starts = list(map(mul, offsets, map(_item_size_of, tensors)))
                if any(map(le, addresses, starts)):
                    return None
                ends = map(add, starts, ends)
            return addresses if all(addresses) and all(map(le, ends, capacities)) else None
        except RuntimeError:  # sparse, or a wrapper of torch.func
            return None

    def plain_rows(self, arrays: list[Any], device: Device) -> list[Row] | None:
        tensor = self._torch.Tensor
        if device == HOST:
            is_there = all(map(_is_on_cpu, arrays))
        else:  # on Metal, data_ptr is no address
            is_there = device != METAL and set(map(_device_of, arrays)) == {self._device(device)}
        addresses = self.dense_addresses(arrays) if is_there else None
        if not addresses:
            return None
        if not all(map(tensor.is_contiguous, arrays)) or any(map(tensor.is_neg, arrays)):
            return None
        return rows_if_aligned(
            addresses, map(tensor.numel, arrays), codes_of(arrays, self._types.get)
        )

    def reader_like(self, arrays: list[Any], rows: list[Row]) -> Reader:
        have_same_forms = self._private.remember_forms(arrays)
        sizes, codes = [row[1] for row in rows], [row[2] for row in rows]
        byte_counts = list(map(_bytes_of, arrays))

        def read(others: list[Any]) -> list[Row] | None:
            addresses = have_same_forms(*others) and self._addresses(others, byte_counts)
            return rows_if_aligned(addresses, sizes, codes) if addresses else None

        return read

    def locate_plain(self, array: Any) -> tuple[int, str, Device] | None:
        dtype = self._names.get(array.dtype)
        if not dtype or not has_memory(array) or array.layout is not self._torch.strided:
            return None
        if not array.numel() or not array.is_contiguous() or array.is_neg():
            return None
        address = array.data_ptr()
        if address % 8 or not (array.is_cpu or array.is_cuda):
            return None
        return address, dtype, self.device(array)

    def note_write(self, array: Any) -> None:
        self._increment_version(array)

    def watch(self, arrays: list[Any]) -> Callable[[], bool]:
        address_of = self._torch.Tensor.data_ptr
        have_same_forms = self._private.remember_forms(arrays)
        addresses = list(map(address_of, arrays))
        return lambda: have_same_forms(*arrays) and list(map(address_of, arrays)) == addresses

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

    def allocate(self, shape: list[int], dtype: str, device: Device) -> Any:
        torch = self._torch
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device(device))

    def assign(self, target: Any, source: Any) -> None:
        # Not under no_grad: Ctrl-C can leave that mode on.
        target.detach()[...] = source.detach() if hasattr(source, "detach") else source
