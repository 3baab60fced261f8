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

from pyrift._arrays.reader import locate_plain
from pyrift._arrays.torch_private import quick_apply
from pyrift._arrays.views import HOST, Row
from pyrift._ffi.memory import WORTH_HUGE_PAGES, advise_huge_pages
from pyrift._ffi.native import check, ffi, integer, lib, number
from pyrift._losses.call import LOSS_SIZE
from pyrift._losses.torch_products import LEAST_CONVOLVED_TERMS
from pyrift.torch._losses import definitions
from pyrift.torch._losses.autograd import Fused
from pyrift.torch._losses.definitions import Computed, Definition, Options, Tensors
from pyrift.torch._losses.operations import may_be_traced
from pyrift.torch._losses.precision import gradient_type, result_type
from pyrift.torch._losses.waiting import may_wait
from pyrift.torch._tensors import TORCH

_NULL, _SCRATCH_SIZE = ffi.NULL, lib.RT_LOSS_SCRATCH_SIZE
_REDUCTIONS = {"mean": lib.RT_REDUCTION_MEAN, "sum": lib.RT_REDUCTION_SUM}
_SINGLE, _DOUBLE = (torch.empty((), dtype=t, device="cpu") for t in (torch.float32, torch.float64))
_SINGLE_CODE, _DOUBLE_CODE = lib.RT_FLOAT32, lib.RT_FLOAT64
_WIDE, _NARROW = {torch.float32, torch.float64}, {torch.bfloat16, torch.float16}
_CODES = {
    torch.float64: lib.RT_FLOAT64,
    torch.float32: lib.RT_FLOAT32,
    torch.bfloat16: lib.RT_BFLOAT16,
    torch.float16: lib.RT_FLOAT16,
    torch.int64: lib.RT_INT64,
}
# Each loss's function in librift, and the arguments that come between its arrays and its value.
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
    definitions.CONTRASTIVE.name: (
        lib.rt_loss_contrastive,
        lambda options: (number("margin", options["margin"]),),
    ),
    definitions.GAUSSIAN_KL.name: (lib.rt_loss_gaussian_kl, lambda _: ()),
}
_LEAST_WIDTH = 16  # a narrower head counts as this wide, which keeps a small head to 2^20 logits
_LEAST_CHUNKED_ON_GPU = 1 << 30  # terms; below it, chunking in Python takes longer than the GPU
_attach = quick_apply(Fused)


def loss(definition: Definition, options: Options, tensors: Tensors) -> Tensor | None:
    """For a loss of one trained input. The tensors are that, its target, and any weights."""
    input, target = tensors[0], tensors[1]
    if not _is_usual(options, tensors) or not input.requires_grad or target.requires_grad:
        return None
    if len(tensors) > 2 and tensors[2] is not None:
        return None
    dtype, shape, target_dtype = input.dtype, input.shape, target.dtype
    is_narrow = dtype in _NARROW
    if definition.by_rows:
        fits = target_dtype is torch.int64 and len(shape) == 2 and target.shape == (shape[0],)
    else:
        is_mixed = is_narrow and target_dtype is torch.float32
        fits = (target_dtype is dtype or is_mixed) and target.shape == shape
    if not (fits and (is_narrow or dtype in _WIDE)):
        return None
    found, found_target = locate_plain(input), locate_plain(target)
    if not (found and found_target and found[1] == found_target[1]):
        return None
    arrays, size, rows = ([found[0]], [found_target[0]]), found[0][1], found_target[0][1]
    if is_narrow:
        dtype = gradient_type(input)
        gradient = torch.empty_like(input, dtype=dtype)
    else:
        gradient = torch.empty_like(input)
    outputs = ((gradient.data_ptr(), size, _CODES[dtype]),)
    if size >= WORTH_HUGE_PAGES and input.is_cpu:
        advise_huge_pages(gradient, outputs[0][0])
    value = _run(definition, options, input, rows, arrays, outputs)
    value = _attach(((definition, options, (True,)), (value, (gradient,))), *tensors)
    if is_narrow:
        return value.to(result_type(input) if definition.by_rows else result_type(input, target))
    return value


def pair(definition: Definition, options: Options, tensors: Tensors) -> Tensor | None:
    """For a loss of two trained matrices, which may have a constant for each row."""
    first, second = tensors[0], tensors[1]
    if definition.name not in _KERNELS or not _is_usual(options, tensors):
        return None
    dtype, shape = first.dtype, first.shape
    if not (dtype in _WIDE and len(shape) == 2 and first.requires_grad and second.requires_grad):
        return None
    arrays, code, device = [], _CODES[dtype], first.device
    for tensor, own_shape in zip(tensors, (shape, shape, shape[:1]), strict=False):
        fits = tensor.dtype is dtype and tensor.shape == own_shape and tensor.device == device
        if not (fits and (found := locate_plain(tensor))):
            return None
        arrays.append([found[0]])
    size = first.numel()
    if size >= WORTH_HUGE_PAGES:
        return None
    gradients = torch.empty_like(first), torch.empty_like(second)
    outputs = (gradients[0].data_ptr(), size, code), (gradients[1].data_ptr(), size, code)
    value = _run(definition, options, first, shape[0], arrays, outputs)
    return _attach(((definition, options, (True, True)), (value, gradients)), *tensors)


def small_head(options: Options, tensors: Tensors) -> Tensor | None:
    """For a head whose logits are too few to be worth chunks. On the CPU no row may be ignored."""
    input, weight, bias, target, class_weights = tensors
    is_plain = class_weights is None and options["softcap"] is None and not options["z_loss"]
    if not (is_plain and _is_usual(options, tensors)):
        return None
    dtype, device = options["product_type"], target.device
    for tensor in (input, weight) if bias is None else (input, weight, bias):
        if tensor.dtype is not dtype or tensor.device != device or not locate_plain(tensor):
            return None
    wanted = input.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad
    if dtype not in _WIDE or weight.dim() != 2 or True not in wanted:
        return None
    classes, width = weight.shape
    if not (
        target.dtype is torch.int64
        and input.shape == (*target.shape, width)
        and (bias is None or bias.shape == (classes,))
        and locate_plain(target)
    ):
        return None
    terms = target.numel() * classes * max(width, _LEAST_WIDTH)
    if not target.is_cpu:
        is_small = target.is_cuda and terms < _LEAST_CHUNKED_ON_GPU
    else:
        ignored = options["ignore_index"]
        is_small = terms < LEAST_CONVOLVED_TERMS and not np.count_nonzero(target.numpy() == ignored)
    if not is_small:
        return None
    return _attach(((_SMALL_HEAD, options, wanted), None), *tensors)


def _compute_small_head(tensors: Tensors, options: Options, wanted: Sequence[bool]) -> Computed:
    input, weight, bias, target, _ = tensors
    is_flat = input.dim() == 2
    rows, count = input if is_flat else input.reshape(-1, weight.shape[1]), target.numel()
    if target.is_cuda:  # a NaN in an ignored row must not reach the weight's gradient
        rows = rows.where(target.view(-1, 1) != options["ignore_index"], 0)
    logits = torch.nn.functional.linear(rows, weight, bias)
    in_place = logits.data_ptr(), logits.numel(), _CODES[logits.dtype]
    arrays = [in_place], [(target.data_ptr(), count, _CODES[target.dtype])]
    value = _run(definitions.CROSS_ENTROPY, options, logits, count, arrays, (in_place,))
    for_input = logits.mm(weight) if wanted[0] else None
    if for_input is not None and not is_flat:
        for_input = for_input.view(input.shape)
    for_weight = logits.t().mm(rows) if wanted[1] else None
    return value, (for_input, for_weight, logits.sum(0) if wanted[2] else None)


_SMALL_HEAD = dataclasses.replace(definitions.HEAD, compute=_compute_small_head)


def _is_usual(options: Options, tensors: Tensors) -> bool:
    """Whether it is an eager, reduced loss in training."""
    return (
        not may_be_traced(tensors) and options["reduction"] in ("mean", "sum") and is_grad_enabled()
    )


def _run(
    definition: Definition,
    options: Options,
    first: Tensor,
    rows: int,
    arrays: Sequence[list[Row]],
    gradients: tuple[Row, ...],
) -> Tensor:
    """Writes the gradients, and gives the value."""
    _, size, code = gradients[0]
    example, code = (_DOUBLE, code) if code == _DOUBLE_CODE else (_SINGLE, _SINGLE_CODE)
    if first.is_cpu:
        device, stream = HOST, _NULL
        value = torch.empty_like(example)  # the quickest way to a new tensor
    else:
        device = TORCH.device(first)
        stream = ffi.cast("void*", TORCH.current_stream(device))
        value = first.new_empty((), dtype=example.dtype)
    reduction, total = _REDUCTIONS[options["reduction"]], (value.data_ptr(), 1, code)
    fields: tuple[Any, ...]
    fields = LOSS_SIZE, device, stream, rows, size // rows, reduction, 1.0, gradients, (), (), total
    if not may_wait(first, options):
        scratch = first.new_empty(0 if first.is_cpu else _SCRATCH_SIZE, dtype=torch.float64)
        fields = *fields, True, (scratch.data_ptr(), _SCRATCH_SIZE, _DOUBLE_CODE)
    function, extras_of = _KERNELS[definition.name]
    check(function([fields], *arrays, *extras_of(options), _NULL))
    return value
