"""The fused head with a term for each row, as the operation torch.ops.pyrift.linear_rows.

The weight's gradient depends on every row's upstream gradient, so it cannot be computed ahead. The
forward pass gives only the terms, and the backward pass computes the logits again.
"""

from typing import Any

import torch
from torch import Tensor

from pyrift._losses.call import find
from pyrift._losses.head import run_head
from pyrift.torch._losses import formulas, operations
from pyrift.torch._losses.backward import differentiate
from pyrift.torch._losses.definitions import HEAD_OPTIONS, HEAD_TENSORS, Options, Tensors, head_of
from pyrift.torch._losses.precision import outside_autocast, precision_of


def linear_rows(tensors: Tensors, options: Options, *, entropy: bool) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy, and its entropy, which is empty unless it is asked for."""
    input, linear_weight, linear_bias, *constants = tensors
    if torch.is_grad_enabled() and not operations.may_be_traced(tensors):
        # Copies are small beside the logits, and free the caller to change these afterwards.
        input = _copy("input", input)
        linear_bias = None if linear_bias is None else _copy("linear_bias", linear_bias)
    terms, entropies = torch.ops.pyrift.linear_rows(
        input, linear_weight, linear_bias, *constants, **options, entropy=entropy
    )
    return terms, entropies


def _copy(name: str, tensor: Tensor) -> Tensor:
    find(name, tensor)  # refuses a tensor with no memory, which clone() would read
    return tensor.clone()


def _forward(*tensors: Any, entropy: bool, **options: Any) -> tuple[Tensor, Tensor]:
    with outside_autocast(tensors[0]):
        head = head_of(tensors, options)
        terms, entropies, _ = run_head(head, "none", [False] * 3, entropy=entropy)
    # Clones, since autograd lets no one change a view that is one of several outputs.
    return terms.clone(), entropies.clone() if entropy else terms.new_empty(0)


def _fake_forward(input: Tensor, *_: Any, entropy: bool, **options: Any) -> tuple[Tensor, Tensor]:
    terms = input.new_empty(input.shape[:-1], dtype=precision_of(input))
    return terms, terms.new_empty(terms.shape if entropy else 0)


def _gradients(*arguments: Any, wanted: int, **options: Any) -> tuple[Tensor, ...]:
    *tensors, upstream, entropy_upstream = arguments
    flags = operations.flags_of(wanted, 3)
    with outside_autocast(tensors[0]):
        outcome = run_head(
            head_of(tensors, options),
            "none",
            flags,
            upstream,
            entropy=entropy_upstream is not None,
            entropy_upstream=entropy_upstream,
            will_be_scaled=True,
        )
    return tuple(operations.as_outputs(outcome.gradients, tensors, flags))


def _fake_gradients(*arguments: Any, wanted: int, **_: Any) -> tuple[Tensor, ...]:
    return tuple(operations.empty_gradients(arguments, operations.flags_of(wanted, 3)))


def _remember(ctx: Any, inputs: Tensors, keyword_only_inputs: Options, output: Tensors) -> None:
    ctx.options = dict(keyword_only_inputs)
    ctx.has_entropy = ctx.options.pop("entropy")
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, upstream: Tensor, entropy_upstream: Tensor) -> tuple[Tensor | None, ...]:
    tensors, options, wanted = ctx.saved_tensors, ctx.options, ctx.needs_input_grad[:3]
    if any(ctx.needs_input_grad[3:]):
        raise NotImplementedError("the head was traced with a constant target and weight")

    def formula(*wide: Any) -> list[Tensor]:
        terms = formulas.linear_cross_entropy(*wide, **options, reduction="none")
        if not ctx.has_entropy:
            return [terms]
        return [terms, formulas.linear_entropy(wide[0], wide[1], wide[2], wide[3], options)]

    if torch.is_grad_enabled():
        upstreams = [upstream, entropy_upstream] if ctx.has_entropy else [upstream]
        return *differentiate(formula, tensors, wanted, upstreams), None, None
    gradients = torch.ops.pyrift.linear_rows_backward(
        *tensors,
        upstream,
        entropy_upstream if ctx.has_entropy else None,
        **options,
        wanted=operations.bits_of(wanted),
    )
    return *(x if wants else None for x, wants in zip(gradients, wanted, strict=True)), None, None


operations.register(
    "linear_rows",
    f"({HEAD_TENSORS}, *, {HEAD_OPTIONS}, bool entropy) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
)
operations.register(
    "linear_rows_backward",
    f"({HEAD_TENSORS}, Tensor upstream, Tensor? entropy_upstream, *, {HEAD_OPTIONS}, int wanted)"
    " -> (Tensor, Tensor, Tensor)",
    _gradients,
    _fake_gradients,
)
operations.register_backward("linear_rows", _backward, _remember)
