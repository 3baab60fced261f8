"""State as NumPy arrays in the parameters' shapes; librift keeps it flat, in memory order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pyrift._native import check, decode, encode, ffi, lib, new_struct, query
from pyrift._tables import Layouts
from pyrift._views import NATIVE_TYPES, Row, inverse
from pyrift.errors import InvalidArgumentError

_TYPES = {**NATIVE_TYPES, "int64": lib.RT_INT64}
_NUMPY_TYPES = {code: np.dtype(name) for name, code in _TYPES.items()}
_CODES = {dtype: code for code, dtype in _NUMPY_TYPES.items()}


def export_state(handle: Any, layouts: Layouts, *, borrow: bool) -> dict[str, np.ndarray]:
    """With `borrow`, entries may be read-only views that last until the optimizer next changes."""
    state = {}
    entry = new_struct("rt_state_entry")
    for index in range(query("uint64_t", lib.rt_adam_state_entry_count, handle)):
        check(lib.rt_adam_state_entry(handle, index, entry))
        key, data, size = decode(entry.key), entry.array.data, entry.array.size
        dtype = _NUMPY_TYPES[entry.array.dtype]
        if borrow and data:
            flat = np.frombuffer(ffi.buffer(ffi.cast("void*", data), size * dtype.itemsize), dtype)
            flat.flags.writeable = False
        else:
            flat = np.empty(size, dtype)
            check(lib.rt_adam_read_state(handle, entry.key, ffi.new("rt_array*", _row(flat))))
        if dtype.kind == "i":
            state[key] = flat.reshape(())
        else:
            view = layouts.views[layouts.index_of[key.partition(".")[2]]]
            order = view.order
            shaped = flat.reshape([view.shape[axis] for axis in order]).transpose(inverse(order))
            state[key] = np.asarray(shaped, order="C")
    return state


def import_state(handle: Any, layouts: Layouts, state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"the state must be a mapping, not a {type(state).__name__}")
    keys = [encode(key, "a state key") for key in state]
    arrays = [_flatten(key, array, layouts) for key, array in state.items()]
    table = ffi.new("rt_array[]", list(map(_row, arrays)))
    check(lib.rt_adam_load_state(handle, ffi.new("char*[]", keys), table, len(keys)))


def _row(flat: np.ndarray) -> Row:
    return flat.ctypes.data, flat.size, _CODES[flat.dtype]


def _flatten(key: str, entry: Any, layouts: Layouts) -> np.ndarray:
    try:
        if np.ma.is_masked(entry):
            raise TypeError("its mask would be ignored")
        array = np.asarray(entry)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"the state's {key!r} is not a host array: {error}") from error
    field, _, name = key.partition(".")
    if field == "step":
        if array.dtype.kind not in "iu" or array.shape != ():
            raise InvalidArgumentError(f"the state's {key!r} must be one integer, not {entry!r}")
        return array.astype(np.int64).reshape(1)
    if name not in layouts.index_of:
        raise InvalidArgumentError(f"this optimizer has no state {key!r}")
    view = layouts.views[layouts.index_of[name]]
    if "float" not in array.dtype.name:
        raise InvalidArgumentError(f"the state's {key!r} is {array.dtype}, not of a float type")
    if array.shape != view.shape:
        raise InvalidArgumentError(f"the state's {key!r} has shape {array.shape}, not {view.shape}")
    dtype = np.float64 if array.itemsize > 4 else np.float32
    return np.require(array.transpose(view.order), dtype, ["C", "A"]).reshape(-1)
