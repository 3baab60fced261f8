"""What the losses with a term per element share: their shapes, types and weights."""

from typing import Any

import torch
from torch import Tensor

from pyrift._ffi.native import choose
from pyrift._losses.call import REDUCTIONS
from pyrift.errors import InvalidArgumentError
from pyrift.torch._losses import short_cut
from pyrift.torch._losses.definitions import Definition, Options
from pyrift.torch._losses.operations import evaluate
from pyrift.torch._losses.precision import result_type, widen


def elementwise(definition: Definition, options: Options, *tensors: Any) -> Tensor:
    """The tensors are the input, the target, and binary cross-entropy's `pos_weight`."""
    value = short_cut.loss(definition, options, tensors)
    if value is not None:
        return value
    return _as_type(definition, result_type(*tensors[:2]), options, *tensors)


def _as_type(
    definition: Definition,
    dtype: torch.dtype,
    options: Options,
    input: Tensor,
    target: Tensor,
    *pos_weight: Tensor | None,
) -> Tensor:
    if target.shape != input.shape:
        raise _mismatch("target", target, input)
    formula = definition.formula
    if formula and dtype.is_complex:
        return formula(input, target, *pos_weight, **options)
    if input.dtype is not dtype:
        input = promote(input, dtype)
    if formula and (is_trained(target) or any(map(is_trained, pos_weight))):
        wide = (widen(tensor, input) for tensor in (input, target, *pos_weight))
        return formula(*wide, **options).to(dtype)
    return evaluate(definition, dtype, options, input, target, *pos_weight)


def weighted(
    definition: Definition,
    options: Options,
    weight: Tensor,
    input: Tensor,
    target: Tensor,
    *pos_weight: Tensor | None,
    divides: bool,
) -> Tensor:
    """`divides` says whether the mean is over the sum of the weights."""
    if weight.shape != input.shape:
        raise _mismatch("weight", weight, input)
    reduction = options["reduction"]
    choose("reduction", reduction, REDUCTIONS)
    dtype = result_type(input, target, weight)
    wide = torch.promote_types(dtype, torch.float32)  # 16-bit terms or sums could overflow
    unreduced = {**options, "reduction": "none"}
    terms = _as_type(definition, wide, unreduced, input, target, *pos_weight) * weight
    if dtype.is_complex:
        dtype, wide = terms.dtype, weight.dtype
    if reduction == "none":
        return terms.to(dtype)
    if reduction == "sum" or not terms.numel():
        return terms.sum().to(dtype)
    return (terms.sum() / (weight.sum(dtype=wide) if divides else terms.numel())).to(dtype)


def promote(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts a tensor for a loss of `dtype`, unless the kernels can read it as it is."""
    converts = dtype is torch.float64 or not tensor.is_floating_point()
    return tensor.to(dtype) if converts else tensor


def is_trained(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def expand(name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    try:
        return tensor.expand(shape)
    except RuntimeError as error:
        raise InvalidArgumentError(f"{name} does not broadcast to input: {error}") from error


def _mismatch(name: str, tensor: Tensor, input: Tensor) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{name} has shape {tuple(tensor.shape)}, but input has shape {tuple(input.shape)}, "
        "and nothing is broadcast"
    )
