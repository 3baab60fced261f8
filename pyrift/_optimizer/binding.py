"""Keeps an optimizer's handle pointed at its parameters' present arrays, and those alive."""

import operator
from collections.abc import Iterable
from itertools import repeat
from typing import Any

from pyrift._arrays.libraries import library_of, make_safe_to_write
from pyrift._arrays.library import Library
from pyrift._arrays.tables import GradientTable, Layouts
from pyrift._arrays.views import Device, View
from pyrift._ffi.native import check, encode, ffi, lib, new_struct, query
from pyrift._optimizer.parameters import Collected, Parameter, view_of_value
from pyrift.errors import InvalidArgumentError

_value_of, _gradient_of = operator.attrgetter("_value"), operator.attrgetter("_gradient")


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
        self._group_indices = collected.group_indices
        epoch = Parameter._epoch
        self._values = list(map(_value_of, self._parameters))
        make_safe_to_write(self._values)
        self.layouts = Layouts(self.names, list(map(view_of_value, self._values, self.names)))
        self.device = self.layouts.device
        self._value_table = _table_of(self.layouts)
        # Keeps the arrays' memory alive, but no wrapper that may refer back to the optimizer.
        self.memory: list[object] = []
        self._hold(self._read_gradients(self.layouts), epoch)

    def create_handle(self, options: Any) -> Any:
        arrays = self._value_table, self.bound.table
        parameters = zip(self.names, *arrays, self._group_indices, repeat(False))
        return create_native(self.device, parameters, options)

    def has_moved(self) -> bool:
        """Whether an array was given other memory in place, which may have freed the old."""
        return any(list(map(read, arrays)) != seen for read, arrays, seen in self.movable)

    def refresh(self, handle: Any) -> None:
        """Takes in whatever was reassigned, and copies afresh the gradients that need a copy."""
        epoch = Parameter._epoch
        values = list(map(_value_of, self._parameters))
        layouts, value_table = self.layouts, self._value_table
        moved = make_safe_to_write(values) or self.has_moved()
        if moved or not all(map(operator.is_, values, self._values)):
            views = [
                self._rebound_view(index, value) if moved or value is not old else view
                for index, (value, old, view) in enumerate(
                    zip(values, self._values, layouts.views, strict=True)
                )
            ]
            layouts = Layouts(self.names, views)
            value_table = _table_of(layouts)
        bound = self._read_gradients(layouts)
        # Until the new arrays are held, no step may trust the handle's pointers.
        self.epoch = None
        check(lib.rt_adam_rebind(handle, value_table, bound.table, len(values)))
        self._values, self.layouts, self._value_table = values, layouts, value_table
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
        gradients = list(map(_gradient_of, self._parameters))
        make_safe_to_write(gradients)
        bound = GradientTable(self.names, gradients, self.device, layouts, written=True)
        bound.check_converted_apart(self.names, layouts.views)
        return bound

    def _hold(self, bound: GradientTable, epoch: object) -> None:
        self.bound = bound
        anchors = [library_of(array).anchor(array) for array in bound.gradients]
        self.memory[:] = self.layouts, anchors, [converted.copy for converted in bound.converted]
        kinds = dict(zip(map(type, self._values), self._values, strict=True)).values()
        self.libraries = list(dict.fromkeys([*map(library_of, kinds), *bound.libraries]))
        self.movable = _movable(self.libraries, self._values + bound.gradients)
        may_be_shared = any(library.shares_memory_unseen for library in self.libraries)
        self.epoch = None if bound.converted or may_be_shared else epoch


def _movable(libraries: list[Library], arrays: list[Any]) -> list[tuple[Any, list[Any], list[int]]]:
    """For each library whose arrays can move: how to read an address, the arrays, and theirs."""
    watched = []
    for library in libraries:
        if library.address_of:
            own = [array for array in arrays if library_of(array) is library]
            watched.append((library.address_of, own, list(map(library.address_of, own))))
    return watched


def _table_of(layouts: Layouts) -> Any:
    return ffi.new("rt_array[]", [view.row for view in layouts.views])
