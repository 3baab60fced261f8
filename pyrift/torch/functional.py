"""pyrift's losses as autograd functions, with torch's names and signatures where torch has one.

None of them changes an input. What needs a gradient that the kernels do not give (that of a target,
or a second derivative) is left to torch's own function if there is one, and refused if not.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as reference
from torch.nn._reduction import legacy_get_string

from pyrift import losses
from pyrift._ffi.native import choose, ffi, lib
from pyrift._losses.call import REDUCTIONS
from pyrift.errors import InvalidArgumentError
from pyrift.torch._compiling import outside_graphs
from pyrift.torch._losses.autograd import (
    Definition,
    Sample,
    direct,
    fused,
    result_type,
    widen,
)

__all__ = [
    "binary_cross_entropy_with_logits",
    "contrastive",
    "cross_entropy",
    "gaussian_kl",
    "huber_loss",
    "info_nce",
    "l1_loss",
    "mse_loss",
    "reparameterize",
]


@outside_graphs
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Classes are on axis 1. The mean over rows that are all ignored is 0, not NaN."""
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    options: dict[str, Any] = {
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "reduction": reduction,
    }
    definition, shape = (_our_cross_entropy, _their_cross_entropy, options), input.shape
    if weight is None and len(shape) == 2 and target.shape == (shape[0],) and shape[1]:
        extras = ffi.NULL, ignore_index, label_smoothing
        value = direct(definition, lib.rt_loss_cross_entropy, extras, input, target, shape[1])
        if value is not None:
            return value
    if ignore_index >= 0 and target.is_floating_point():
        raise InvalidArgumentError("ignore_index is only for targets that are classes")
    if _is_trained(target) or _is_trained(weight):
        wide: Any = (widen(tensor, input) for tensor in (input, target, weight))
        return reference.cross_entropy(*wide, **options).to(result_type(input))
    return fused(definition, result_type(input), *_move_classes(input, target, 1, -1), weight)


@outside_graphs
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`weight` and `pos_weight` broadcast to the shape of `input`."""
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    definition = _our_binary, _their_binary, {"reduction": reduction}
    if weight is None and pos_weight is None:
        function, extras = lib.rt_loss_binary_cross_entropy, (ffi.NULL, 1.0)
        return _elementwise(definition, function, extras, input, target)
    if pos_weight is not None and pos_weight.shape != input.shape[-pos_weight.dim() :]:
        pos_weight = _expand("pos_weight", pos_weight, input.shape)
    others = (target,) if pos_weight is None else (target, pos_weight)
    if weight is not None:
        return _weighted(definition, _expand("weight", weight, input.shape), False, input, *others)
    return _general(definition, result_type(input, target), input, *others)


@outside_graphs
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    definition = losses.mse, reference.mse_loss, {"reduction": reduction}
    if weight is not None:
        return _weighted(definition, weight, True, input, target)
    return _elementwise(definition, lib.rt_loss_mse, (), input, target)


@outside_graphs
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    definition = losses.mae, reference.l1_loss, {"reduction": reduction}
    if weight is not None:
        return _weighted(definition, weight, True, input, target)
    return _elementwise(definition, lib.rt_loss_mae, (), input, target)


@outside_graphs
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    definition = losses.huber, reference.huber_loss, {"reduction": reduction, "delta": delta}
    if weight is not None:  # unlike the other two, torch's mean does not divide by these
        return _weighted(definition, weight, False, input, target)
    return _elementwise(definition, lib.rt_loss_huber, (delta,), input, target)


@outside_graphs
def contrastive(
    a: Tensor, b: Tensor, similar: Tensor, *, margin: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """See `pyrift.losses.contrastive`."""
    options = {"margin": margin, "reduction": reduction}
    return _of_pair((losses.contrastive, None, options), a, b, similar)


@outside_graphs
def info_nce(queries: Tensor, keys: Tensor, *, temperature: float | Tensor = 0.07) -> Tensor:
    """See `pyrift.losses.info_nce`. The temperature is a constant."""
    if isinstance(temperature, Tensor) and _is_trained(temperature):
        raise InvalidArgumentError("temperature requires a gradient, which info_nce does not give")
    return _of_pair((_our_info_nce, None, {"temperature": temperature}), queries, keys)


@outside_graphs
def gaussian_kl(mean: Tensor, log_variance: Tensor, *, reduction: str = "mean") -> Tensor:
    """See `pyrift.losses.gaussian_kl`."""
    return _of_pair((losses.gaussian_kl, None, {"reduction": reduction}), mean, log_variance)


@outside_graphs
def reparameterize(mean: Tensor, log_variance: Tensor, noise: Tensor) -> Tensor:
    """The sample mean + exp(log_variance / 2) * noise."""
    return Sample.apply(mean, log_variance, noise)  # type: ignore[no-any-return, no-untyped-call]


def _our_cross_entropy(
    logits: Tensor, targets: Tensor, weight: Tensor | None = None, **options: Any
) -> losses.Loss:
    return losses.cross_entropy(logits, targets, class_weights=weight, **options)


def _their_cross_entropy(logits: Tensor, targets: Tensor, *weight: Any, **options: Any) -> Tensor:
    return reference.cross_entropy(*_move_classes(logits, targets, -1, 1), *weight, **options)


def _our_binary(
    logits: Tensor, targets: Tensor, weight: Tensor | None = None, **options: Any
) -> losses.Loss:
    return losses.binary_cross_entropy(logits, targets, positive_weight=weight, **options)


def _their_binary(
    logits: Tensor, targets: Tensor, weight: Tensor | None = None, **options: Any
) -> Tensor:
    return reference.binary_cross_entropy_with_logits(
        logits, targets.to(logits.dtype), pos_weight=weight, **options
    )


def _our_info_nce(queries: Tensor, keys: Tensor, **options: Any) -> losses.Loss:
    with torch.autocast(queries.device.type, enabled=False):
        return losses.info_nce(queries, keys, **options)


def _elementwise(
    definition: Definition, function: Any, extras: Any, input: Tensor, target: Tensor
) -> Tensor:
    if input.shape == target.shape:
        value = direct(definition, function, extras, input, target, 0)
        if value is not None:
            return value
    return _general(definition, result_type(input, target), input, target)


def _general(
    definition: Any, dtype: torch.dtype, input: Tensor, target: Tensor, *weight: Tensor
) -> Tensor:
    """An elementwise loss with a result of type `dtype`."""
    _check_shape("target", target, input)
    input = _promote(input, dtype)
    if any(map(_is_trained, (target, *weight))):
        _, theirs, options = definition
        value: Tensor = theirs(*(widen(x, input) for x in (input, target, *weight)), **options)
        return value.to(dtype)
    return fused(definition, dtype, input, target, *weight)


def _weighted(
    definition: Definition, weight: Tensor, divides: bool, input: Tensor, *others: Tensor
) -> Tensor:
    """`divides` says whether the mean is over the sum of the weights."""
    _check_shape("weight", weight, input)
    ours, theirs, options = definition
    reduction = options["reduction"]
    choose("reduction", reduction, REDUCTIONS)
    dtype = result_type(input, others[0], weight)
    wide = torch.promote_types(dtype, torch.float32)  # until the end, for the gradient's sake too
    unreduced = ours, theirs, {**options, "reduction": "none"}
    terms = _general(unreduced, wide, input, *others) * weight
    if reduction == "none":
        return terms.to(dtype)
    if reduction == "sum" or not terms.numel():
        return terms.sum().to(dtype)
    return (terms.sum() / (weight.sum(dtype=wide) if divides else terms.numel())).to(dtype)


def _of_pair(definition: Definition, first: Tensor, second: Tensor, *constants: Tensor) -> Tensor:
    dtype = result_type(first, second)
    return fused(definition, dtype, _promote(first, dtype), second, *constants)


def _promote(first: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernels mix all narrower float types as they are."""
    converts = dtype is torch.float64 or not first.is_floating_point()
    return first.to(dtype) if converts else first


def _is_trained(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _move_classes(logits: Tensor, targets: Tensor, axis: int, to: int) -> tuple[Tensor, Tensor]:
    if logits.dim() <= 2:
        return logits, targets
    has_classes = targets.dim() == logits.dim()
    return logits.movedim(axis, to), targets.movedim(axis, to) if has_classes else targets


def _check_shape(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.shape != input.shape:
        raise InvalidArgumentError(
            f"{name} has shape {tuple(tensor.shape)}, but input has shape {tuple(input.shape)}, "
            "and nothing is broadcast"
        )


def _expand(name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    try:
        return tensor.expand(shape)
    except RuntimeError as error:
        raise InvalidArgumentError(f"{name} does not broadcast to input: {error}") from error
