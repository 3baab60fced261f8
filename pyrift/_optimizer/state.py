"""State as NumPy arrays in the parameters' shapes; librift keeps it flat, in memory order."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pyrift._arrays.tables import Layouts
from pyrift._arrays.views import HOST, NATIVE_TYPES, Row, View, name_of_type, numpy_type
from pyrift._ffi.memory import spilled_bytes
from pyrift._ffi.native import check, decode, encode, ffi, lib, name_of, new_struct, query, shown
from pyrift._optimizer.description import FACTORS, RUNNING_NUMBERS, shape_of_factor
from pyrift.errors import InvalidArgumentError

_INTEGERS = {
    "int64": lib.RT_INT64,
    "int16": lib.RT_INT16,
    "int8": lib.RT_INT8,
    "uint8": lib.RT_UINT8,
}
STATE_TYPES = NATIVE_TYPES | _INTEGERS
_LEAST_SPILLED_BYTES = 1 << 16  # a smaller copy is not worth a file
_COUNTS = {"step", "mode"}


def _is_number(key: str) -> bool:
    field = key.partition(".")[0]
    return field in _COUNTS or field in RUNNING_NUMBERS


def export_state(
    handle: Any, layouts: Layouts, *, borrow: bool, spill: str | None = None
) -> dict[str, np.ndarray]:
    """With `borrow`, entries may be read-only views that last until the optimizer next changes.

    With `spill`, the optimizer's state_spill, entries that have to be reordered are spilled too.
    """
    flats = {}
    entry = new_struct("rt_state_entry")
    for index in range(query("uint64_t", lib.rt_adam_state_entry_count, handle)):
        check(lib.rt_adam_state_entry(handle, index, entry))
        key, data, size = decode(entry.key), entry.array.data, entry.array.size
        dtype = numpy_type(name_of(entry.array.dtype, STATE_TYPES))
        if borrow and data:
            flat = np.frombuffer(ffi.buffer(ffi.cast("void*", data), size * dtype.itemsize), dtype)
            flat.flags.writeable = False
        else:
            flat = np.empty(size, dtype)
            check(lib.rt_adam_read_state(handle, entry.key, ffi.new("rt_array*", _row(flat))))
        flats[key] = flat
    _decode_unless_in_c_order(flats, layouts, spill)
    return {key: _shaped(key, flat, layouts, spill) for key, flat in flats.items()}


def import_state(
    handle: Any, layouts: Layouts, state: Mapping[str, Any], *, spill: str | None
) -> None:
    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"the state must be a mapping, not a {type(state).__name__}")
    for key in state:
        encode(key, "a state key")
    arrays = {key: _checked(key, entry, layouts) for key, entry in state.items()}
    _decode_unless_in_c_order(arrays, layouts, spill)
    flats = [_flat(key, array, layouts, spill) for key, array in arrays.items()]
    keys = [encode(key, "a state key") for key in arrays]
    table = ffi.new("rt_array[]", list(map(_row, flats)))
    check(lib.rt_adam_load_state(handle, ffi.new("char*[]", keys), table, len(keys)))


def decode_blocks(slot: np.ndarray, scales: np.ndarray, spill: str | None = None) -> np.ndarray:
    """The float32 numbers of an int8 slot whose blocks run in C order."""
    numbers = _empty(slot.shape, np.dtype(np.float32), spill)
    arrays = [_in_c_order(array, spill) for array in (slot, scales, numbers)]
    table = ffi.new("rt_array[]", list(map(_row, arrays)))
    check(lib.rt_decode_state(table, table + 1, table + 2))
    return numbers


def _empty(shape: tuple[int, ...], dtype: np.dtype, spill: str | None) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if spill is None or spill == "host" or size < _LEAST_SPILLED_BYTES:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, spilled_bytes(HOST, spill, size))


def _in_c_order(array: np.ndarray, spill: str | None) -> np.ndarray:
    if array.flags.c_contiguous and array.flags.aligned:
        return array
    copy = _empty(array.shape, array.dtype, spill)
    copy[...] = array
    return copy


def _decode_unless_in_c_order(
    arrays: dict[str, np.ndarray], layouts: Layouts, spill: str | None
) -> None:
    """Turns the int8 slots of values that are not in C order into float32, which is exact.

    Their blocks follow the value's memory order, and exchanged state must not depend on that.
    """
    for key in list(arrays):
        field, _, name = key.partition(".")
        slot = f"{field.removesuffix('_scale')}.{name}"
        if not field.endswith("_scale") or slot not in arrays:
            continue
        if not layouts.views[layouts.index_of[name]].is_c_ordered:
            arrays[slot] = decode_blocks(arrays[slot], arrays.pop(key), spill)


def _value_shaped(key: str, layouts: Layouts) -> View | None:
    """A view with the entry's shape and order of axes. None for single numbers and scales."""
    field, _, name = key.partition(".")
    if _is_number(key) or field.endswith("_scale"):
        return None
    view = layouts.views[layouts.index_of[name]]
    if field in FACTORS and len(view.shape) >= 2:
        return replace(view, shape=shape_of_factor(view.shape, FACTORS[field]))
    return view


def _shaped(key: str, flat: np.ndarray, layouts: Layouts, spill: str | None) -> np.ndarray:
    view = _value_shaped(key, layouts)
    if view is None:
        return flat.reshape(()) if _is_number(key) else flat
    return _in_c_order(view.shaped(flat), spill)


def _flat(key: str, array: np.ndarray, layouts: Layouts, spill: str | None) -> np.ndarray:
    view = _value_shaped(key, layouts)
    return _in_c_order(array.transpose(view.order) if view else array, spill).reshape(-1)


def _row(flat: np.ndarray) -> Row:
    return flat.ctypes.data, flat.size, STATE_TYPES[name_of_type(flat.dtype)]


def _checked(key: str, entry: Any, layouts: Layouts) -> np.ndarray:
    """The entry as an array of the right shape, in a type that librift takes."""
    try:
        if np.ma.is_masked(entry):
            raise TypeError("its mask would be ignored")
        array = np.asarray(entry)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"the state's {key!r} is not a host array: {error}") from error
    field, _, name = key.partition(".")
    if field in _COUNTS:
        if array.dtype.kind not in "iu" or array.shape != ():
            raise InvalidArgumentError(
                f"the state's {key!r} must be one integer, not {shown(entry)}"
            )
        return array.astype(np.int64)
    if name not in layouts.index_of:
        raise InvalidArgumentError(f"this optimizer has no state {key!r}")
    if field in RUNNING_NUMBERS:
        if array.dtype.kind not in "iuf" or array.shape != ():
            raise InvalidArgumentError(
                f"the state's {key!r} must be one number, not {shown(entry)}"
            )
        return array.astype(np.float64)
    view = _value_shaped(key, layouts)
    if view and array.shape != view.shape:
        raise InvalidArgumentError(f"the state's {key!r} has shape {array.shape}, not {view.shape}")
    if name_of_type(array.dtype) in STATE_TYPES and array.dtype != np.int64:
        return array
    if "float" not in array.dtype.name:
        raise InvalidArgumentError(f"the state's {key!r} is {array.dtype}, not of a float type")
    return array.astype(np.float64 if array.itemsize > 4 else np.float32)
