"""pyrift's losses as autograd functions, with torch's names and signatures where torch has one.

None of them changes an input. What needs a gradient that the kernels do not give (that of a target,
or a second derivative) is left to torch's own function if there is one, and refused if not.

On a GPU, only a loss with labels makes the host wait, in order to check them. With `wait=False`,
and whenever a CUDA graph is being captured, it does not: a bad label then gives NaN in the loss and
the gradients, so that the optimizer skips the step.
"""

import warnings
from typing import Any, Literal, overload

import torch
from torch import Tensor

from pyrift.errors import InvalidArgumentError
from pyrift.torch._losses import definitions, formulas, short_cut
from pyrift.torch._losses.elementwise import elementwise, expand, is_trained, promote, weighted
from pyrift.torch._losses.head_rows import linear_rows
from pyrift.torch._losses.operations import evaluate
from pyrift.torch._losses.precision import (
    outside_autocast,
    product_type,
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
    "linear_cross_entropy",
    "linear_log_probs",
    "mse_loss",
    "reparameterize",
]


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    wait: bool = True,
) -> Tensor:
    """Classes are on axis 1. The mean over rows that are all ignored is 0, not NaN."""
    if size_average is not None or reduce is not None:
        reduction = _legacy_reduction(size_average, reduce)
    options = {
        "reduction": reduction,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "softcap": None,
        "z_loss": 0.0,
        "wait": wait,
    }
    value = short_cut.loss(definitions.CROSS_ENTROPY, options, (input, target, weight))
    return _cross_entropy(input, target, weight, options) if value is None else value


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    wait: bool = True,
) -> Tensor:
    """cross_entropy(linear(input, linear_weight, linear_bias), target), a few rows at a time.

    `input` may have any leading axes, which `target` shares. `softcap` replaces each logit z with
    softcap * tanh(z / softcap), and `z_loss` adds z_loss * logsumexp(logits)² to each row's term.
    torch's `options` only tune its own chunking, and have no effect. Without `wait`, a GPU also
    multiplies the ignored rows, since the host cannot tell which they are.

    As in torch, the loss of 16-bit tensors has their type, or is float32 under autocast.
    """
    if ignore_index is not None and target.is_floating_point():
        raise InvalidArgumentError("ignore_index is only for targets that are classes")
    settings = {
        "ignore_index": -100 if ignore_index is None else ignore_index,
        "label_smoothing": label_smoothing,
        "softcap": softcap,
        "z_loss": z_loss,
        "wait": wait,
    }
    dtype = result_type(input, linear_weight)
    if linear_weight.dim() > 2 or is_trained(target) or is_trained(weight):
        logits = _whole_logits(input, linear_weight, linear_bias)
        has_batch = input.dim() > 1 and linear_weight.dim() == 2
        pair = formulas.move_classes(logits, target, -1, 1) if has_batch else (logits, target)
        return _cross_entropy(*pair, weight, {"reduction": reduction, **settings})
    tensors = promote(input, dtype), linear_weight, linear_bias, target, weight
    head: dict[str, Any] = {**settings, "temperature": 1.0}
    head["product_type"] = product_type(input, linear_weight)
    if reduction == "none":
        return linear_rows(tensors, head, entropy=False)[0].to(dtype)
    head["reduction"] = reduction
    value = short_cut.small_head(head, tensors)
    return evaluate(definitions.HEAD, dtype, head, *tensors) if value is None else value


@overload
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: Literal[False] = False,
    ignore_index: int = -100,
    wait: bool = True,
) -> Tensor: ...


@overload
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: Literal[True],
    ignore_index: int = -100,
    wait: bool = True,
) -> tuple[Tensor, Tensor]: ...


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    ignore_index: int = -100,
    wait: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Each target's log-probability under softmax(capped logits / temperature).

    With `entropy` it gives a pair, whose second is the entropy of each softmax. Both have the shape
    of `target`, are float32 (or float64), have gradients, and are 0 where the target is ignored.
    """
    if target.is_floating_point():
        raise InvalidArgumentError(f"target is {target.dtype}; it must be an integer class per row")
    options = {
        "ignore_index": ignore_index,
        "label_smoothing": 0.0,
        "softcap": softcap,
        "z_loss": 0.0,
        "wait": wait,
        "temperature": temperature,
        "product_type": product_type(input, linear_weight),
    }
    input = promote(input, result_type(input, linear_weight))
    tensors = input, linear_weight, linear_bias, target, None
    terms, entropies = linear_rows(tensors, options, entropy=entropy)
    return (-terms, entropies) if entropy else -terms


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
        reduction = _legacy_reduction(size_average, reduce)
    loss, options = definitions.BINARY, {"reduction": reduction}
    if pos_weight is not None and pos_weight.shape != input.shape[-pos_weight.dim() :]:
        pos_weight = expand("pos_weight", pos_weight, input.shape)
    if weight is not None:
        weight = expand("weight", weight, input.shape)
        return weighted(loss, options, weight, input, target, pos_weight, divides=False)
    return elementwise(loss, options, input, target, pos_weight)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = _legacy_reduction(size_average, reduce)
    options = {"reduction": reduction}
    if weight is not None:
        return weighted(definitions.MSE, options, weight, input, target, divides=True)
    return elementwise(definitions.MSE, options, input, target)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = _legacy_reduction(size_average, reduce)
    options = {"reduction": reduction}
    if weight is not None:
        return weighted(definitions.L1, options, weight, input, target, divides=True)
    return elementwise(definitions.L1, options, input, target)


def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    options = {"reduction": reduction, "delta": delta}
    if weight is not None:  # unlike the other two, torch's mean does not divide by these
        return weighted(definitions.HUBER, options, weight, input, target, divides=False)
    return elementwise(definitions.HUBER, options, input, target)


def contrastive(
    a: Tensor,
    b: Tensor,
    similar: Tensor,
    *,
    margin: float = 1.0,
    reduction: str = "mean",
    wait: bool = True,
) -> Tensor:
    """See `pyrift.losses.contrastive`."""
    options = {"reduction": reduction, "margin": margin, "wait": wait}
    return _of_pair(definitions.CONTRASTIVE, options, a, b, similar)


def info_nce(queries: Tensor, keys: Tensor, *, temperature: float | Tensor = 0.07) -> Tensor:
    """See `pyrift.losses.info_nce`. The temperature is a constant."""
    if not isinstance(temperature, Tensor):
        return _of_pair(definitions.INFO_NCE, {"temperature": temperature}, queries, keys, None)
    if is_trained(temperature):
        raise InvalidArgumentError("temperature requires a gradient, which info_nce does not give")
    return _of_pair(definitions.INFO_NCE, {"temperature": 1.0}, queries, keys, temperature)


def gaussian_kl(mean: Tensor, log_variance: Tensor, *, reduction: str = "mean") -> Tensor:
    """See `pyrift.losses.gaussian_kl`."""
    return _of_pair(definitions.GAUSSIAN_KL, {"reduction": reduction}, mean, log_variance)


def reparameterize(mean: Tensor, log_variance: Tensor, noise: Tensor) -> Tensor:
    """The sample mean + exp(log_variance / 2) * noise."""
    options = {"reduction": "none"}
    return evaluate(definitions.SAMPLE, mean.dtype, options, mean, log_variance, noise)


def _cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, options: dict[str, Any]
) -> Tensor:
    dtype = result_type(input)
    if input.dim() > 2:
        input, target = formulas.move_classes(input, target, 1, -1)
    if not (is_trained(target) or is_trained(weight)):
        return evaluate(definitions.CROSS_ENTROPY, dtype, options, input, target, weight)
    if options["ignore_index"] >= 0 and target.is_floating_point():
        raise InvalidArgumentError("ignore_index is only for targets that are classes")
    with outside_autocast(input):
        wide = widen(input, input), widen(target, input), widen(weight, input)
        return formulas.cross_entropy(*wide, **options).to(dtype)


def _whole_logits(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a weight of (classes, ..., features), whose leading axes the logits take."""
    flat_bias = None if bias is None else bias.flatten()
    logits = torch.nn.functional.linear(input, weight.flatten(0, -2), flat_bias)
    return logits.reshape(*input.shape[:-1], *weight.shape[:-1])


def _of_pair(
    definition: definitions.Definition,
    options: dict[str, Any],
    first: Tensor,
    second: Tensor,
    *constants: Tensor | None,
) -> Tensor:
    value = short_cut.pair(definition, options, (first, second, *constants))
    if value is not None:
        return value
    dtype = result_type(first, second)
    return evaluate(definition, dtype, options, promote(first, dtype), second, *constants)


def _legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    is_reduced, is_mean = reduce is None or reduce, size_average is None or size_average
    reduction = ("mean" if is_mean else "sum") if is_reduced else "none"
    warnings.warn(f"size_average and reduce are deprecated; use {reduction=}", stacklevel=3)
    return reduction
