"""Finds arrays that share memory, whatever their strides, in time linear in their elements."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from pyrift._arrays.views import View

# The offset of the first element, and the shape and strides of the bytes.
_Footprint = tuple[int, tuple[int, ...], tuple[int, ...]]


def find_overlap(views: Sequence[View]) -> tuple[int, int] | None:
    """The indices of two views that overlap. Interleaved slices of one array do not."""
    for begin, end, indices in _clusters(views):
        members = [views[index] for index in indices]
        footprints = [(v.address - begin, (*v.shape, v.item_size), v.strides) for v in members]
        if pair := _find_in_cluster(end - begin, tuple(footprints)):
            return indices[pair[0]], indices[pair[1]]
    return None


def _reach(view: View) -> tuple[int, int]:
    """The first address that a view covers, and the one after its last."""
    spans = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    begin = view.address + sum(span for span in spans if span < 0)
    return begin, begin + sum(map(abs, spans)) + view.item_size


def _clusters(views: Sequence[View]) -> Iterator[tuple[int, int, list[int]]]:
    """Each range of addresses in which several views' extents meet, with those views."""
    reaches = sorted((*_reach(view), index) for index, view in enumerate(views) if view.size)
    first = last = 0
    indices: list[int] = []
    for begin, end, index in reaches:
        if begin >= last:
            if len(indices) > 1:
                yield first, last, sorted(indices)
            first, indices = begin, []
        last = max(last, end)
        indices.append(index)
    if len(indices) > 1:
        yield first, last, sorted(indices)


@functools.lru_cache(maxsize=256)  # every step asks about the same layouts
def _find_in_cluster(length: int, footprints: tuple[_Footprint, ...]) -> tuple[int, int] | None:
    """Each view marks the cells that it covers in a map of the range, until one is taken."""
    cell = math.gcd(*(math.gcd(at, shape[-1], *strides) for at, shape, strides in footprints))
    owners = np.zeros(length // cell, np.min_scalar_type(len(footprints)))
    for index, (offset, shape, strides) in enumerate(footprints):
        start, *steps = (size // cell * owners.itemsize for size in (offset, *strides, cell))
        cells = np.ndarray((*shape[:-1], shape[-1] // cell), owners.dtype, owners, start, steps)
        if owner := int(cells.max()):
            return owner - 1, index
        cells[...] = index + 1
    return None
