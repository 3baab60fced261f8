"""The autograd function for eager calls, which costs far less than a registered operation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from pyrift._arrays.reader import locate_plain
from pyrift._arrays.torch_private import keeps_graph, saved_tensor_hooks
from pyrift.errors import InvalidArgumentError
from pyrift.torch._losses.backward import differentiate, formula_with, rescale, scale
from pyrift.torch._losses.definitions import Computed, Definition, Options, Tensors
from pyrift.torch._losses.precision import outside_autocast

# A loss, its options, and whether each trained tensor is to get a gradient.
Plan = tuple[Definition, Options, Sequence[bool]]

# A GPU scales this many elements in less time than the host takes to call librift.
_QUICKER_THAN_A_CALL = 1 << 22


class Fused(torch.autograd.Function):
    """Has the gradients from the forward pass, and only scales them in the backward pass.

    So nothing that happens to the inputs in between can change a gradient. Only a second derivative
    needs the inputs again. Autograd would refuse any backward pass after a change to a saved input,
    unless a hook had packed it. So tensors are saved only for such hooks, and otherwise just held.
    """

    @staticmethod
    def forward(ctx: Any, job: tuple[Plan, Computed | None], *tensors: Any) -> Tensor:
        """The job may come with its value and its gradients."""
        plan, computed = job
        value, gradients = computed or _compute(plan, tensors)
        if saved_tensor_hooks():
            ctx.save_for_backward(*gradients, *tensors)
            ctx.held = plan, None, None
        else:
            ctx.held = plan, gradients, tensors
        return value

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        held, upstream = ctx.held, upstreams[0]
        if held is None:
            raise RuntimeError(
                "cannot go backward through a loss a second time, unless the first pass has "
                "retain_graph=True"
            )
        plan, gradients, tensors = held
        if gradients is None:
            saved, count = ctx.saved_tensors, plan[0].trained
            gradients, tensors = saved[:count], saved[count:]
        is_last = not keeps_graph()
        if is_last:
            ctx.held = None
        if is_grad_enabled():
            gradients = _differentiable(plan, gradients, tensors, upstream)
        elif upstream.is_cuda and is_last and _suits_rescale(plan[0], tensors[0], upstream):
            gradients = [None if x is None else rescale(x, upstream) for x in gradients]
        else:
            factor = upstream.item() if upstream.is_cpu and not upstream.dim() else math.nan
            if plan[0].mask and not math.isfinite(factor):
                upstream = plan[0].mask(upstream, tensors, plan[1])
            if factor != 1 or not is_last:
                gradients = scale(gradients, upstream, in_place=is_last)
        return (None, *gradients, None, None)[: len(tensors) + 1]


def _compute(plan: Plan, tensors: Tensors) -> Computed:
    definition, options, wanted = plan
    value, gradients = definition.compute(tensors, options, wanted)
    if False in wanted:
        gradients = [x if wants else None for x, wants in zip(gradients, wanted, strict=True)]
    return value, gradients


def _suits_rescale(definition: Definition, first: Tensor, upstream: Tensor) -> bool:
    """In torch, a loss that can ignore rows would take several operations to keep those at 0."""
    is_worth_it = definition.mask is not None or first.numel() > _QUICKER_THAN_A_CALL
    return is_worth_it and not upstream.dim() and locate_plain(upstream) is not None


def _differentiable(plan: Plan, gradients: Tensors, tensors: Tensors, upstream: Tensor) -> Tensors:
    definition, options, wanted = plan
    result = differentiate(formula_with(definition.formula, options), tensors, wanted, [upstream])
    with torch.no_grad(), outside_autocast(tensors[0]):
        _, now = definition.compute(tensors, options, wanted)
        for before, after in zip(gradients, now, strict=True):
            if before is not None and not before.allclose(after, 0, 0, equal_nan=True):
                raise InvalidArgumentError(
                    f"an input of {definition.name} has changed since the forward pass, but "
                    "create_graph=True needs it as it was; give the loss a clone"
                )
    return result
