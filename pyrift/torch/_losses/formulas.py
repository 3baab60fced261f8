"""The losses in torch's own operations, for derivatives that the kernels do not give.

These are second derivatives, and the gradients of targets and weights. Each function takes the
arguments of the loss's definition, with classes on the last axis.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    *,
    softcap: float | None,
    z_loss: float,
    temperature: float = 1.0,
    wait: bool = True,  # torch's own loss never does
    **options: Any,
) -> Tensor:
    if not target.is_floating_point():
        target = target.long()
        input = _without_ignored(input, target, options["ignore_index"])
    logits = _adjust(input, softcap, temperature)
    value = functional.cross_entropy(*move_classes(logits, target, -1, 1), weight, **options)
    if not z_loss:
        return value
    penalties = z_loss * logits.logsumexp(-1).square()
    weights = torch.ones_like(penalties)
    if not target.is_floating_point():
        is_kept = target != options["ignore_index"]
        penalties = penalties.where(is_kept, 0)
        weights = is_kept if weight is None else weight[target.where(is_kept, 0)] * is_kept
    if options["reduction"] == "none":
        return value + penalties
    return value + penalties.sum() / (weights.sum() if options["reduction"] == "mean" else 1)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    *,
    product_type: torch.dtype,
    **options: Any,
) -> Tensor:
    """Multiplies in the tensors' own type, which has been widened, and not in `product_type`."""
    if not target.is_floating_point():
        input = _without_ignored(input, target, options["ignore_index"])
    logits = functional.linear(input, linear_weight, linear_bias)
    return cross_entropy(logits, target, weight, **options)


def linear_entropy(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    options: dict[str, Any],
) -> Tensor:
    input = _without_ignored(input, target, options["ignore_index"])
    logits = functional.linear(input, linear_weight, linear_bias)
    logs = _adjust(logits, options["softcap"], options["temperature"]).log_softmax(-1)
    entropy = -(logs.exp() * logs.clamp(min=torch.finfo(logs.dtype).min)).sum(-1)
    return entropy.where(target.long() != options["ignore_index"], 0)


def binary_cross_entropy(
    input: Tensor, target: Tensor, pos_weight: Tensor | None, *, reduction: str
) -> Tensor:
    return functional.binary_cross_entropy_with_logits(
        input, target.to(input.dtype), pos_weight=pos_weight, reduction=reduction
    )


def move_classes(logits: Tensor, targets: Tensor, axis: int, to: int) -> tuple[Tensor, Tensor]:
    """Moves the axis of classes in the logits, and in the targets if they are probabilities."""
    if logits.dim() <= 2:
        return logits, targets
    has_classes = targets.dim() == logits.dim()
    return logits.movedim(axis, to), targets.movedim(axis, to) if has_classes else targets


def _without_ignored(rows: Tensor, classes: Tensor, ignore_index: int) -> Tensor:
    """Zeroes the ignored rows, or a NaN in one would reach the gradients."""
    return rows.where((classes.long() != ignore_index).unsqueeze(-1), 0)


def _adjust(logits: Tensor, softcap: float | None, temperature: float) -> Tensor:
    capped = logits if softcap is None else softcap * (logits / softcap).tanh()
    return capped if temperature == 1 else capped / temperature
