"""Moves a model's values, wherever they live and however laid out, to and from host arrays."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pyrift._arrays.libraries import library_of, make_safe_to_write
from pyrift._arrays.streams import Ordered
from pyrift._arrays.views import HOST, View, numpy_type
from pyrift._ffi.native import check, encode, ffi, lib
from pyrift._optimizer.parameters import Parameters, collect, value_of, view_of_value
from pyrift.errors import CheckpointError, InvalidArgumentError


class Value(NamedTuple):
    """A value is dense, so librift can copy it as plain bytes without its library's help."""

    view: View
    array: Any

    def on_host(self) -> np.ndarray:
        """In C order. A value that is already so is not copied."""
        view = self.view
        if view.device == HOST:
            flat = np.frombuffer(
                ffi.buffer(view.pointer, view.size * view.item_size), numpy_type(view.dtype)
            )
        else:
            flat = np.empty(view.size, numpy_type(view.dtype))
            self._copy(ffi.from_buffer(flat), view.pointer)
        return np.asarray(view.shaped(flat), order="C")

    def in_memory_order(self, name: str, saved: np.ndarray) -> np.ndarray:
        """What `overwrite` takes."""
        view = self.view
        if saved.shape != view.shape:
            raise CheckpointError(f"its {name!r} has shape {saved.shape}, not {view.shape}")
        if saved.dtype != numpy_type(view.dtype):
            raise CheckpointError(f"its {name!r} is {saved.dtype}, not {view.dtype}")
        return saved.transpose(view.order).ravel()

    def overwrite(self, flat: np.ndarray) -> None:
        self._copy(self.view.pointer, ffi.from_buffer(flat))
        library_of(self.array).note_write(self.array)

    def _copy(self, target: Any, source: Any) -> None:
        view = self.view
        if view.size:
            with Ordered(view.device, [library_of(self.array)]) as stream:
                check(lib.rt_copy(view.device, stream, target, source, view.size * view.item_size))


def values_of(parameters: Parameters, *, written: bool) -> dict[str, Value]:
    """The values by the names that an optimizer would give them."""
    collected = collect(parameters)
    if not collected.items:
        raise InvalidArgumentError("a checkpoint needs at least one parameter")
    values, arrays = {}, list(map(value_of, collected.items))
    if written:
        make_safe_to_write(arrays)
    for name, array in zip(collected.names, arrays, strict=True):
        encode(name, "a parameter's name")
        if not name or name in values:
            raise InvalidArgumentError(f"the parameter name {name!r} is empty or repeated")
        values[name] = Value(view_of_value(array, name), array)
    _check_apart(values)
    return values


def _check_apart(values: Mapping[str, Value]) -> None:
    """Loading one of two values that overlap would undo the other."""
    runs = [(view.device, view.address, name) for name, (view, _) in values.items() if view.size]
    for (device, begin, name), (next_device, next_begin, other) in itertools.pairwise(sorted(runs)):
        view = values[name].view
        if device == next_device and begin + view.size * view.item_size > next_begin:
            raise InvalidArgumentError(f"the values of {name!r} and {other!r} share memory")
