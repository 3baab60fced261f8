"""What librift has to know of a tensor: where its elements are, and in what order."""

import sys
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

from pyrift._arrays.torch import Torch, has_memory
from pyrift._arrays.torch_private import local_part
from pyrift._arrays.views import HOST, NATIVE_TYPES, Device, Row, View
from pyrift._ffi.native import lib
from pyrift._optimizer.state import STATE_TYPES
from pyrift.errors import InvalidArgumentError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

TORCH = Torch()
REAL_TYPES = {getattr(torch, name): code for name, code in NATIVE_TYPES.items()}
# A complex number is a pair of reals.
TYPE_CODES = REAL_TYPES | {
    pair: REAL_TYPES[pair.to_real()] for pair in (torch.complex64, torch.complex128)
}
_ROW_TYPES = TYPE_CODES | {getattr(torch, name): code for name, code in STATE_TYPES.items()}
PLAIN_CLASSES = {Tensor, torch.nn.Parameter}
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def is_distributed(tensor: object) -> TypeGuard["DTensor"]:
    """The module is slow to import, and whoever has a DTensor has imported it."""
    return type(tensor) not in PLAIN_CLASSES and isinstance(
        tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this process holds."""
    if type(tensor) in PLAIN_CLASSES or not is_distributed(tensor):
        return tensor
    return local_part(tensor)


def placement_of(tensor: Tensor) -> object:
    return (tensor.device_mesh, tensor.placements) if is_distributed(tensor) else None


def native_device(device: torch.device) -> Device:
    return Device(lib.RT_BACKEND_CUDA, device.index) if device.type == "cuda" else HOST


def is_on_gpu(device: torch.device) -> bool:
    return native_device(device) is not HOST


def is_capturing() -> bool:
    """Whether the current stream's work is going into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def row_of(tensor: Tensor) -> Row:
    return tensor.data_ptr(), tensor.numel() << tensor.dtype.is_complex, _ROW_TYPES[tensor.dtype]


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass stands between the tensor and its numbers, as for quantized weights."""
    dispatch = type(tensor).__torch_dispatch__
    # A fake tensor is such a subclass too, but has no numbers, and its storage says so.
    return dispatch is not _PLAIN_DISPATCH and tensor.untyped_storage().device.type != "meta"


def check_memory(tensor: Tensor, label: str) -> None:
    if not has_memory(tensor):
        raise InvalidArgumentError(f"{label} has no memory of its own")


def footprint(tensor: Tensor) -> View:
    """The addresses that a tensor covers."""
    size = tensor.element_size()
    strides = tuple(size * stride for stride in tensor.stride())
    return View(None, tensor.data_ptr(), tuple(tensor.shape), strides, "", size, HOST, False)


def is_laid_out(tensor: Tensor, strides: tuple[int, ...], *, at_any_address: bool = False) -> bool:
    """Whether librift can take the tensor as it is, where it expects these dense strides."""
    is_aligned = at_any_address or not tensor.data_ptr() % tensor.dtype.to_real().itemsize
    if tensor.is_neg() or tensor.is_conj() or not is_aligned:
        return False
    own = tensor.stride()
    return own == strides or all(
        length == 1 or a == b for length, a, b in zip(tensor.shape, own, strides, strict=True)
    )


def is_broadcast(tensor: Tensor) -> bool:
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of `torch.empty_like(tensor)`."""
    return (tensor if tensor.is_contiguous() else _dense_twin(tensor)).stride()


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The axes of `torch.empty_like(tensor)`, from the outermost in memory inwards."""
    return footprint(_dense_twin(tensor)).order


def _dense_twin(tensor: Tensor) -> Tensor:
    """Made from the strides alone, since a subclass need not support `empty_like`."""
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta"))
