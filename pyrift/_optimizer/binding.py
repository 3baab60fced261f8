"""Keeps an optimizer's handle pointed at its parameters' present arrays, and those alive."""

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from typing import Any

from pyrift._arrays.libraries import by_library, make_safe_to_write
from pyrift._arrays.library import Library
from pyrift._arrays.reader import are_identical
from pyrift._arrays.tables import GradientTable, Layouts
from pyrift._arrays.views import Device, View
from pyrift._arrays.watch import TensorWatch
from pyrift._ffi.interrupts import carry_through
from pyrift._ffi.native import check, encode, ffi, lib, new_struct, query
from pyrift._optimizer.parameters import Collected, Parameter, view_of_value
from pyrift.errors import InvalidArgumentError

_value_of, _gradient_of = operator.attrgetter("_value"), operator.attrgetter("gradient")
_own_gradient_of, _grad_of = operator.attrgetter("_gradient"), operator.attrgetter("grad")
_follows_grad = operator.attrgetter("_follows_grad")

# For each library with an autograd: how to tell it of a write, and the arrays that are written.
Writes = list[tuple[Callable[[Any], None], list[Any]]]
# The length of each axis, and its stride in elements. With no axes, a value is a vector.
Shape = tuple[Sequence[int], Sequence[int]]


def create_native(
    device: Device, parameters: Iterable[tuple[str, Any, Any, int, bool, Shape]], options: Any
) -> Any:
    """An rt_adam, from each parameter's name, value, gradient, group, `is_replica` and shape."""
    listed = query("rt_parameter_list*", lib.rt_parameter_list_create)
    try:
        added = new_struct("rt_parameter", device=device)
        for name, value, gradient, group, is_replica, (lengths, strides) in parameters:
            added.name = _text = encode(name, "a parameter's name")
            added.value, added.gradient = value, gradient
            added.group, added.is_replica = group, is_replica
            added.rank = len(lengths)
            axes = ffi.new("uint64_t[]", [*lengths, *strides])
            added.shape, added.strides = axes, axes + len(lengths)
            check(lib.rt_parameter_list_add(listed, added))
        return query("rt_adam*", lib.rt_adam_create, listed, options)
    finally:
        lib.rt_parameter_list_release(listed)


class Values:
    """The values, with all that is worked out from them. It is replaced when one of them is."""

    def __init__(self, arrays: list[Any], layouts: Layouts) -> None:
        self.arrays, self.layouts = arrays, layouts
        self.table = ffi.new("rt_array[]", [view.row for view in layouts.views])
        sorted_arrays = by_library(arrays)
        self.libraries = list(sorted_arrays)
        self.watches, self.writes = _watches_of(sorted_arrays), _writes(sorted_arrays)

    def writes_under(self, gradients: GradientTable) -> Writes:
        """A step leaves alone the values that have no gradient."""
        if gradients.is_complete:
            return self.writes
        present = map(operator.is_not, gradients.gradients, repeat(None))
        return _writes(by_library(list(compress(self.arrays, present))))


class Binding:
    epoch: object  # the Parameter._epoch at which the handle was known to be up to date

    def __init__(self, collected: Collected) -> None:
        if not collected.items:
            raise InvalidArgumentError("an optimizer needs at least one parameter")
        self.names = collected.names
        self.takes_only_passed_gradients = not any(
            isinstance(item, Parameter) for item in collected.items
        )
        self._parameters = [
            item if isinstance(item, Parameter) else Parameter(item, None)
            for item in collected.items
        ]
        self.group_indices = collected.group_indices
        epoch = Parameter._epoch
        arrays = list(map(_value_of, self._parameters))
        make_safe_to_write(arrays)
        self.layouts = Layouts(self.names, list(map(view_of_value, arrays, self.names)))
        self.values, self.device = Values(arrays, self.layouts), self.layouts.device
        self._any_follows_grad = any(map(_follows_grad, self._parameters))  # fixed at creation
        # Keeps the arrays' memory alive, but no wrapper that may refer back to the optimizer.
        self.memory: list[object] = []
        self._hold(self._read_gradients(self.layouts), epoch, is_steady=True)

    def create_handle(self, options: Any) -> Any:
        arrays = self.values.table, self.bound.table
        shapes = map(_shape_of, self.layouts.views)
        parameters = zip(self.names, *arrays, self.group_indices, repeat(False), shapes)
        return create_native(self.device, parameters, options)

    def read_passed(self, gradients: Any) -> GradientTable | None:
        """The gradients that were passed to a step, or None if it is to use the bound ones."""
        if gradients is not None:
            layouts = self.layouts
            listed = layouts.in_order(gradients)
            return GradientTable(self.names, listed, self.device, layouts, written=False)
        if self.takes_only_passed_gradients:
            raise InvalidArgumentError("plain arrays have no gradients: pass them to step()")
        return None

    def finish_step(self, passed: GradientTable | None, stats: Any) -> None:
        """What is left to do after librift's step, if `needs_finishing`. It can be repeated.

        `stats.step` is negative if the step was never taken.
        """
        if stats.step < 0:
            return
        if passed is None:
            self.finish_zeroing()
        if not stats.skipped:
            for note_write, arrays in self.values.writes_under(passed or self.bound):
                note_write(arrays)

    def finish_zeroing(self) -> None:
        if self.bound.converted:
            self.bound.write_back(zeros=True)
        for note_write, arrays in self._gradient_writes:
            note_write(arrays)

    def refresh(self, handle: Any) -> None:
        """Takes in whatever was reassigned, and copies afresh the gradients that need a copy."""
        epoch, values = Parameter._epoch, self.values
        arrays = list(map(_value_of, self._parameters))
        moved = make_safe_to_write(arrays) or not all(map(operator.call, values.watches))
        if moved or not are_identical(arrays, values.arrays):
            views = [
                self._rebound_view(index, array) if moved or array is not old else view
                for index, (array, old, view) in enumerate(
                    zip(arrays, values.arrays, self.layouts.views, strict=True)
                )
            ]
            values = Values(arrays, Layouts(self.names, views))
        bound = self._read_gradients(values.layouts)
        is_steady = are_identical(bound.gradients, self.bound.gradients)
        # Until the new arrays are held, no step may trust the handle's pointers.
        self.epoch = None
        check(lib.rt_adam_rebind(handle, values.table, bound.table, len(arrays)))
        self.values, self.layouts = values, values.layouts
        self._hold(bound, epoch, is_steady=is_steady)

    def _rebound_view(self, index: int, value: Any) -> View:
        old, name = self.layouts.views[index], self.names[index]
        new = view_of_value(value, name)
        for aspect in ("shape", "dtype", "device", "strides"):
            if getattr(new, aspect) != getattr(old, aspect):
                raise InvalidArgumentError(
                    f"the value of {name!r} cannot change its {aspect} "
                    f"from {getattr(old, aspect)} to {getattr(new, aspect)}"
                )
        return new

    def _read_gradients(self, layouts: Layouts) -> GradientTable:
        read = _gradient_of if self._any_follows_grad else _own_gradient_of
        gradients = list(map(read, self._parameters))
        make_safe_to_write(gradients)
        bound = GradientTable(self.names, gradients, self.device, layouts, written=True)
        bound.check_converted_apart(self.names, layouts.views)
        return bound

    def _hold(self, bound: GradientTable, epoch: object, *, is_steady: bool) -> None:
        """`is_steady` says that the gradients are the ones that were bound before."""
        self.bound, values, gradients = bound, self.values, by_library(bound.gradients)
        self._gradient_writes = _writes(gradients)
        anchors = [library.anchors(own) for library, own in gradients.items()]
        self.memory[:] = self.layouts, anchors, [converted.copy for converted in bound.converted]
        self.libraries = list(dict.fromkeys(values.libraries + bound.libraries))
        has_autograd = bool(values.writes or self._gradient_writes)
        self.needs_finishing = has_autograd or bool(bound.converted)
        # Each of these gives False once an array has changed in place, or has another `.grad`.
        self.watches = self._all_watches() if has_autograd and is_steady else []
        # New gradients are likely to be replaced again, so they are read anew and not watched.
        is_unwatched = has_autograd and not is_steady
        may_be_shared = any(library.shares_memory_unseen for library in self.libraries)
        self.epoch = None if bound.converted or may_be_shared or is_unwatched else epoch

    def _all_watches(self) -> list[Callable[[], bool]]:
        arrays = self.values.arrays
        watches = _watches_of(by_library(arrays + self.bound.gradients))
        if followed := list(compress(arrays, map(_follows_grad, self._parameters))):
            watches.append(_watch_grads(followed))
        return watches


def step_and_finish(step: Callable[[], None], stats: Any, finish: Callable[[], None]) -> None:
    """Calls `step`, which fills in `stats`, and then `finish`, even after Ctrl-C."""
    stats.step = -1  # until the step has been taken

    def step_and_then_finish() -> None:
        step()
        finish()

    carry_through(step_and_then_finish, finish)


def _shape_of(view: View) -> Shape:
    return view.shape, view.element_strides


def _writes(arrays: dict[Library, list[Any]]) -> Writes:
    return [(library.note_write, own) for library, own in arrays.items() if library.has_autograd]


def _watches_of(arrays: dict[Library, list[Any]]) -> list[Callable[[], bool]]:
    return [_watch(own) for library, own in arrays.items() if library.changes_in_place]


def _watch(tensors: list[Any]) -> Callable[[], bool]:
    change_in = TensorWatch(tensors).change_in
    return lambda: not change_in(tensors)


def _watch_grads(tensors: list[Any]) -> Callable[[], bool]:
    seen = list(map(_grad_of, tensors))
    return lambda: are_identical(list(map(_grad_of, tensors)), seen)
