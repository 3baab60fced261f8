"""The table of losses that autograd and the registered operations both work from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrift import losses
from pyrift._arrays.views import NATIVE_TYPES
from pyrift._losses.call import Total
from pyrift._losses.cross_entropy import make_options
from pyrift._losses.head import run_head
from pyrift._losses.head_arrays import HeadArrays
from pyrift.torch._losses import formulas
from pyrift.torch._losses.precision import gradient_type, outside_autocast, precision_of
from pyrift.torch._losses.waiting import may_wait

Tensors = Sequence[Any]  # a loss's tensors, the trained ones first; an optional one may be None
Options = dict[str, Any]
Computed = tuple[Tensor, Sequence[Any]]

_CODES = {torch.float32: NATIVE_TYPES["float32"], torch.float64: NATIVE_TYPES["float64"]}


@dataclass(frozen=True, slots=True)
class Definition:
    name: str
    schema: str  # the tensors, then the options, in the notation of torch.library
    trained: int  # how many of the tensors can have a gradient
    # The value, in the precision of the first tensor, and the gradient of each trained tensor for
    # an upstream gradient of 1. Those that are not wanted may be None.
    compute: Callable[[Tensors, Options, Sequence[bool]], Computed]
    formula: Callable[..., Tensor] | None = None  # the same in torch, for higher derivatives
    by_rows: bool = False  # whether it has a term per row, and not per element
    # Zeroes an upstream gradient for ignored rows, whose gradient is 0 even if that is infinite.
    mask: Callable[[Tensor, Tensors, Options], Tensor] | None = None


def _from_core(function: Callable[..., losses.Loss], trained: int = 1, third: str = "") -> Any:
    """`compute` for a function of `pyrift.losses`, which takes a third tensor as that keyword."""

    def compute(tensors: Tensors, options: Options, wanted: Sequence[bool]) -> Computed:
        first, keywords, total = tensors[0], options.copy(), None
        keywords["wait"] = may_wait(first, options)
        if third:
            *tensors, constant = tensors
            if constant is not None:
                keywords[third] = constant
        if True not in wanted:
            keywords["gradient"] = False
        elif torch.float16 in (first.dtype, tensors[trained - 1].dtype):
            outs = [x.new_empty(x.shape, dtype=gradient_type(x)) for x in tensors[:trained]]
            keywords["out"] = outs if trained > 1 else outs[0]
        if options.get("reduction", "none") != "none":  # written in place, so no GPU is waited for
            precision = precision_of(first)
            total = first.new_empty((), dtype=precision)
            row = total.data_ptr(), 1, _CODES[precision]
            keywords["reduction"] = Total(options["reduction"], row)
        value, gradient = function(*tensors, **keywords)
        gradients = gradient if type(gradient) is tuple else (gradient,) * trained
        return value if total is None else total, gradients

    return compute


def _info_nce(queries: Tensor, keys: Tensor, **keywords: Any) -> losses.Loss:
    with outside_autocast(queries):
        return losses.info_nce(queries, keys, **keywords | {"wait": False})  # for a tensor's value


def _sample(tensors: Tensors, options: Options, wanted: Sequence[bool]) -> Computed:
    mean, log_variance, noise = tensors
    precision = precision_of(mean)
    sample = losses.reparameterize(*tensors, out=mean.new_empty(mean.shape, dtype=precision))
    if True not in wanted:
        return sample, (None, None, None)
    log_variance, ones = log_variance.to(precision), torch.ones_like(sample)
    deviation = None
    if wanted[2]:
        deviation = losses.reparameterize(torch.zeros_like(sample), log_variance, ones)
    return sample, (*losses.reparameterize_backward(log_variance, noise, ones), deviation)


def head_of(tensors: Tensors, options: Options) -> HeadArrays:
    """From the tensors and options of the fused head's operations."""
    settings = make_options(
        options["ignore_index"],
        options["label_smoothing"],
        options["softcap"],
        options["z_loss"],
        options["temperature"],
    )
    input, linear_weight, linear_bias, target, weight = tensors
    dtype = str(options["product_type"]).removeprefix("torch.")
    arrays = input, linear_weight, linear_bias, target, weight
    return HeadArrays(*arrays, settings, dtype, wait=may_wait(input, options))


def _head(tensors: Tensors, options: Options, wanted: Sequence[bool]) -> Computed:
    first, head = tensors[0], head_of(tensors, options)
    with outside_autocast(first):
        value, _, gradients = run_head(head, options["reduction"], wanted, will_be_scaled=True)
    return value.to(precision_of(first)), gradients


def _mask_rows(upstream: Tensor, tensors: Tensors, options: Options) -> Tensor:
    target = tensors[1]
    if target.is_floating_point():
        return upstream
    return upstream.where(target.long() != options["ignore_index"], 0)


def _mask_head(upstream: Tensor, tensors: Tensors, options: Options) -> Tensor:
    target = tensors[3]
    if target.is_floating_point():
        return upstream
    return upstream.where((target.long() != options["ignore_index"]).any(), 0)


_RESIDUAL = "Tensor input, Tensor target, *, str reduction"
_SOFTMAX = "int ignore_index, float label_smoothing, float? softcap, float z_loss, bool wait=True"
HEAD_TENSORS = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight"
)
HEAD_OPTIONS = f"{_SOFTMAX}, float temperature, ScalarType product_type"

CROSS_ENTROPY = Definition(
    "cross_entropy",
    f"Tensor input, Tensor target, Tensor? weight, *, str reduction, {_SOFTMAX}",
    1,
    _from_core(losses.cross_entropy, third="class_weights"),
    formulas.cross_entropy,
    by_rows=True,
    mask=_mask_rows,
)
HEAD = Definition(
    "linear_cross_entropy",
    f"{HEAD_TENSORS}, *, str reduction, {HEAD_OPTIONS}",
    3,
    _head,
    formulas.linear_cross_entropy,
    mask=_mask_head,
)
BINARY = Definition(
    "binary_cross_entropy_with_logits",
    "Tensor input, Tensor target, Tensor? pos_weight, *, str reduction",
    1,
    _from_core(losses.binary_cross_entropy, third="positive_weight"),
    formulas.binary_cross_entropy,
)
MSE = Definition("mse_loss", _RESIDUAL, 1, _from_core(losses.mse), torch.nn.functional.mse_loss)
L1 = Definition("l1_loss", _RESIDUAL, 1, _from_core(losses.mae), torch.nn.functional.l1_loss)
HUBER = Definition(
    "huber_loss",
    f"{_RESIDUAL}, float delta",
    1,
    _from_core(losses.huber),
    torch.nn.functional.huber_loss,
)
CONTRASTIVE = Definition(
    "contrastive",
    "Tensor a, Tensor b, Tensor similar, *, str reduction, float margin, bool wait=True",
    2,
    _from_core(losses.contrastive, 2),
    by_rows=True,
)
INFO_NCE = Definition(
    "info_nce",
    "Tensor queries, Tensor keys, Tensor? temperature_tensor, *, float temperature",
    2,
    _from_core(_info_nce, 2, third="temperature"),
)
GAUSSIAN_KL = Definition(
    "gaussian_kl",
    "Tensor mean, Tensor log_variance, *, str reduction",
    2,
    _from_core(losses.gaussian_kl, 2),
    by_rows=True,
)
SAMPLE = Definition(
    "reparameterize", "Tensor mean, Tensor log_variance, Tensor noise, *, str reduction", 3, _sample
)
ALL = CROSS_ENTROPY, HEAD, BINARY, MSE, L1, HUBER, CONTRASTIVE, INFO_NCE, GAUSSIAN_KL, SAMPLE
