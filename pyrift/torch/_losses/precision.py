"""The types that a loss is computed in and returned in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def precision_of(first: Tensor) -> torch.dtype:
    """The type that librift computes a loss of `first` in."""
    return torch.float64 if first.dtype is torch.float64 else torch.float32


def gradient_type(tensor: Tensor) -> torch.dtype:
    """A float16 gradient is held in float32: before the loss scale reaches it, it may underflow."""
    return tensor.dtype if tensor.dtype is torch.bfloat16 else precision_of(tensor)


def widen(tensor: Tensor | None, first: Tensor) -> Any:
    """Converts floats to the precision of a loss of `first`."""
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor.to(precision_of(first))


def promoted_type(first: Tensor, *others: Tensor) -> torch.dtype:
    dtype = first.dtype
    for other in others:
        if other.dtype is not dtype:
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype


def result_type(first: Tensor, *others: Tensor) -> torch.dtype:
    """Under autocast a loss of 16-bit inputs is float32, as torch's own are."""
    dtype = promoted_type(first, *others)
    return torch.float32 if dtype.itemsize < 4 and _is_autocast(first) else dtype


def product_type(input: Tensor, weight: Tensor) -> torch.dtype:
    """The type that torch's `linear` would multiply in."""
    dtype = promoted_type(input, weight)
    if dtype is not torch.float64 and _is_autocast(input):
        return torch.get_autocast_dtype(input.device.type)
    return dtype


def outside_autocast(like: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(like.device.type, enabled=False) if _is_autocast(like) else nullcontext()


def _is_autocast(like: Tensor) -> bool:
    if like.is_cpu:
        return torch.is_autocast_enabled("cpu")
    return like.is_cuda and torch.is_autocast_enabled("cuda")
