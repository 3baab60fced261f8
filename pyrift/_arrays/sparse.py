"""A gradient that is zero but for some rows."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyrift._arrays.views import Row, View
from pyrift._ffi.native import ffi, lib
from pyrift.errors import InvalidArgumentError

_ROWS, _ROWS_SIZE = ffi.typeof("rt_sparse_rows*"), ffi.sizeof("rt_sparse_rows")


@dataclass(frozen=True, slots=True, eq=False)
class SparseRows:
    """A gradient for `step()` that is zero but for some rows, as that of an embedding table is.

    `values[i]` is added to row `indices[i]`. The indices are integers on the host, in any order,
    and may repeat. SGD and Adagrad then take time only for those rows, unless an option such as
    momentum or weight decay moves the others too.

    >>> import numpy as np, pyrift
    >>> table = np.zeros((3, 2))
    >>> _ = pyrift.SGD([table], learning_rate=1).step([SparseRows([2, 0, 2], np.ones((3, 2)))])
    >>> table
    array([[-1., -1.],
           [ 0.,  0.],
           [-2., -2.]])
    """

    indices: Any
    values: Any


def row_of_sparse(indices: int, count: int, width: int, values: Row, size: int) -> tuple[Row, Any]:
    """An rt_array that stands for the rows, and the struct that it points at, to be kept alive.

    `indices` is the address of `count` int64s, and `size` is the parameter's number of elements.
    """
    listed = (count, width) if width else (0, 1)  # rows of no elements add nothing
    rows = ffi.new(_ROWS, (_ROWS_SIZE, ffi.cast("int64_t*", indices), *listed, values))
    return (int(ffi.cast("uintptr_t", rows)), size, lib.RT_SPARSE_ROWS), rows


def checked_indices(indices: Any, label: str) -> np.ndarray:
    try:
        if np.ma.is_masked(indices):
            raise TypeError("their mask would be ignored")
        array = np.asarray(indices)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(
            f"the indices of {label} are not a host array: {error}"
        ) from error
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidArgumentError(f"the indices of {label} must be a vector of integers")
    return np.require(array, np.int64, ["C", "A"])


def view_of_rows(value: View, count: int, label: str) -> View:
    """The layout of an array that holds `count` of the value's rows."""
    step = math.prod(value.shape[1:]) * value.item_size
    if not value.shape or value.strides[0] not in (0, step):
        raise InvalidArgumentError(
            f"{label} is a list of rows, so its value's first axis must be outermost in memory"
        )
    return replace(value, shape=(count, *value.shape[1:]), strides=(step, *value.strides[1:]))
