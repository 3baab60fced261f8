"""Keeps an optimizer's handle pointed at its parameters' present arrays, and those alive."""

import operator
from collections.abc import Callable, Iterable
from itertools import compress, repeat
from typing import Any

from pyrift._arrays.libraries import by_library, make_safe_to_write, note_writes
from pyrift._arrays.library import Library
from pyrift._arrays.tables import GradientTable, Layouts
from pyrift._arrays.views import Device, View
from pyrift._ffi.interrupts import carry_through
from pyrift._ffi.native import check, encode, ffi, lib, new_struct, query
from pyrift._optimizer.parameters import Collected, Parameter, view_of_value
from pyrift.errors import InvalidArgumentError

_value_of, _gradient_of = operator.attrgetter("_value"), operator.attrgetter("gradient")
_own_gradient_of, _grad_of = operator.attrgetter("_gradient"), operator.attrgetter("grad")
_follows_grad = operator.attrgetter("_follows_grad")


def create_native(
    device: Device, parameters: Iterable[tuple[str, Any, Any, int, bool]], options: Any
) -> Any:
    """An rt_adam, from each parameter's name, value, gradient, group and `is_replica`."""
    listed = query("rt_parameter_list*", lib.rt_parameter_list_create)
    try:
        added = new_struct("rt_parameter", device=device)
        for name, value, gradient, group, is_replica in parameters:
            added.name = _text = encode(name, "a parameter's name")
            added.value, added.gradient = value, gradient
            added.group, added.is_replica = group, is_replica
            check(lib.rt_parameter_list_add(listed, added))
        return query("rt_adam*", lib.rt_adam_create, listed, options)
    finally:
        lib.rt_parameter_list_release(listed)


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
        self._values = list(map(_value_of, self._parameters))
        make_safe_to_write(self._values)
        self.layouts = Layouts(self.names, list(map(view_of_value, self._values, self.names)))
        self.device = self.layouts.device
        self.value_table = _table_of(self.layouts)
        self._value_watches = _watches_of(by_library(self._values))
        # Keeps the arrays' memory alive, but no wrapper that may refer back to the optimizer.
        self.memory: list[object] = []
        self.tables_seen_apart: list[Any] = []  # by the latest `step_together` that this one led
        self._hold(self._read_gradients(self.layouts), epoch)

    def create_handle(self, options: Any) -> Any:
        arrays = self.value_table, self.bound.table
        parameters = zip(self.names, *arrays, self.group_indices, repeat(False))
        return create_native(self.device, parameters, options)

    def is_current(self) -> bool:
        """Whether no array has changed in place, and autograd has made no new gradient."""
        return all(map(operator.call, self.watches))

    def read_passed(self, gradients: Any) -> GradientTable | None:
        """The gradients that were passed to a step, or None if it is to use the bound ones."""
        if gradients is not None:
            layouts = self.layouts
            listed = layouts.in_order(gradients)
            return GradientTable(self.names, listed, self.device, layouts, written=False)
        if self.takes_only_passed_gradients:
            raise InvalidArgumentError("plain arrays have no gradients: pass them to step()")
        return None

    def finish_step(self, passed: GradientTable | None, *, skipped: bool) -> None:
        """What is left to do after librift's step, if `needs_finishing`. It can be repeated."""
        if passed is None:
            self.finish_zeroing()
        if not skipped:
            present = map(operator.is_not, (passed or self.bound).gradients, repeat(None))
            note_writes(list(compress(self._values, present)))

    def finish_zeroing(self) -> None:
        self.bound.write_back(zeros=True)
        for library, gradients in self._gradients_by_library.items():
            library.note_write(gradients)

    def refresh(self, handle: Any) -> None:
        """Takes in whatever was reassigned, and copies afresh the gradients that need a copy."""
        epoch = Parameter._epoch
        values = list(map(_value_of, self._parameters))
        layouts, value_table, watches = self.layouts, self.value_table, self._value_watches
        moved = make_safe_to_write(values) or not all(map(operator.call, watches))
        if moved or not all(map(operator.is_, values, self._values)):
            views = [
                self._rebound_view(index, value) if moved or value is not old else view
                for index, (value, old, view) in enumerate(
                    zip(values, self._values, layouts.views, strict=True)
                )
            ]
            layouts = Layouts(self.names, views)
            value_table, watches = _table_of(layouts), _watches_of(by_library(values))
        bound = self._read_gradients(layouts)
        # Until the new arrays are held, no step may trust the handle's pointers.
        self.epoch = None
        check(lib.rt_adam_rebind(handle, value_table, bound.table, len(values)))
        self._values, self.layouts = values, layouts
        self.value_table, self._value_watches = value_table, watches
        self._hold(bound, epoch)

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
        read = _gradient_of if any(map(_follows_grad, self._parameters)) else _own_gradient_of
        gradients = list(map(read, self._parameters))
        make_safe_to_write(gradients)
        bound = GradientTable(self.names, gradients, self.device, layouts, written=True)
        bound.check_converted_apart(self.names, layouts.views)
        return bound

    def _hold(self, bound: GradientTable, epoch: object) -> None:
        self.bound = bound
        gradients = self._gradients_by_library = by_library(bound.gradients)
        anchors = [list(map(library.anchor, arrays)) for library, arrays in gradients.items()]
        self.memory[:] = self.layouts, anchors, [converted.copy for converted in bound.converted]
        self.libraries = list(dict.fromkeys([*by_library(self._values), *bound.libraries]))
        self.watches = [*self._value_watches, *_watches_of(gradients)]
        if followed := list(compress(self._values, map(_follows_grad, self._parameters))):
            self.watches.append(_watch_grads(followed))
        has_autograd = any(library.has_autograd for library in self.libraries)
        self.needs_finishing = has_autograd or bool(bound.converted)
        may_be_shared = any(library.shares_memory_unseen for library in self.libraries)
        self.epoch = None if bound.converted or may_be_shared else epoch


def step_and_finish(
    step: Callable[[], None], stats: Any, stepped: list[tuple[Binding, GradientTable | None]]
) -> None:
    """Calls `step`, which fills in `stats`, and finishes it in each binding even after Ctrl-C."""
    stats.step = -1  # until the step has been taken

    def finish() -> None:
        if stats.step >= 0:
            for binding, passed in stepped:
                binding.finish_step(passed, skipped=stats.skipped != 0)

    def step_and_then_finish() -> None:
        step()
        finish()

    carry_through(step_and_then_finish, finish)


def _watches_of(arrays: dict[Library, list[Any]]) -> list[Callable[[], bool]]:
    return [watch for library, own in arrays.items() if (watch := library.watch(own))]


def _watch_grads(tensors: list[Any]) -> Callable[[], bool]:
    seen = list(map(_grad_of, tensors))
    return lambda: all(map(operator.is_, map(_grad_of, tensors), seen))


def _table_of(layouts: Layouts) -> Any:
    return ffi.new("rt_array[]", [view.row for view in layouts.views])
