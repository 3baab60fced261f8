"""Turns gradients, as users bring them, into the tables of flat arrays that librift takes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyrift._arrays.libraries import as_array, is_array, library_of, library_of_class, view_of
from pyrift._arrays.library import Library
from pyrift._arrays.overlap import find_overlap
from pyrift._arrays.reader import ABSENT, LEFT, indices_left, locate, pack_any_layout, pack_layout
from pyrift._arrays.sparse import SparseRows, checked_indices, row_of_sparse, view_of_rows
from pyrift._arrays.views import NATIVE_TYPES, Device, Row, View
from pyrift._ffi.native import ffi, shown
from pyrift.errors import InvalidArgumentError

_TABLE = ffi.typeof("rt_array[]")


class Layouts:
    """The names and views of some values, which their gradients have to match."""

    def __init__(self, names: list[str], views: list[View]) -> None:
        for name, view in zip(names, views, strict=True):
            if view.device != views[0].device:
                raise InvalidArgumentError(
                    f"{names[0]!r} is on {views[0].device}, but {name!r} is on {view.device}"
                )
        self.names, self.views, self.device = names, views, views[0].device
        self.index_of = {name: index for index, name in enumerate(names)}
        self.packed = b"".join(pack_layout(v.device, v.shape, v.element_strides) for v in views)

    def in_order(self, gradients: Mapping[str, Any] | Iterable[Any] | SparseRows) -> list[Any]:
        """One gradient or None per value."""
        if type(gradients) is list:
            listed = gradients.copy()
        elif isinstance(gradients, dict | Mapping):
            if not gradients.keys() <= self.index_of.keys():
                unknown = next(name for name in gradients if name not in self.index_of)
                raise InvalidArgumentError(f"there is no parameter named {shown(unknown)}")
            return list(map(gradients.get, self.names))
        elif isinstance(gradients, SparseRows):
            listed = [gradients]
        elif isinstance(gradients, Iterable):
            listed = [gradients] if is_array(gradients) else list(gradients)
        else:
            raise InvalidArgumentError("gradients must be a mapping or a sequence")
        if len(listed) != len(self.names):
            raise InvalidArgumentError(
                f"{len(listed)} gradients were given for {len(self.names)} parameters"
            )
        return listed


class Converted(NamedTuple):
    """A gradient that librift sees through a copy."""

    original: Any
    copy: Any


class GradientTable:
    """`table` is an rt_array per gradient, valid while this object lives. `statuses` has a byte
    for each, which is 0 if it is None.

    With `layouts`, each gradient is made to list its elements as its value does.
    """

    __slots__ = (
        "_classes",
        "_held",
        "_written",
        "converted",
        "gradients",
        "is_complete",
        "statuses",
        "table",
    )

    def __init__(
        self,
        names: list[str],
        gradients: list[Any],
        device: Device,
        layouts: Layouts | None,
        *,
        written: bool,
    ) -> None:
        self.gradients = gradients
        self.converted: list[Converted] = []
        self._held: list[object] = []
        self._written = written
        table = self.table = ffi.new(_TABLE, len(gradients))
        packed = layouts.packed if layouts else pack_any_layout(device)
        statuses, classes = locate(gradients, packed, ffi.buffer(table), written)
        self.statuses, self.is_complete = statuses, ABSENT not in statuses
        if LEFT in statuses:
            for index in indices_left(statuses):
                value = layouts.views[index] if layouts else None
                label, gradient = f"the gradient of {names[index]!r}", gradients[index]
                if isinstance(gradient, SparseRows):
                    table[index] = self._examine_rows(gradient, label, device, value)
                    classes.append(type(gradient.values))
                else:
                    table[index] = self._examine(gradient, label, device, value)
                    classes.append(type(gradient))
        self._classes = classes

    @property
    def libraries(self) -> list[Library]:
        return list(dict.fromkeys(map(library_of_class, self._classes)))

    def _examine_rows(
        self, rows: SparseRows, label: str, device: Device, value: View | None
    ) -> Row:
        if self._written or value is None:
            raise InvalidArgumentError(
                f"{label} is a list of rows, which can only be passed to a step"
            )
        indices = checked_indices(rows.indices, label)
        values = self._examine(rows.values, label, device, view_of_rows(value, len(indices), label))
        width = math.prod(value.shape[1:])
        row, struct = row_of_sparse(indices.ctypes.data, len(indices), width, values, value.size)
        self._held += indices, struct
        return row

    def _examine(self, gradient: Any, label: str, device: Device, value: View | None) -> Row:
        written = self._written
        gradient = gradient if written else _readable(gradient, label)
        view = view_of(gradient, label)
        _check_gradient(label, view, device, value, written)
        layout = value or view
        if view.dtype not in NATIVE_TYPES or not (
            view.is_aligned and view.is_dense_in(layout.order)
        ):
            library = library_of(gradient)
            copy = library.empty(layout, view.wide_type)
            library.assign(copy, gradient)
            self.converted.append(Converted(gradient, copy))
            view = view_of(copy, label)
        self._held.append(view)
        return view.row

    def check_converted_apart(self, names: list[str], values: Sequence[View] = ()) -> None:
        """librift cannot tell what a converted gradient's original overlaps, so this checks."""
        if not self.converted:
            return
        present = [(i, array) for i, array in enumerate(self.gradients) if array is not None]
        labels = [f"the gradient of {names[i]!r}" for i, _ in present]
        views = [view_of(array, label) for (_, array), label in zip(present, labels, strict=True)]
        labels += [f"the value of {name!r}" for name in names[: len(values)]]
        views += values
        if pair := find_overlap(views):
            raise InvalidArgumentError(f"{labels[pair[0]]} and {labels[pair[1]]} share memory")

    def write_back(self, *, zeros: bool = False) -> None:
        """Gives the originals of converted gradients what librift wrote to their copies."""
        for original, copy in self.converted:
            library_of(original).assign(original, 0 if zeros else copy)


def _readable(item: Any, label: str) -> Any:
    array = as_array(item, label)
    whole_numbers = isinstance(item, int | list | tuple) and array.dtype.kind == "i"
    return array.astype(np.float64) if whole_numbers else array


def _check_gradient(
    label: str, view: View, device: Device, value: View | None, written: bool
) -> None:
    if not view.is_float:
        raise InvalidArgumentError(f"{label} is {view.dtype}; it must be of a float type")
    if view.device != device:
        raise InvalidArgumentError(f"{label} is on {view.device}, not {device}")
    if value and view.shape != value.shape:
        raise InvalidArgumentError(f"{label} has shape {view.shape}, not {value.shape}")
    if written and not view.can_be_written:
        raise InvalidArgumentError(f"{label} is read-only or broadcast, but has to be written")
