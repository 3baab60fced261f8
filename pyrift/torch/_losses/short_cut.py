"""A short cut for the usual training step: a mean or a sum over plain, contiguous tensors.

A small loss takes less time than the general path takes to examine its arguments. Each public
function here gives None for a case that it does not cover, and the caller takes the general path.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled

from pyrift._arrays.libraries import library_of
from pyrift._arrays.torch_private import keeps_graph, quick_apply, saved_tensor_hooks
from pyrift._arrays.views import HOST
from pyrift._ffi.memory import WORTH_HUGE_PAGES, advise_huge_pages
from pyrift._ffi.native import check, ffi, integer, lib, number
from pyrift._losses.call import LOSS_SIZE
from pyrift._losses.torch_products import LEAST_CONVOLVED_TERMS
from pyrift.torch._losses import definitions
from pyrift.torch._losses.autograd import differentiable_gradients, scaled_gradients
from pyrift.torch._losses.definitions import Computed, Definition, Options, Tensors
from pyrift.torch._losses.operations import may_be_traced
from pyrift.torch._losses.precision import result_type

_NULL, _BFLOAT16 = ffi.NULL, torch.bfloat16
_REDUCTIONS = {"mean": lib.RT_REDUCTION_MEAN, "sum": lib.RT_REDUCTION_SUM}
_SINGLE, _DOUBLE = (torch.empty((), dtype=t, device="cpu") for t in (torch.float32, torch.float64))
_TORCH: Any = library_of(_SINGLE)
# For each type of input: its code, its value's code, and an example of its value. float16 is left
# out, since its gradient has another type.
_TYPES = {
    torch.float64: (lib.RT_FLOAT64, lib.RT_FLOAT64, _DOUBLE),
    torch.float32: (lib.RT_FLOAT32, lib.RT_FLOAT32, _SINGLE),
    torch.bfloat16: (lib.RT_BFLOAT16, lib.RT_FLOAT32, _SINGLE),
}
# Each loss's function in librift, and the arguments that come between its targets and its value.
_KERNELS: dict[str, tuple[Any, Callable[[Options], tuple[Any, ...]]]] = {
    definitions.CROSS_ENTROPY.name: (
        lib.rt_loss_cross_entropy,
        lambda options: (
            _NULL,
            integer("ignore_index", options["ignore_index"], "int64_t"),
            number("label_smoothing", options["label_smoothing"]),
        ),
    ),
    definitions.BINARY.name: (lib.rt_loss_binary_cross_entropy, lambda _: (_NULL, 1.0)),
    definitions.MSE.name: (lib.rt_loss_mse, lambda _: ()),
    definitions.L1.name: (lib.rt_loss_mae, lambda _: ()),
    definitions.HUBER.name: (
        lib.rt_loss_huber,
        lambda options: (number("delta", options["delta"]),),
    ),
}
_FIRST = (True,)  # which tensors want a gradient
_LEAST_WIDTH = 16  # a narrower head counts as this wide, which keeps a small head to 2^20 logits


class Attached(torch.autograd.Function):
    """`Fused` for a value and gradients that have been computed already.

    It holds its tensors itself, which is quicker than saving them, but hides them from the hooks
    on saved tensors.
    """

    @staticmethod
    def forward(ctx: Any, outcome: tuple[Tensor, Any], *_: Any) -> Tensor:
        value, ctx.held = outcome
        return value

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.held is None:
            raise RuntimeError(
                "cannot go backward through a loss a second time, unless the first pass has "
                "retain_graph=True"
            )
        (plan, gradients, tensors), upstream = ctx.held, upstreams[0]
        is_last = not keeps_graph()
        if is_last:
            ctx.held = None
        if is_grad_enabled():
            gradients = differentiable_gradients(plan, gradients, tensors, upstream)
        elif not (is_last and upstream.is_cpu and upstream.item() == 1):
            gradients = scaled_gradients(plan, gradients, tensors, upstream)
        return None, *gradients, None


_attach = quick_apply(Attached)


def loss(definition: Definition, options: Options, tensors: Tensors) -> Tensor | None:
    """For a loss of one trained input. The tensors are that, its target, and any weights."""
    input, target = tensors[0], tensors[1]
    if not (_is_usual(options, tensors, target) and input.requires_grad):
        return None
    dtype, shape, target_dtype = input.dtype, input.shape, target.dtype
    if definition.by_rows:
        fits = target_dtype is torch.int64 and len(shape) == 2 and target.shape == (shape[0],)
    else:
        is_mixed = dtype is _BFLOAT16 and target_dtype is torch.float32
        fits = (target_dtype is dtype or is_mixed) and target.shape == shape
    is_together = target.is_cpu if input.is_cpu else input.is_cuda and input.device == target.device
    if not (fits and is_together and dtype in _TYPES):
        return None
    address, target_address = _address_of(input), _address_of(target)
    if not (address and target_address):
        return None
    gradient = torch.empty_like(input)
    value = _run(definition, options, input, address, target, target_address, gradient)
    value = _attach((value, ((definition, options, _FIRST), (gradient,), tensors)), input, target)
    if dtype is _BFLOAT16:
        return value.to(result_type(input) if definition.by_rows else result_type(input, target))
    return value


def small_head(options: Options, tensors: Tensors) -> Tensor | None:
    """For a head on the CPU whose logits are too few to be worth chunks, with no row ignored."""
    input, weight, bias, target, _ = tensors
    if (
        not _is_usual(options, tensors, target)
        or options["z_loss"]
        or options["softcap"] is not None
    ):
        return None
    dtype = options["product_type"]
    for tensor in (input, weight) if bias is None else (input, weight, bias):
        if tensor.dtype is not dtype or not tensor.is_cpu or not _address_of(tensor):
            return None
    wanted = input.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad
    if dtype is _BFLOAT16 or dtype not in _TYPES or weight.dim() != 2 or True not in wanted:
        return None
    classes, width = weight.shape
    if not (
        target.dtype is torch.int64
        and target.is_cpu
        and input.shape == (*target.shape, width)
        and (bias is None or bias.shape == (classes,))
        and target.numel() * classes * max(width, _LEAST_WIDTH) < LEAST_CONVOLVED_TERMS
        and _address_of(target)
        and not np.count_nonzero(target.numpy() == options["ignore_index"])
    ):
        return None
    value, gradients = _compute_small_head(tensors, options, wanted)
    held = (_SMALL_HEAD, options, wanted), gradients, tensors
    return _attach((value, held), input, weight, bias, target)


def _compute_small_head(tensors: Tensors, options: Options, wanted: Sequence[bool]) -> Computed:
    input, weight, bias, target, _ = tensors
    is_flat = input.dim() == 2
    rows, weight = input.data if is_flat else input.data.reshape(-1, weight.shape[1]), weight.data
    logits = torch.nn.functional.linear(rows, weight, None if bias is None else bias.data)
    operands = logits, logits.data_ptr(), target, target.data_ptr()
    value = _run(definitions.CROSS_ENTROPY, options, *operands, logits)
    for_input = logits.mm(weight) if wanted[0] else None
    if for_input is not None and not is_flat:
        for_input = for_input.view(input.shape)
    for_weight = logits.t().mm(rows) if wanted[1] else None
    return value, (for_input, for_weight, logits.sum(0) if wanted[2] else None)


_SMALL_HEAD = dataclasses.replace(definitions.HEAD, compute=_compute_small_head)


def _is_usual(options: Options, tensors: Tensors, target: Tensor) -> bool:
    """Whether it is an eager, reduced loss in training, with a constant target and no weights."""
    return (
        not may_be_traced(tensors)
        and options["reduction"] in ("mean", "sum")
        and (len(tensors) == 2 or tensors[-1] is None)
        and is_grad_enabled()
        and not (target.requires_grad or saved_tensor_hooks())
    )


def _address_of(tensor: Tensor) -> int:
    """0 unless librift can read the tensor where it is. `has_memory` says what can be amiss."""
    try:
        address, start = tensor.data_ptr(), tensor.storage_offset() * tensor.itemsize
        has_memory = address > start and start + tensor.nbytes <= tensor.untyped_storage().nbytes()
        is_plain = has_memory and not address % 8 and tensor.is_contiguous() and not tensor.is_neg()
    except RuntimeError:  # sparse, or a wrapper of torch.func
        return 0
    return address if is_plain else 0


def _run(
    definition: Definition,
    options: Options,
    input: Tensor,
    address: int,
    target: Tensor,
    target_address: int,
    gradient: Tensor,
) -> Tensor:
    """Writes the gradient, and gives the value."""
    code, value_code, example = _TYPES[input.dtype]
    target_code = lib.RT_INT64 if definition.by_rows else _TYPES[target.dtype][0]
    size, rows, gradient_address = input.numel(), target.numel(), gradient.data_ptr()
    if input.is_cpu:
        device, stream = HOST, _NULL
        value = torch.empty_like(example)  # the quickest way to a new tensor
        if size >= WORTH_HUGE_PAGES:
            advise_huge_pages(gradient, gradient_address)
    else:
        device = _TORCH.device(input)
        stream = ffi.cast("void*", _TORCH.current_stream(device))
        value = input.new_empty((), dtype=example.dtype)
    gradients, total = ((gradient_address, size, code),), (value.data_ptr(), 1, value_code)
    reduction = _REDUCTIONS[options["reduction"]]
    fields = LOSS_SIZE, device, stream, rows, size // rows, reduction, 1.0, gradients, (), (), total
    inputs, targets = [(address, size, code)], [(target_address, rows, target_code)]
    function, extras_of = _KERNELS[definition.name]
    check(function([fields], inputs, targets, *extras_of(options), _NULL))
    return value
