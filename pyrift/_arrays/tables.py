"""Turns gradients, as users bring them, into the tables of flat arrays that librift takes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from pyrift._arrays.libraries import as_array, is_array, library_of, view_of
from pyrift._arrays.library import Library, Reader
from pyrift._arrays.overlap import find_overlap
from pyrift._arrays.views import ABSENT, NATIVE_TYPES, Device, Row, View
from pyrift._ffi.native import ffi, shown
from pyrift.errors import InvalidArgumentError

_TABLE = ffi.typeof("rt_array[]")
_shape_of = attrgetter("shape")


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
        # The shape that a C-ordered gradient must have; None if the value is in another order.
        self.plain_shapes = [view.shape if view.is_c_ordered else None for view in views]
        # A quick way to read gradients that are like the first complete set, as most sets are.
        self.reader: tuple[Library, Reader | None] | None = None

    def in_order(self, gradients: Mapping[str, Any] | Iterable[Any]) -> list[Any]:
        """One gradient or None per value."""
        if isinstance(gradients, dict | Mapping):
            if not gradients.keys() <= self.index_of.keys():
                unknown = next(name for name in gradients if name not in self.index_of)
                raise InvalidArgumentError(f"there is no parameter named {shown(unknown)}")
            return list(map(gradients.get, self.names))
        if not isinstance(gradients, list | Iterable):
            raise InvalidArgumentError("gradients must be a mapping or a sequence")
        listed = [gradients] if is_array(gradients) else list(gradients)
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
    """`table` is an rt_array per gradient, valid while this object lives.

    With `layouts`, each gradient is made to list its elements as its value does.
    """

    __slots__ = ("_held", "_written", "converted", "gradients", "is_complete", "libraries", "table")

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
        self.libraries: list[Library] = []
        self.converted: list[Converted] = []
        self._held: list[View] = []
        self._written = written
        shapes = layouts.plain_shapes if layouts else None
        library, read = layouts.reader if layouts and layouts.reader else (None, None)
        kinds = set(map(type, gradients))
        self.is_complete = NoneType not in kinds
        if library and read and self.is_complete and (rows := read(gradients)):
            self.libraries.append(library)
        elif rows := self._plain_rows(gradients, kinds, device, shapes):
            if layouts and not library and self.is_complete:
                library = self.libraries[0]
                layouts.reader = library, library.reader_like(gradients, rows)
        else:
            rows = [
                ABSENT if gradient is None else self._row(index, names[index], device, layouts)
                for index, gradient in enumerate(gradients)
            ]
        self.table = ffi.new(_TABLE, rows)

    def _plain_rows(
        self, gradients: list[Any], kinds: set[type], device: Device, shapes: list[Any] | None
    ) -> list[Row] | None:
        if NoneType in kinds and len(kinds) == 2:
            present = [gradient is not None for gradient in gradients]
            rows = self._plain_rows(
                list(compress(gradients, present)),
                kinds - {NoneType},
                device,
                shapes and list(compress(shapes, present)),
            )
            found = iter(rows or ())
            return rows and [next(found) if is_present else ABSENT for is_present in present]
        if len(kinds) != 1 or NoneType in kinds:
            return None
        library = library_of(gradients[0])
        if library not in self.libraries:
            self.libraries.append(library)
        rows = (library.plain_rows if self._written else library.readable_rows)(gradients, device)
        return None if rows and shapes and list(map(_shape_of, gradients)) != shapes else rows

    def _row(self, index: int, name: str, device: Device, layouts: Layouts | None) -> Row:
        gradient = self.gradients[index]
        shapes = layouts.plain_shapes[index : index + 1] if layouts else None
        rows = self._plain_rows([gradient], {type(gradient)}, device, shapes)
        value = layouts.views[index] if layouts else None
        return rows[0] if rows else self._examine(index, name, device, value)

    def _examine(self, index: int, name: str, device: Device, value: View | None) -> Row:
        label, written = f"the gradient of {name!r}", self._written
        gradient = self.gradients[index] if written else _readable(self.gradients[index], label)
        view = view_of(gradient, label)
        _check_gradient(label, view, device, value, written)
        layout = value or view
        if view.dtype not in NATIVE_TYPES or not (
            view.is_aligned and view.is_dense_in(layout.order)
        ):
            library = library_of(gradient)
            copy = library.empty(layout, "float64" if view.item_size > 4 else "float32")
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
