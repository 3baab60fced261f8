"""What librift has to know of a tensor: where its elements are, and in what order."""

import sys
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from pyrift._arrays.libraries import library_of
from pyrift._arrays.views import HOST, NATIVE_TYPES, Device, Row, View
from pyrift._ffi.native import lib
from pyrift._optimizer.state import STATE_TYPES
from pyrift.errors import InvalidArgumentError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

TORCH = library_of(torch.empty(0, device="cpu"))
REAL_TYPES = {getattr(torch, name): code for name, code in NATIVE_TYPES.items()}
# A complex number is a pair of reals.
TYPE_CODES = REAL_TYPES | {
    pair: REAL_TYPES[pair.to_real()] for pair in (torch.complex64, torch.complex128)
}
_ROW_TYPES = TYPE_CODES | {getattr(torch, name): code for name, code in STATE_TYPES.items()}
_PLAIN_CLASSES = {Tensor, torch.nn.Parameter}


def is_distributed(tensor: object) -> TypeGuard["DTensor"]:
    """The module is slow to import, and whoever has a DTensor has imported it."""
    return type(tensor) not in _PLAIN_CLASSES and isinstance(
        tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this process holds."""
    if type(tensor) in _PLAIN_CLASSES or not is_distributed(tensor):
        return tensor
    return tensor._local_tensor


def placement_of(tensor: Tensor) -> object:
    return (tensor.device_mesh, tensor.placements) if is_distributed(tensor) else None


def native_device(device: torch.device) -> Device:
    return Device(lib.RT_BACKEND_CUDA, device.index) if device.type == "cuda" else HOST


def row_of(tensor: Tensor) -> Row:
    return tensor.data_ptr(), tensor.numel() << tensor.dtype.is_complex, _ROW_TYPES[tensor.dtype]


def check_memory(tensor: Tensor, label: str) -> None:
    """The address of a meta tensor or a freed one is its offset from 0."""
    if tensor.numel() and tensor.data_ptr() <= tensor.storage_offset() * tensor.element_size():
        raise InvalidArgumentError(f"{label} has no memory of its own")


def look_sound(tensors: Sequence[Tensor], addresses: list[int]) -> bool:
    """Whether many tensors have memory, and aligned, at a glance: False is only a doubt."""
    furthest = torch.complex128.itemsize * max(map(Tensor.storage_offset, tensors))
    return min(addresses) > furthest and not reduce(or_, addresses) % torch.float32.itemsize


def footprint(tensor: Tensor) -> View:
    """The addresses that a tensor covers."""
    size = tensor.element_size()
    strides = tuple(size * stride for stride in tensor.stride())
    return View(None, tensor.data_ptr(), tuple(tensor.shape), strides, "", size, HOST, False)


def is_laid_out(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    """Whether librift can take the tensor as it is, where it expects these dense strides."""
    if tensor.is_neg() or tensor.is_conj() or tensor.data_ptr() % tensor.dtype.to_real().itemsize:
        return False
    own = tensor.stride()
    return own == strides or all(
        length == 1 or a == b for length, a, b in zip(tensor.shape, own, strides, strict=True)
    )


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of `torch.empty_like(tensor)`."""
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The axes of `torch.empty_like(tensor)`, from the outermost in memory inwards."""
    return footprint(torch.empty_like(tensor, device="meta")).order


def remember_forms(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test of whether as many tensors have these classes, types, devices, shapes and strides.

    It is the one that guards compiled code, and takes a quarter of the time that reading those
    attributes does. It also sees sparse layouts and lazy negation, and keeps no tensor alive.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
