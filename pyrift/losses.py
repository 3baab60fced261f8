"""Losses that compute their value and their gradient together.

Every loss takes these keywords:

    reduction  "mean" or "sum" give a float. "none" gives an array, with a term per row or element.
    gradient   False skips the gradient.
    out        receives the gradient, and may be the input itself. A pair, if there are two.
    upstream   multiplies the gradient: a number or, for "none", an array of one per term.
    wait       False never waits for a GPU, so that a CUDA graph can capture the call. A mean or a
               sum is then an array with no axes, and a bad label gives NaN, not an error.

Targets are constants. Shapes must match, for nothing is broadcast. Arrays that are returned have
the library and the device of the first input. If that is float64, so is everything. Otherwise the
arithmetic and the terms are float32, and a bfloat16 or float16 input has a gradient of its type.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pyrift._arrays.views import ABSENT
from pyrift._ffi.native import ffi, lib, number
from pyrift._losses.call import Call, check_no_gradient, deliver, find
from pyrift._losses.cross_entropy import make_options, run_cross_entropy
from pyrift._losses.head import run_head
from pyrift._losses.head_arrays import HeadArrays
from pyrift.errors import InvalidArgumentError

__all__ = [
    "Loss",
    "binary_cross_entropy",
    "contrastive",
    "cross_entropy",
    "gaussian_kl",
    "huber",
    "info_nce",
    "linear_cross_entropy",
    "mae",
    "mse",
    "reparameterize",
    "reparameterize_backward",
]

Reduction = Literal["mean", "sum", "none"]


class Loss(NamedTuple):
    value: Any
    gradient: Any  # a tuple for a loss of several trained inputs; None if it was not asked for


def cross_entropy(
    logits: Any,
    targets: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weights: Any = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
    gradient: bool = True,
    out: Any = None,
    upstream: Any = 1.0,
    wait: bool = True,
) -> Loss:
    """-sum(class_weights * targets * log(softmax(logits))) over the last axis.

    Targets are an integer class per row or a float probability per logit, of which
    `label_smoothing` is spread evenly over the classes. Rows of class `ignore_index` give 0, and
    the mean divides by the class weights of the others. `softcap` first replaces each logit z with
    softcap * tanh(z / softcap), and `z_loss` adds z_loss * logsumexp(logits)² to each row's term.

    >>> value, gradient = cross_entropy([[0.0, 0.0], [5.0, -5.0]], [0, -100])
    >>> round(value, 6), gradient.tolist()
    (0.693147, [[-0.5, 0.5], [0.0, 0.0]])
    """
    options = make_options(ignore_index, label_smoothing, softcap, z_loss)
    arguments = logits, targets, class_weights, options
    return Loss(*run_cross_entropy(*arguments, reduction, gradient, out, upstream, wait=wait))


def linear_cross_entropy(
    inputs: Any,
    weight: Any,
    targets: Any,
    *,
    bias: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    class_weights: Any = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
    gradient: bool | Sequence[bool] = True,
    upstream: Any = 1.0,
    wait: bool = True,
) -> Loss:
    """`cross_entropy` of inputs @ weight.T + bias, without ever holding all those logits.

    The gradient is a tuple: for the inputs, for the weight, and for the bias if there is one.
    `gradient` may have a flag for each, and one that is left out is None. There is no `out`.

    >>> value, (for_inputs, for_weight) = linear_cross_entropy([[2.0]], [[1.0], [1.0]], [0])
    >>> round(value, 6), for_weight.tolist()
    (0.693147, [[-1.0], [1.0]])
    """
    count = 2 if bias is None else 3
    wanted = list(map(bool, gradient)) if np.iterable(gradient) else [bool(gradient)] * count
    if len(wanted) != count:
        raise InvalidArgumentError(f"gradient has {len(wanted)} flags; it must have {count}")
    options = make_options(ignore_index, label_smoothing, softcap, z_loss)
    head = HeadArrays(inputs, weight, bias, targets, class_weights, options, wait=wait)
    value, _, gradients = run_head(head, reduction, [*wanted, False][:3], upstream)
    if reduction != "none":
        products = head.products
        value = (
            float(products.to_host(value)) if wait else products.convert(value, products.precision)
        )
    return Loss(value, tuple(gradients[:count]) if any(wanted) else None)


def binary_cross_entropy(
    logits: Any,
    targets: Any,
    *,
    positive_weight: Any = None,
    reduction: Reduction = "mean",
    gradient: bool = True,
    out: Any = None,
    upstream: Any = 1.0,
    wait: bool = True,
) -> Loss:
    """-positive_weight * y * log(sigmoid(x)) - (1 - y) * log(sigmoid(-x)) per element.

    `positive_weight` is a number, or an array with the shape of the last axes of the logits.

    >>> binary_cross_entropy([0.0, 120.0], [0, 0], reduction="sum").gradient
    array([0.5, 1. ])
    """
    call, weights, weight = Call("logits", logits, wait=wait), ffi.NULL, 1.0
    if np.isscalar(positive_weight):
        weight = number("positive_weight", positive_weight)
    elif positive_weight is not None:
        found = _, _, shape, _, _ = find("positive_weight", positive_weight)
        last_axes = call.shape[max(0, len(call.shape) - len(shape)) :]
        weights = call.take("positive_weight", found, last_axes)
    arguments = call.first, call.read("targets", targets), weights, weight
    function = lib.rt_loss_binary_cross_entropy
    return Loss(*call.evaluate(function, arguments, 1, reduction, gradient, out, upstream))


def mse(
    predictions: Any,
    targets: Any,
    *,
    reduction: Reduction = "mean",
    gradient: bool = True,
    out: Any = None,
    upstream: Any = 1.0,
    wait: bool = True,
) -> Loss:
    """(predictions - targets)² per element.

    >>> mse([1.0, 4.0], [1.0, 2.0])
    Loss(value=2.0, gradient=array([0., 2.]))
    """
    call = Call("predictions", predictions, wait=wait)
    arguments = call.first, call.read("targets", targets)
    return Loss(*call.evaluate(lib.rt_loss_mse, arguments, 1, reduction, gradient, out, upstream))


def mae(
    predictions: Any,
    targets: Any,
    *,
    reduction: Reduction = "mean",
    gradient: bool = True,
    out: Any = None,
    upstream: Any = 1.0,
    wait: bool = True,
) -> Loss:
    """|predictions - targets| per element, with a gradient of 0 where they are equal.

    >>> mae([1.0, 4.0], [1.0, 2.0])
    Loss(value=1.0, gradient=array([0. , 0.5]))
    """
    call = Call("predictions", predictions, wait=wait)
    arguments = call.first, call.read("targets", targets)
    return Loss(*call.evaluate(lib.rt_loss_mae, arguments, 1, reduction, gradient, out, upstream))


def huber(
    predictions: Any,
    targets: Any,
    *,
    delta: float = 1.0,
    reduction: Reduction = "mean",
    gradient: bool = True,
    out: Any = None,
    upstream: Any = 1.0,
    wait: bool = True,
) -> Loss:
    """q²/2 + delta * (|r| - q) per element, of the residual r and q = min(|r|, delta).

    >>> huber([3.0, 0.5], [0.0, 0.0], reduction="none").value
    array([2.5  , 0.125])
    """
    call = Call("predictions", predictions, wait=wait)
    arguments = call.first, call.read("targets", targets), number("delta", delta)
    return Loss(*call.evaluate(lib.rt_loss_huber, arguments, 1, reduction, gradient, out, upstream))


def contrastive(
    a: Any,
    b: Any,
    similar: Any,
    *,
    margin: float = 1.0,
    reduction: Reduction = "mean",
    gradient: bool = True,
    out: Any = None,
    upstream: Any = 1.0,
    wait: bool = True,
) -> Loss:
    """d²/2 where `similar` is 1 and max(0, margin - d)²/2 where it is 0, per pair of rows.

    d = sqrt(|a - b|² + 1e-12). Hadsell, Chopra and LeCun, 2006.

    >>> value, (for_a, for_b) = contrastive([[3.0, 4.0]], [[0.0, 0.0]], [True])
    >>> round(value, 6), for_a
    (12.5, array([[3., 4.]]))
    """
    call = Call("a", a, by_rows=True, wait=wait)
    labels = call.read("similar", similar, call.terms)
    arguments = call.first, call.read("b", b), labels, number("margin", margin)
    function = lib.rt_loss_contrastive
    return Loss(*call.evaluate(function, arguments, 2, reduction, gradient, out, upstream))


def info_nce(
    queries: Any,
    keys: Any,
    *,
    temperature: float = 0.07,
    gradient: bool = True,
    out: Any = None,
    upstream: float = 1.0,
    wait: bool = True,
) -> Loss:
    """The mean cross-entropy of each query's cosine with every key, over `temperature`.

    Row i of `keys` is the match of row i of `queries`. Van den Oord, Li and Vinyals, 2018.

    >>> round(info_nce([[0.0, 1.0], [1.0, 0.0]], np.eye(2), temperature=0.01).value, 6)
    100.0
    """
    call = Call("queries", queries, by_rows=True, wait=wait)
    if len(call.shape) != 2:
        raise InvalidArgumentError(f"queries has shape {tuple(call.shape)}; it must be a matrix")
    if not gradient:
        check_no_gradient(out)
    call.check_pair(out)

    inputs = call.first, call.read("keys", keys)
    unit_queries, query_row = call.new(call.shape, call.precision)
    unit_keys, key_row = call.new(call.shape, call.precision)
    call.run(lib.rt_normalize_rows, (inputs[0], [query_row]))
    call.run(lib.rt_normalize_rows, (inputs[1], [key_row]))
    similarities = unit_queries @ unit_keys.T

    inner = Call("similarities", similarities, by_rows=True, wait=wait)
    arguments = inner.first, number("temperature", temperature)
    in_place = similarities if gradient else None
    value, slopes = inner.evaluate(
        lib.rt_loss_info_nce, arguments, 1, "mean", gradient, in_place, upstream
    )
    if not gradient:
        return Loss(value, None)

    # Each `out` may be either input, so both gradients are finished before one is delivered.
    gradients = []
    for rows, product in zip(inputs, (slopes @ unit_keys, slopes.T @ unit_queries), strict=True):
        given = call.read("a product", product)
        is_final = out is not None or rows[0][2] == given[0][2]
        result, row = (product, given[0]) if is_final else call.output(None, rows)
        call.run(lib.rt_normalize_rows_backward, (rows, given), (row, ABSENT))
        gradients.append(result)
    return Loss(value, tuple(gradients if out is None else map(deliver, out, gradients)))


def gaussian_kl(
    mean: Any,
    log_variance: Any,
    *,
    reduction: Reduction = "mean",
    gradient: bool = True,
    out: Any = None,
    upstream: Any = 1.0,
    wait: bool = True,
) -> Loss:
    """sum(mean² + exp(log_variance) - 1 - log_variance) / 2 over the last axis.

    The divergence of a diagonal Gaussian from the standard one. Kingma and Welling, 2014.

    >>> gaussian_kl([[3.0, 4.0]], [[0.0, 0.0]])
    Loss(value=12.5, gradient=(array([[3., 4.]]), array([[0., 0.]])))
    """
    call = Call("mean", mean, by_rows=True, wait=wait)
    arguments = call.first, call.read("log_variance", log_variance)
    function = lib.rt_loss_gaussian_kl
    return Loss(*call.evaluate(function, arguments, 2, reduction, gradient, out, upstream))


def reparameterize(mean: Any, log_variance: Any, noise: Any, *, out: Any = None) -> Any:
    """The sample mean + exp(log_variance / 2) * noise.

    >>> reparameterize([1.0], [0.0], [0.5])
    array([1.5])
    """
    call = Call("mean", mean)
    inputs = call.first, call.read("log_variance", log_variance), call.read("noise", noise)
    sample, row = call.output(out, call.first)
    call.run(lib.rt_reparameterize, (*inputs, [row]))
    return sample


def reparameterize_backward(
    log_variance: Any, noise: Any, upstream: Any, *, out: Any = None
) -> tuple[Any, Any]:
    """The gradients of the mean and the log-variance, from `upstream`, that of the sample.

    >>> reparameterize_backward([0.0], [0.5], [2.0])
    (array([2.]), array([0.5]))
    """
    call = Call("log_variance", log_variance)
    inputs = call.first, call.read("noise", noise), call.read("upstream", upstream)
    gradients, rows = call.outputs(out, (inputs[2], call.first))
    call.run(lib.rt_reparameterize_backward, inputs, rows)
    return gradients
