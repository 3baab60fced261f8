"""The ways in which a loss's backward pass finds its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrift._ffi.native import check, ffi, lib
from pyrift._losses.call import LOSS_SIZE
from pyrift.errors import InvalidArgumentError
from pyrift.torch._losses.definitions import Tensors
from pyrift.torch._losses.precision import outside_autocast, precision_of, widen
from pyrift.torch._tensors import REAL_TYPES, TORCH


def scale(gradients: Tensors, upstream: Tensor, *, in_place: bool) -> list[Any]:
    """Multiplies the gradients from the forward pass by one number, or by one for each term."""
    scaled: list[Any] = []
    for gradient in gradients:
        if gradient is None:
            scaled.append(None)
            continue
        factor = upstream.unsqueeze(-1) if 0 < upstream.dim() < gradient.dim() else upstream
        scaled.append(gradient.mul_(factor) if in_place else gradient * factor)
    return scaled


def rescale(gradient: Tensor, upstream: Tensor) -> Tensor:
    """Multiplies in place by one number on a GPU, at no cost if it is 1. Zeros stay zero."""
    gradient, factor = gradient.contiguous(), upstream.to(precision_of(gradient))
    device, size = TORCH.device(gradient), gradient.numel()
    stream = ffi.cast("void*", TORCH.current_stream(device)) if gradient.is_cuda else ffi.NULL
    rows = [[(x.data_ptr(), x.numel(), REAL_TYPES[x.dtype])] for x in (gradient, factor)]
    check(lib.rt_rescale_gradient([(LOSS_SIZE, device, stream, size, 1)], *rows))
    return gradient


def differentiate(
    formula: Callable[..., Sequence[Tensor]] | None,
    tensors: Tensors,
    wanted: Sequence[bool],
    upstreams: Sequence[Tensor],
) -> list[Any]:
    """For create_graph=True: the wanted gradients of a formula in torch's own operations."""
    if formula is None:
        raise InvalidArgumentError(
            "this function has no second derivative, so create_graph must be False"
        )
    # Views, or the hooks on the tensors would be given these gradients too.
    views = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    trained: Any = [view for view, wants in zip(views, wanted, strict=False) if wants]
    with outside_autocast(tensors[0]):
        values = formula(*(widen(view, tensors[0]) for view in views))
        gradients = iter(torch.autograd.grad(values, trained, upstreams, create_graph=True))
    return [next(gradients) if wants else None for wants in wanted]


def formula_with(formula: Callable[..., Tensor] | None, options: dict[str, Any]) -> Any:
    """A definition's formula as `differentiate` takes it."""
    return formula and (lambda *tensors: [formula(*tensors, **options)])
