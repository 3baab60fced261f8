"""The fused head: a linear layer and its cross-entropy, a chunk of rows at a time.

A chunk's logits are computed, replaced in place by their gradient, and multiplied back into the
gradients of the inputs and the weight. Then the next chunk reuses their memory. Each product is
taken over one tile of classes at a time, which bounds what the array library allocates for it.
Nothing here waits for a GPU: the divisor of the mean and the total stay on the device.
"""

import math
from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from pyrift._arrays.views import HOST
from pyrift._ffi.native import choose, lib, number
from pyrift._losses.call import REDUCTIONS, Total, find
from pyrift._losses.cross_entropy import Entropy, run_cross_entropy
from pyrift._losses.head_arrays import HeadArrays
from pyrift._losses.head_gradients import HeadGradients


class Sizes(NamedTuple):
    """Every chunk reads the weight and rewrites its gradient, so small chunks are slow."""

    logits: int  # in a chunk, unless that leaves it with fewer than `least_rows`
    least_rows: int
    most_rows: int
    tile: int  # the elements of a tile of the logits or of the weight
    # cuBLAS keeps its quick kernels for matrices whose rows are a multiple of 16 bytes long.
    alignment: int = 1


CPU_SIZES = Sizes(18 << 20, 128, 2048, 1 << 20)
GPU_SIZES = Sizes(64 << 20, 1024, 1 << 16, 32 << 20, 8)
# What a float16 gradient of the logits is scaled to, so that small probabilities do not underflow.
_FLOAT16_SCALE = 64.0


class Scales(NamedTuple):
    """librift multiplies by `upstream` and divides by `divisor`, and the factors come afterwards.

    The last three are None, or float64 arrays with no axes.
    """

    upstream: float
    divisor: Any
    value_factor: Any = None
    gradient_factor: Any = None


class Plan(NamedTuple):
    chunks: list[Any]  # the index of each one's rows
    tiles: list[slice]  # of classes
    shape: tuple[int, int]  # of the memory for a chunk's logits, whose rows may be padded


class Outcome(NamedTuple):
    value: Any  # the terms, or their mean or sum as a float64 array with no axes
    entropies: Any
    gradients: list[Any]  # of the inputs, the weight and the bias; None where not wanted


def run_head(
    head: HeadArrays,
    reduction: str,
    wanted: Sequence[bool],
    upstream: Any = 1.0,
    *,
    entropy: bool = False,
    entropy_upstream: Any = None,
    will_be_scaled: bool = False,
) -> Outcome:
    """`will_be_scaled` keeps a float16 array's gradient in float32, where it cannot underflow."""
    choose("reduction", reduction, REDUCTIONS)
    products, is_reduced = head.products, reduction != "none"
    is_per_row = not is_reduced and not np.isscalar(upstream)
    divisor = head.sum_of_weights() if reduction == "mean" else None
    scales = Scales(1.0 if is_per_row else number("upstream", upstream), divisor)
    if products.dtype == "float16" and not is_per_row:
        scales = _for_float16(head, scales)
    upstreams = head.per_row("upstream", upstream) if is_per_row else None
    if entropy_upstream is not None:
        entropy_upstream = head.per_row("the entropy's upstream", entropy_upstream)

    chunks, tiles, shape = _plan(head)
    factor = scales.gradient_factor
    gradients = HeadGradients(head, wanted, tiles, len(chunks), factor, will_be_scaled)
    terms = None if is_reduced else products.full((head.row_count,), products.precision, 0)
    entropies = products.full((head.row_count,), products.precision, 0) if entropy else None
    memory = products.empty(shape, products.dtype)
    total, has_gradient = None, any(wanted)
    for rows in chunks:
        inputs = head.input_rows(rows)
        count = inputs.shape[0]
        logits = memory if count == shape[0] else memory[:count]
        _compute_logits(head, inputs, tiles, logits)
        extra = None
        if entropy:
            out = products.empty((count,), products.precision)
            extra = Entropy(out, None if entropy_upstream is None else entropy_upstream[rows])
        part = products.empty((), "float64") if is_reduced else None
        value, _ = run_cross_entropy(
            logits,
            head.targets[rows],
            head.class_weights,
            head.options,
            Total("sum", (find("a total", part)[1], 1, lib.RT_FLOAT64)) if is_reduced else "none",
            has_gradient,
            logits if has_gradient else None,
            scales.upstream if upstreams is None else upstreams[rows],
            extra,
            wait=False,
            divisor=scales.divisor,
            class_count=head.class_count,
        )
        if terms is not None:
            terms[rows] = value
        elif total is None:
            total = part
        else:
            total += part
        if entropies is not None and extra is not None:
            entropies[rows] = extra.out
        if has_gradient and count:
            gradients.add(rows, inputs, logits)
    del memory, logits
    if total is not None and scales.value_factor is not None:
        total *= scales.value_factor
    return Outcome(
        total if terms is None else terms.reshape(head.leading_shape),
        None if entropies is None else entropies.reshape(head.leading_shape),
        gradients.finish(),
    )


def _for_float16(head: HeadArrays, wanted: Scales) -> Scales:
    """Has librift write gradients of a size that float16 holds well, and makes up for it later."""
    largest = ratio = head.largest_weight()
    if wanted.divisor is not None:
        ratio = head.products.where(wanted.divisor != 0, largest / wanted.divisor)
    return Scales(_FLOAT16_SCALE, largest, ratio, ratio * (wanted.upstream / _FLOAT16_SCALE))


def _plan(head: HeadArrays) -> Plan:
    """There is always a chunk, even if it is empty, so that librift always checks the options."""
    sizes = CPU_SIZES if head.products.device == HOST else GPU_SIZES
    if head.types[1].endswith("16"):  # a 16-bit weight's gradient is summed in a float32 copy
        sizes = sizes._replace(logits=sizes.logits * 7 // 8, tile=sizes.tile // 2)
    kept, classes = head.kept_rows, head.class_count
    count = head.row_count if kept is None else len(kept)
    most = min(max(sizes.logits // classes, sizes.least_rows), sizes.most_rows)
    step = min(_even_step(count, most, 16), count)
    chunks: list[Any] = [slice(at, at + step) for at in range(0, count or 1, step or 1)]
    if kept is not None:
        chunks = [head.products.index_of(kept[chunk]) for chunk in chunks]
    width = _even_step(classes, max(sizes.tile // max(step, head.width, 1), 1), 64)
    edges, stride = {*range(0, classes, width), classes}, classes
    if width < classes and head.has_classes:  # the odd classes at the end get a tile of their own
        edges.add(classes - classes % sizes.alignment)
        stride += -classes % sizes.alignment
    return Plan(chunks, list(starmap(slice, pairwise(sorted(edges)))), (step, stride))


def _even_step(count: int, most: int, multiple: int) -> int:
    """Cuts `count` into about equal parts of at most `most`, rounded up to a `multiple`."""
    parts = max(math.ceil(count / most), 1)
    return math.ceil(count / parts / multiple) * multiple


def _compute_logits(head: HeadArrays, inputs: Any, tiles: list[slice], logits: Any) -> None:
    for tile in tiles:
        out = logits if len(tiles) == 1 else logits[:, tile]
        if head.bias is not None:
            out[...] = head.bias[tile]
        head.products.multiply(inputs, head.weight_tile(tile).T, out, adds=head.bias is not None)
