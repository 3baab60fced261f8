"""torch's tensors."""

import functools
import importlib
from operator import attrgetter
from typing import Any

from pyrift._arrays.library import (
    PLAIN_TYPES,
    Library,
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


class Torch(Library):
    def __init__(self) -> None:
        torch = self._torch = importlib.import_module("torch")
        self._types = {getattr(torch, name): code for name, code in NATIVE_TYPES.items()}
        self.address_of = torch.Tensor.data_ptr
        self._names = {getattr(torch, name): name for name in PLAIN_TYPES}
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
        return rows_if_aligned(
            addresses, map(tensor.numel, arrays), codes_of(arrays, self._types.get)
        )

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
