"""Registers each loss as the operation torch.ops.pyrift.<name>, for whatever traces torch's calls.

An operation gives the value, and a gradient for each trained tensor. Bit i of its `wanted` asks for
that of tensor i; one that is not asked for is empty.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.overrides import has_torch_function

from pyrift._arrays.torch_private import is_dispatch_intercepted, modes_only_set_device
from pyrift.torch._losses import definitions
from pyrift.torch._losses.autograd import Fused
from pyrift.torch._losses.backward import differentiate, formula_with, scale
from pyrift.torch._losses.definitions import Definition, Options, Tensors
from pyrift.torch._losses.precision import gradient_type, precision_of

# torch is removing its jit, a function at a time.
is_tracing: Callable[[], bool] = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)
_LIBRARY: Any = torch.library.Library("pyrift", "DEF")  # type: ignore[no-untyped-call]
_ORDINARY = {Tensor, Parameter, type(None)}
_apply: Callable[..., Tensor] = Fused.apply


def evaluate(
    definition: Definition, dtype: torch.dtype, options: Options, *tensors: Tensor | None
) -> Tensor:
    """The loss as a `dtype`: by its operation if it may be traced, and else directly."""
    is_training = torch.is_grad_enabled()
    wanted = [
        is_training and tensor is not None and tensor.requires_grad
        for tensor in tensors[: definition.trained]
    ]
    if may_be_traced(tensors):
        # torch.jit.trace checks that a second run, under no_grad, records the same constants.
        bits = 0 if is_tracing() else bits_of(wanted)
        value: Tensor = getattr(torch.ops.pyrift, definition.name)(
            *tensors, **options, wanted=bits
        )[0]
    else:
        value = _apply(((definition, options, wanted), None), *tensors)
    return value if value.dtype is dtype else value.to(dtype)


def may_be_traced(tensors: Tensors) -> bool:
    """Whether a tracer, a mode or a tensor subclass needs to see each operation on these."""
    return bool(
        is_compiling()
        or not _ORDINARY.issuperset(map(type, tensors))
        or (has_torch_function(tensors) and not modes_only_set_device())
        or is_dispatch_intercepted()
        or is_tracing()
    )


def bits_of(flags: Sequence[bool]) -> int:
    return sum([1 << index for index, flag in enumerate(flags) if flag])


def flags_of(bits: int, count: int) -> list[bool]:
    return [bool(bits >> index & 1) for index in range(count)]


def empty_gradients(tensors: Tensors, wanted: Sequence[bool]) -> list[Tensor]:
    """With the shapes and types that an operation gives its gradients."""
    return [
        tensor.new_empty(tensor.shape, dtype=gradient_type(tensor))
        if wants
        else tensors[0].new_empty(0)
        for tensor, wants in zip(tensors, wanted, strict=False)
    ]


def as_outputs(gradients: Tensors, tensors: Tensors, wanted: Sequence[bool]) -> list[Tensor]:
    """Gives computed gradients the form that `empty_gradients` has promised the compiler."""
    return [
        gradient.to(gradient_type(tensor)).contiguous() if wants else tensors[0].new_empty(0)
        for gradient, tensor, wants in zip(gradients, tensors, wanted, strict=False)
    ]


def register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """`fake` gives the outputs' shapes and types alone."""
    _LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(name, torch.no_grad()(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"pyrift::{name}", fake, lib=_LIBRARY)


def register_backward(
    name: str, backward: Callable[..., Any], remember: Callable[..., None]
) -> None:
    """Also refuses forward-mode derivatives, which torch would silently take to be 0."""
    torch.library.register_autograd(
        f"pyrift::{name}", backward, setup_context=remember, lib=_LIBRARY
    )
    kernel: Any = torch.library.get_kernel(f"pyrift::{name}", "AutogradCPU")

    def guarded(keys: Any, *tensors: Any, **options: Any) -> Any:
        if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):  # type: ignore[no-untyped-call]
            raise NotImplementedError(f"{name} has no jvp; use torch's losses in forward mode")
        return kernel.call_boxed(keys, *tensors, **options)

    for key in ("AutogradCPU", "AutogradCUDA"):
        _LIBRARY.impl(name, guarded, key, with_keyset=True)


def _register_loss(definition: Definition) -> None:
    count = definition.trained

    def run(*tensors: Any, wanted: int, **options: Any) -> tuple[Tensor, ...]:
        flags = flags_of(wanted, count)
        value, gradients = definition.compute(tensors, options, flags)
        return value, *as_outputs(gradients, tensors, flags)

    def fake(*tensors: Any, wanted: int, reduction: str = "mean", **_: Any) -> tuple[Tensor, ...]:
        first = tensors[0]
        terms = first.shape[:-1] if definition.by_rows else first.shape
        value = first.new_empty(terms if reduction == "none" else (), dtype=precision_of(first))
        return value, *empty_gradients(tensors, flags_of(wanted, count))

    def remember(ctx: Any, inputs: Tensors, keyword_only_inputs: Options, output: Tensors) -> None:
        ctx.options = dict(keyword_only_inputs)
        ctx.computed = ctx.options.pop("wanted")
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*output[1:], *inputs)

    def backward(ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        saved, options, wanted = ctx.saved_tensors, ctx.options, ctx.needs_input_grad[:count]
        gradients, tensors = saved[:count], saved[count:]
        if any(ctx.needs_input_grad[count:]) and definition.formula:
            raise NotImplementedError(
                f"{definition.name} was traced with a constant target and weight; trace it again "
                "with the ones that require a gradient"
            )
        if upstream is None or not any(wanted):
            return (None,) * len(tensors)
        if torch.is_grad_enabled():
            formula = formula_with(definition.formula, options)
            gradients = differentiate(formula, tensors, wanted, [upstream])
        else:
            if bits_of(wanted) & ~ctx.computed:  # it was traced with tensors that were not trained
                operation = getattr(torch.ops.pyrift, definition.name)
                gradients = operation(*tensors, **options, wanted=bits_of(wanted))[1:]
            if definition.mask:
                upstream = definition.mask(upstream, tensors, options)
            gradients = [x if wants else None for x, wants in zip(gradients, wanted, strict=True)]
            gradients = scale(gradients, upstream, in_place=False)
        return *gradients, *[None] * (len(tensors) - count)

    outputs = ", ".join(["Tensor"] * (1 + count))
    register(definition.name, f"({definition.schema}, int wanted) -> ({outputs})", run, fake)
    register_backward(definition.name, backward, remember)


for _definition in definitions.ALL:
    _register_loss(_definition)
