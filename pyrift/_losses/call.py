"""Turns a loss's arrays, as users bring them, into the C-ordered ones that librift takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyrift._arrays.libraries import as_array, is_array, library_of, view_of
from pyrift._arrays.library import Library
from pyrift._arrays.overlap import find_overlap
from pyrift._arrays.reader import locate_plain
from pyrift._arrays.streams import Ordered
from pyrift._arrays.views import ABSENT, HOST, ITEM_SIZES, NATIVE_TYPES, Device, Row
from pyrift._ffi.memory import WORTH_HUGE_PAGES, advise_huge_pages
from pyrift._ffi.native import check, choose, ffi, lib, number
from pyrift.errors import InvalidArgumentError

Shape = tuple[int, ...]
# The array, its address (0 unless it is aligned and in C order), shape, type and device.
Found = tuple[Any, int, Shape, str, Device]

REDUCTIONS = {
    "mean": lib.RT_REDUCTION_MEAN,
    "sum": lib.RT_REDUCTION_SUM,
    "none": lib.RT_REDUCTION_NONE,
}
_CODES = {**NATIVE_TYPES, "int64": lib.RT_INT64}
_NAMES = {code: name for name, code in _CODES.items()}
# For each type that librift computes in, the types that it can then read and write directly.
_TAKEN = {"float32": NATIVE_TYPES.keys() - {"float64"}, "float64": {"float64"}}
_LOSS, _DOUBLE = ffi.typeof("rt_loss*"), ffi.typeof("double*")
LOSS_SIZE = ffi.sizeof("rt_loss")


class Total(NamedTuple):
    """In place of a reduction's name: its result is written to `row`, and is not returned."""

    reduction: str
    row: Row


def find(name: str, item: Any) -> Found:
    """Numbers and nested lists stand for NumPy arrays."""
    if plain := locate_plain(item):
        (address, _, code), device = plain
        return item, address, item.shape, _NAMES[code], HOST if device == HOST else Device(*device)
    item = as_array(item, name)
    view = view_of(item, name)
    if not view.is_float and "int" not in view.dtype and not view.dtype.startswith("bool"):
        raise InvalidArgumentError(f"{name} is {view.dtype}; it must hold real numbers")
    in_order = view.is_aligned and view.is_c_ordered
    address = (view.address if view.size else view.item_size) if in_order else 0
    return item, address, view.shape, view.dtype, view.device


class Call:
    """One call of librift. Its first input decides the shape, the precision and the library.

    Arrays are given to librift as one-element lists of rows, which cffi passes as pointers.
    """

    __slots__ = (
        "_device",
        "_held",
        "_libraries",
        "_name",
        "_spare",
        "_waits",
        "_workspace",
        "_written",
        "columns",
        "divisor",
        "first",
        "precision",
        "row_stride",
        "rows",
        "shape",
        "terms",
    )

    def __init__(self, name: str, first: Any, *, by_rows: bool = False, wait: bool = True) -> None:
        found = array, _, shape, dtype, self._device = find(name, first)
        if "float" not in dtype and is_array(first):
            raise InvalidArgumentError(f"{name} is {dtype}; it must be of a float type")
        is_single = dtype.endswith(("float8", "float16", "float32"))
        if by_rows and not shape:
            raise InvalidArgumentError(f"{name} must have at least one axis")
        self._name, self.shape, self.precision = name, shape, "float32" if is_single else "float64"
        self.terms, self.columns = (shape[:-1], shape[-1]) if by_rows else (shape, 1)
        self.rows = math.prod(self.terms)
        self.row_stride = 0  # or the length of the rows, if they are padded beyond `columns`
        self._libraries: list[Library] = [library_of(array)]
        self._held: list[Any] = []
        self._waits = wait
        self._workspace: Row | None = None
        self.divisor: Row | None = None  # a float64 that takes the place of the reduction's own
        self._written: list[tuple[Any, Any]] = []  # each `out`, and what librift wrote for it
        self.first = self.take(name, found, shape)
        # A copy that was made of the first input can become its gradient.
        self._spare = None if self._held[0] is array else self._held[0]

    def read(self, name: str, item: Any, shape: Shape | None = None) -> list[Row]:
        return self.take(name, find(name, item), self.shape if shape is None else shape)

    def take(self, name: str, found: Found, shape: Shape, dtype: str = "") -> list[Row]:
        array, address, own_shape, own_dtype, device = found
        dtype = dtype or self._stored_as(own_dtype)
        if own_shape != shape or device != self._device:
            raise self._mismatch(name, found, shape)
        library, size = library_of(array), math.prod(shape)
        if library not in self._libraries:
            self._libraries.append(library)
        if not address or own_dtype != dtype:
            copy, address = self._allocate(library, shape, size, dtype)
            library.assign(copy, array)
            array = copy
        self._held.append(array)
        return [(address, size, _CODES[dtype])]

    def new(self, shape: Shape, dtype: str, library: Library | None = None) -> tuple[Any, Row]:
        size = math.prod(shape)
        array, address = self._allocate(library or self._libraries[0], shape, size, dtype)
        return array, (address, size, _CODES[dtype])

    def output(self, out: Any, like: list[Row]) -> tuple[Any, Row]:
        """The array to return, and the row that librift writes. A new one has `like`'s type."""
        return self._place(None if out is None else self._check_out("out", out), like)

    def outputs(self, out: Any, likes: Sequence[Any]) -> tuple[tuple[Any, Any], tuple[Row, Row]]:
        one, other = map(self._place, self.check_pair(out), likes)
        return (one[0], other[0]), (one[1], other[1])

    def _place(self, out: Found | None, like: list[Row]) -> tuple[Any, Row]:
        if out is None:
            return self._scratch(_NAMES[like[0][2]], self._libraries[0])
        array, address, _, dtype, _ = out
        if address and dtype in _TAKEN[self.precision]:
            written, row = array, (address, like[0][1], _CODES[dtype])
        else:
            written, row = self._scratch(self._stored_as(dtype), library_of(array))
        self._written.append((array, written))
        return array, row

    def check_pair(self, out: Any) -> tuple[Found | None, Found | None]:
        if out is None:
            return None, None
        if not isinstance(out, tuple | list) or len(out) != 2:
            raise InvalidArgumentError("out must be a pair of arrays, one for each gradient")
        pair = self._check_out("out[0]", out[0]), self._check_out("out[1]", out[1])
        if _overlap(*pair):
            raise InvalidArgumentError("out[0] and out[1] share memory")
        return pair

    def evaluate(
        self,
        function: Any,
        arguments: tuple[Any, ...],
        gradient_count: int,
        reduction: str | Total,
        gradient: bool,
        out: Any,
        upstream: Any,
    ) -> tuple[Any, Any]:
        """Calls a loss, and gives its value and gradient. The trained arguments come first."""
        total = None
        if type(reduction) is Total:
            reduction, total = reduction
        code = choose("reduction", reduction, REDUCTIONS)
        result = None
        gradients: tuple[Row, ...] = ()
        if not gradient:
            check_no_gradient(out)
        elif gradient_count == 1:
            result, row = self.output(out, self.first)
            gradients = (row,)
        else:
            result, gradients = self.outputs(out, arguments)
        if code != lib.RT_REDUCTION_NONE:
            scale = number("upstream", upstream)
            if total:
                self.run(function, (*arguments, ffi.NULL), gradients, code, scale, total=total)
                return None, result
            if not self._waits:
                array, row = self.new((), self.precision)
                self.run(function, (*arguments, ffi.NULL), gradients, code, scale, total=row)
                return array, result
            value = ffi.new(_DOUBLE)
            self.run(function, (*arguments, value), gradients, code, scale)
            return value[0], result
        if np.isscalar(upstream):
            scale, upstreams = number("upstream", upstream), ABSENT
        else:
            scale, upstreams = 1.0, self.read("upstream", upstream, self.terms)[0]
        values, row = self.new(self.terms, self.precision)
        self.run(function, (*arguments, ffi.NULL), gradients, code, scale, row, upstreams)
        return values, result

    def run(
        self,
        function: Any,
        arguments: tuple[Any, ...],
        gradients: tuple[Row, ...] = (),
        reduction: int = lib.RT_REDUCTION_SUM,
        upstream: float = 1.0,
        values: Row | tuple[()] = (),
        upstreams: Row | tuple[()] = (),
        total: Row | tuple[()] = (),
    ) -> None:
        """An empty tuple is an absent array, which cffi then has no need to convert."""
        device = self._device
        fields = LOSS_SIZE, device, ffi.NULL, self.rows, self.columns, reduction, upstream
        loss = ffi.new(_LOSS, (*fields, gradients, values, upstreams, total))
        if self.row_stride:
            loss.row_stride = self.row_stride
        if self.divisor:
            loss.divisor = self.divisor
        if not self._waits:
            loss.never_waits = True
            if device != HOST:
                loss.scratch = self._workspace = self._workspace or self._new_workspace()
        if device == HOST:
            check(function(loss, *arguments))
        else:
            with Ordered(device, self._libraries) as loss.stream:
                check(function(loss, *arguments))
        for out, written in self._written:
            deliver(out, written)

    def _new_workspace(self) -> Row:
        """Scratch from the array library, whose allocator knows when a CUDA graph still uses it."""
        array, row = self.new((lib.RT_LOSS_SCRATCH_SIZE,), "float64")
        self._held.append(array)
        return row

    def _check_out(self, name: str, out: Any) -> Found:
        library = library_of(out)
        if not locate_plain(out) and not view_of(out, name).can_be_written:
            raise InvalidArgumentError(f"{name} is read-only or broadcast, but has to be written")
        found = find(name, out)
        _, _, shape, dtype, device = found
        if shape != self.shape or device != self._device:
            raise self._mismatch(name, found, self.shape)
        if "float" not in dtype:
            raise InvalidArgumentError(f"{name} is {dtype}; it must be of a float type")
        if library not in self._libraries:
            self._libraries.append(library)
        # Giving such an array memory of its own could free what the call is about to read. With an
        # address of 0, the gradient goes to a stand-in and is copied over afterwards.
        return (out, 0, shape, dtype, device) if library.shares_memory_unseen else found

    def _stored_as(self, dtype: str) -> str:
        return dtype if dtype in _TAKEN[self.precision] else self.precision

    def _scratch(self, dtype: str, library: Library) -> tuple[Any, Row]:
        spare, row = self._spare, self.first[0]
        if spare is None or row[2] != _CODES[dtype] or library is not self._libraries[0]:
            return self.new(self.shape, dtype, library)
        self._spare = None
        return spare, row

    def _allocate(self, library: Library, shape: Shape, size: int, dtype: str) -> tuple[Any, int]:
        array = library.allocate(list(shape), dtype, self._device)
        address = find("a result", array)[1]
        if self._device == HOST and size >= WORTH_HUGE_PAGES:
            advise_huge_pages(array, address)
        return array, address

    def _mismatch(self, name: str, found: Found, shape: Shape) -> InvalidArgumentError:
        _, _, own_shape, _, device = found
        if device != self._device:
            return InvalidArgumentError(
                f"{name} is on {device}, but {self._name} is on {self._device}"
            )
        return InvalidArgumentError(
            f"{name} has shape {tuple(own_shape)}, not {tuple(shape)}: {self._name} has shape "
            f"{tuple(self.shape)}, and nothing is broadcast"
        )


def _overlap(one: Found, other: Found) -> bool:
    """Whether two arrays of the same shape share memory."""
    (array, address, shape, dtype, _), (other_array, other_address, _, other_dtype, _) = one, other
    if address and other_address and dtype == other_dtype and dtype in NATIVE_TYPES:
        return abs(address - other_address) < math.prod(shape) * ITEM_SIZES[dtype]
    return find_overlap([view_of(array, "out[0]"), view_of(other_array, "out[1]")]) is not None


def check_no_gradient(out: Any) -> None:
    if out is not None:
        raise InvalidArgumentError("out receives the gradient, which gradient=False leaves out")


def deliver(out: Any, written: Any) -> Any:
    """Makes `out` hold what librift wrote, to it or to a stand-in."""
    library = library_of(out)
    if written is out:
        library.note_write(out)
    else:
        library.unshare([out])
        library.assign(out, written)
    return out
