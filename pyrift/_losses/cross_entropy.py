"""One call of librift's cross-entropy, for whole logits or for a chunk of a fused head's."""

from typing import Any, NamedTuple

from pyrift._arrays.views import ABSENT
from pyrift._ffi.native import ffi, integer, lib, number
from pyrift._losses.call import Call, Found, Shape, find
from pyrift.errors import InvalidArgumentError

_OPTIONS = ffi.typeof("rt_cross_entropy_options*")
_OPTIONS_SIZE = ffi.sizeof("rt_cross_entropy_options")


class Entropy(NamedTuple):
    """Arrays with an element per row, in C order and of the type that the loss is computed in."""

    out: Any  # receives each row's entropy
    upstream: Any  # multiplies the entropy's gradient; None for zeros


def make_options(
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    temperature: float = 1.0,
) -> Any:
    """An rt_cross_entropy_options. librift checks the ranges when it is used."""
    cap = 0.0 if softcap is None else number("softcap", softcap)
    if softcap is not None and not cap > 0:
        raise InvalidArgumentError(f"softcap is {cap}; it must be positive, or None for no cap")
    ignored = integer("ignore_index", ignore_index, "int64_t")
    smoothing = number("label_smoothing", label_smoothing)
    numbers = smoothing, cap, number("temperature", temperature), number("z_loss", z_loss)
    return ffi.new(_OPTIONS, (_OPTIONS_SIZE, ignored, *numbers))


def are_classes(targets: Found, rows: Shape) -> bool:
    """Whether the targets are classes, and not probabilities, for logits with these rows."""
    _, _, shape, dtype, _ = targets
    if "int" in dtype or ("float" in dtype and shape != rows):
        return "int" in dtype
    raise InvalidArgumentError(
        f"targets is {dtype} of shape {tuple(shape)}; it must be an integer class per row, "
        "or a float probability per logit"
    )


def run_cross_entropy(
    logits: Any,
    targets: Any,
    class_weights: Any,
    options: Any,
    reduction: Any,
    gradient: bool,
    out: Any,
    upstream: Any,
    entropy: Entropy | None = None,
    *,
    wait: bool = True,
    divisor: Any = None,
    class_count: int = 0,
) -> tuple[Any, Any]:
    """Gives the value and the gradient.

    `divisor` is a float64 array with no axes. With a `class_count`, later columns are padding.
    """
    call, found = Call("logits", logits, by_rows=True, wait=wait), find("targets", targets)
    if class_count:
        call.row_stride, call.columns = call.columns, class_count
    if divisor is not None:
        call.divisor = call.take("a divisor", find("a divisor", divisor), (), "float64")[0]
    if are_classes(found, call.terms):
        labels = call.take("targets", found, call.terms, "int64")
    else:
        labels = call.take("targets", found, call.shape)
    weights = ffi.NULL
    if class_weights is not None:
        weights = call.read("class_weights", class_weights, (call.columns,))
    if entropy is not None:
        options.entropies, options.entropy_upstreams = (
            ABSENT if array is None else call.read("an entropy", array, call.terms)[0]
            for array in entropy
        )
    arguments = call.first, labels, weights, options
    function = lib.rt_loss_cross_entropy_with
    return call.evaluate(function, arguments, 1, reduction, gradient, out, upstream)


def write_divisor(
    out: Any, classes: Any, class_count: int, class_weights: Any, ignore_index: int
) -> None:
    """Gives a float64 array with no axes what the mean over a vector of classes divides by."""
    call = Call("the divisor", out, wait=False)
    call.rows, call.columns = classes.shape[0], class_count
    labels = call.take("targets", find("targets", classes), (call.rows,), "int64")
    weights = ffi.NULL
    if class_weights is not None:
        weights = call.read("class_weights", class_weights, (class_count,))
    arguments = labels, weights, ignore_index, ffi.NULL
    call.run(lib.rt_cross_entropy_divisor, arguments, total=call.first[0])
