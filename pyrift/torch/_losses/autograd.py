"""The autograd function for eager calls, which costs far less than a registered operation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyrift._arrays.torch_private import keeps_graph
from pyrift.errors import InvalidArgumentError
from pyrift.torch._losses.backward import differentiate, formula_with, scale
from pyrift.torch._losses.definitions import Definition, Options, Tensors
from pyrift.torch._losses.precision import outside_autocast

# A loss, its options, and whether each trained tensor is to get a gradient.
Plan = tuple[Definition, Options, Sequence[bool]]

# A GPU scales this many elements in less time than the host takes to fetch the factor.
_QUICKER_THAN_WAITING = 1 << 22


class Fused(torch.autograd.Function):
    """Computes the gradients in the forward pass, and only scales them in the backward pass.

    So nothing that happens to the inputs in between can change a gradient. Only a second derivative
    needs the inputs again. They are saved as aliases, which autograd does not check for changes.
    The aliases of trained inputs are also outputs, through which that derivative reaches them.
    """

    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Any) -> tuple[Tensor, ...]:
        definition, options, wanted = plan
        value, gradients = definition.compute(tensors, options, wanted)
        if True not in wanted:
            return (value,)
        aliases: list[Any] = [None if tensor is None else tensor.data for tensor in tensors]
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        if False not in wanted:
            ctx.save_for_backward(*gradients, *aliases)
            return value, *aliases[: len(wanted)]
        ctx.save_for_backward(*_only(gradients, wanted), *aliases)
        return value, *(alias for alias in _only(aliases, wanted) if alias is not None)

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> tuple[Tensor | None, ...]:
        plan, upstream, wanted = ctx.plan, upstreams[0], ctx.plan[2]
        gradients: Sequence[Any] = [None] * len(wanted)
        if upstream is not None:
            saved = ctx.saved_tensors
            find = differentiable_gradients if torch.is_grad_enabled() else scaled_gradients
            gradients = find(plan, saved[: len(wanted)], saved[len(wanted) :], upstream)
        for position, through_alias in enumerate(upstreams[1:]):
            if through_alias is not None:
                index = [index for index, wants in enumerate(wanted) if wants][position]
                gradients = list(gradients)
                own = gradients[index]
                gradients[index] = through_alias if own is None else own + through_alias
        return (None, *gradients, None, None)[: len(ctx.needs_input_grad)]


def _only(items: Tensors, wanted: Sequence[bool]) -> list[Any]:
    return [item if wants else None for item, wants in zip(items, wanted, strict=False)]


def scaled_gradients(plan: Plan, gradients: Tensors, tensors: Tensors, upstream: Tensor) -> Tensors:
    definition, options, _ = plan
    in_place = not keeps_graph()  # a graph that is kept will need the same gradients again
    factor = math.nan
    if not upstream.dim() and (upstream.is_cpu or _is_worth_waiting(definition, tensors[0])):
        factor = upstream.item()
    if factor == 1 and in_place:
        return gradients
    if definition.mask and not math.isfinite(factor):
        upstream = definition.mask(upstream, tensors, options)
    return scale(gradients, upstream, in_place=in_place)


def _is_worth_waiting(definition: Definition, first: Tensor) -> bool:
    """A loss that can ignore rows has made the host wait already, to check its classes."""
    return definition.mask is not None or first.numel() > _QUICKER_THAN_WAITING


def differentiable_gradients(
    plan: Plan, gradients: Tensors, tensors: Tensors, upstream: Tensor
) -> Tensors:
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
