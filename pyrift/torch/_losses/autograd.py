"""Puts pyrift's losses into torch's autograd."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyrift import losses
from pyrift._arrays.views import HOST
from pyrift._ffi.memory import WORTH_HUGE_PAGES, advise_huge_pages
from pyrift._ffi.native import check, ffi, lib
from pyrift._losses.call import LOSS_SIZE, REDUCTIONS
from pyrift.errors import InvalidArgumentError
from pyrift.torch._tensors import REAL_TYPES, TORCH

# A loss in pyrift.losses, the same in torch (or None), and the keywords that both take.
Definition = tuple[Callable[..., losses.Loss], Callable[..., Tensor] | None, dict[str, Any]]

_REDUCED = {name: REDUCTIONS[name] for name in ("mean", "sum")}
_SCALARS = {
    dtype: torch.empty((), dtype=torch.promote_types(dtype, torch.float32), device="cpu")
    for dtype in REAL_TYPES
}
# The types of an input and its target that the kernels take together.
_PAIRS = {(dtype, dtype) for dtype in REAL_TYPES} | {
    (dtype, torch.float32) for dtype in (torch.bfloat16, torch.float16)
}
# A GPU scales so many elements in less time than the host takes to fetch the factor.
_QUICKER_THAN_WAITING = 1 << 22
_NO_SECOND_DERIVATIVE = "this function has no second derivative, so create_graph must be False"


class Fused(torch.autograd.Function):
    """Computes the gradient in the forward pass, for the upstream gradient of 1 that is usual.

    Any other upstream gradient computes it again, which costs about what scaling it would.
    """

    @staticmethod
    def forward(ctx: Any, plan: tuple[Definition, bool, torch.dtype], *tensors: Any) -> Tensor:
        (ours, _, options), wants_gradient, dtype = plan
        value, ctx.gradient = ours(*tensors, **options, gradient=wants_gradient)
        ctx.definition = plan[0]
        ctx.save_for_backward(*tensors)
        first = tensors[0]
        result: Tensor = _scalar(value, dtype, first) if type(value) is float else value.to(dtype)
        return result

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd may keep or change what it is given, so a second pass starts afresh.
        gradient, ctx.gradient = ctx.gradient, None
        if gradient is None or torch.is_grad_enabled() or upstreams[0].item() != 1:
            gradient = _gradient_again(ctx, upstreams[0], gradient)
        gradients = gradient if type(gradient) is tuple else (gradient,)
        return (None, *gradients, None, None)[: len(ctx.needs_input_grad)]


def _gradient_again(ctx: Any, upstream: Tensor, out: Any) -> Any:
    (ours, theirs, options), tensors = ctx.definition, ctx.saved_tensors
    if not torch.is_grad_enabled():
        scale = upstream if upstream.dim() else upstream.item()
        return ours(*tensors, **options, out=out, upstream=scale).gradient
    if theirs is None:
        raise InvalidArgumentError(_NO_SECOND_DERIVATIVE)
    # A view, or the input's hooks would be given this gradient too.
    first = tensors[0].view_as(tensors[0])
    value = theirs(*(widen(tensor, first) for tensor in (first, *tensors[1:])), **options)
    return torch.autograd.grad(value, first, upstream.to(value.dtype), create_graph=True)[0]


def widen(tensor: Tensor | None, first: Tensor) -> Tensor | None:
    """Converts floats to the type that a loss of `first` is computed in."""
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor.to(torch.promote_types(first.dtype, torch.float32))


def result_type(first: Tensor, *others: Tensor) -> torch.dtype:
    """Under autocast a loss of 16-bit inputs is float32, as torch's own are."""
    dtype = first.dtype
    for other in others:
        if other.dtype is not dtype:
            dtype = torch.promote_types(dtype, other.dtype)
    widens = dtype.itemsize < 4 and torch.is_autocast_enabled(first.device.type)
    return torch.float32 if widens else dtype


def _scalar(value: float, dtype: torch.dtype, like: Tensor) -> Tensor:
    try:
        return torch.scalar_tensor(value, dtype=dtype, device=like.device)
    except RuntimeError:  # it does not fit the type
        return torch.scalar_tensor(value * math.inf, dtype=dtype, device=like.device)


def fused(definition: Definition, dtype: torch.dtype, *tensors: Tensor | None) -> Tensor:
    is_reduced = definition[2].get("reduction") != "none"
    is_trained = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    plan = definition, is_reduced and is_trained and torch.is_grad_enabled(), dtype
    return Fused.apply(plan, *tensors)  # type: ignore[no-any-return, no-untyped-call]


class Direct(torch.autograd.Function):
    """`Fused` for what `direct` has already computed."""

    @staticmethod
    def forward(ctx: Any, outcome: Any, first: Tensor, target: Tensor) -> Tensor:
        value: Tensor = outcome[0]
        _, ctx.gradient, ctx.definition, ctx.multiplies = outcome
        ctx.save_for_backward(first, target)
        return value

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        gradient, ctx.gradient = ctx.gradient, None
        is_ready = gradient is not None and not torch.is_grad_enabled()
        if is_ready and ctx.multiplies:
            gradient.mul_(upstreams[0])
        elif not is_ready or upstreams[0].item() != 1:
            gradient = _gradient_again(ctx, upstreams[0], gradient)
        return None, gradient, None


# What torch wraps round these two is for features that `Direct` lacks, such as torch.func.
_apply_direct: Callable[..., Tensor] = super(torch.autograd.Function, Direct).apply
Direct._backward_cls.apply = Direct.backward  # type: ignore[attr-defined]


def direct(
    definition: Definition, function: Any, extras: Any, first: Tensor, target: Tensor, classes: int
) -> Tensor | None:
    """A short cut past `fused` for the usual training step, or None for anything else.

    A small loss takes less time than `fused` takes to examine its arguments. The caller has checked
    the shapes. `classes` is 0 unless the targets are indices, and `extras` follow them in the call.
    """
    dtype, target_dtype, on_cpu = first.dtype, target.dtype, first.is_cpu
    code = REAL_TYPES.get(dtype)
    target_code = lib.RT_INT64 if classes else REAL_TYPES.get(target_dtype)
    reduction = _REDUCED.get(definition[2]["reduction"])
    if not (
        code is not None
        and reduction is not None
        and (target_dtype is torch.int64 if classes else (dtype, target_dtype) in _PAIRS)
        and first.requires_grad
        and torch.is_grad_enabled()
        and (target.is_cpu if on_cpu else first.is_cuda and first.device == target.device)
        and first.is_contiguous()
        and target.is_contiguous()
        and not (target.requires_grad or first.is_neg() or target.is_neg())
    ):
        return None
    address, target_address, rows = first.data_ptr(), target.data_ptr(), target.numel()
    if not (address and target_address) or (address | target_address) % 8:
        return None
    columns = classes or 1
    size, is_narrow = rows * columns, dtype.itemsize < 4
    gradient = torch.empty_like(first)
    gradients = ((gradient.data_ptr(), size, code),)
    if on_cpu:
        device, stream = HOST, ffi.NULL
        value = torch.empty_like(_SCALARS[dtype])  # the quickest way to a new tensor
        if size >= WORTH_HUGE_PAGES:
            advise_huge_pages(gradient, gradients[0][0])
    else:
        device = TORCH.device(first)
        stream = ffi.cast("void*", TORCH.current_stream(device))
        value = first.new_empty((), dtype=_SCALARS[dtype].dtype)
    total = value.data_ptr(), 1, lib.RT_FLOAT32 if is_narrow else code
    fields = LOSS_SIZE, device, stream, rows, columns, reduction, 1.0, gradients, (), (), total
    inputs = [(address, size, code)], [(target_address, rows, target_code)]
    check(function([fields], *inputs, *extras, ffi.NULL))
    if is_narrow:
        value = value.to(result_type(first) if classes else result_type(first, target))
    multiplies = not on_cpu and not is_narrow and size <= _QUICKER_THAN_WAITING
    return _apply_direct((value, gradient, definition, multiplies), first, target)


class Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, log_variance: Tensor, noise: Tensor) -> Tensor:
        ctx.save_for_backward(log_variance, noise)
        sample: Tensor = losses.reparameterize(mean, log_variance, noise)
        return sample

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InvalidArgumentError(_NO_SECOND_DERIVATIVE)
        log_variance, noise = ctx.saved_tensors
        for_noise = None
        if ctx.needs_input_grad[2]:
            for_noise = losses.reparameterize(torch.zeros_like(noise), log_variance, upstreams[0])
        return *losses.reparameterize_backward(log_variance, noise, upstreams[0]), for_noise
