"""The two ways in which a loss's backward pass finds its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrift.errors import InvalidArgumentError
from pyrift.torch._losses.definitions import Tensors
from pyrift.torch._losses.precision import outside_autocast, widen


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
