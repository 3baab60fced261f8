"""Reads a whole list of arrays in one call, with the C code in bindings/python/reader.

Looking at each array from Python would take longer than stepping a small one. The reader takes the
arrays whose class has a `Way` and that librift can use as they are, and leaves the rest to Python,
which converts them or says what is wrong.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from pyrift._arrays.libraries import library_of_class
from pyrift._arrays.library import Way
from pyrift._arrays.views import Device, Row
from pyrift._ffi.loading import load_reader
from pyrift._ffi.native import ffi

ABSENT, LOCATED, LEFT = range(3)  # a status: the array is None, was read, or is left to Python
_MOST_CLASSES = 64


class _Reader(Protocol):
    def locate(
        self, arrays: list[Any], layouts: bytes, table: Any, written: bool, /
    ) -> tuple[bytes, list[type]]:
        """Fills in `table`, an rt_array per array. Returns their statuses, and the classes read.

        An array is LOCATED if it is an aligned array of floats, matches its entry in `layouts`, and
        is writable if `written`. The others, and any past the last layout, get an absent rt_array.
        """

    def locate_plain(self, array: Any, /) -> tuple[Row, tuple[int, int]] | None:
        """The row and device of a writable, aligned, C-ordered array of floats or int64.

        None for any other array, and for an empty one.
        """

    def describe(self, arrays: list[Any], /) -> tuple[bytes, bytes, bytes]:
        """Their statuses, forms and addresses. A form is a type, device, shape and strides."""

    def record_headers(self, tensors: list[Any], /) -> bytes | None:
        """A copy of torch's headers of these tensors, or None if those do not tell everything."""

    def have_headers(self, tensors: list[Any], records: bytes, are_weak: bool, /) -> bool:
        """Whether no byte has changed since `record_headers`. It can take weak references."""

    def are_identical(self, first: list[Any], second: list[Any], /) -> bool:
        """Whether two lists hold the very same objects."""


class _Ways(dict[type, Way | None]):
    def __missing__(self, kind: type) -> Way | None:
        if len(self) >= _MOST_CLASSES:  # or classes that are made on the fly would never be freed
            self.clear()
        way = self[kind] = library_of_class(kind).way_of(kind)
        return way


_ways = _Ways()
_reader: _Reader = load_reader(_ways)
locate, locate_plain, describe = _reader.locate, _reader.locate_plain, _reader.describe
record_headers, have_headers = _reader.record_headers, _reader.have_headers
are_identical = _reader.are_identical


def pack_layout(
    device: Device, shape: Sequence[int], strides: Sequence[int], *, is_complex: bool = False
) -> bytes:
    """What `locate` requires of one array. The strides are dense, and in elements."""
    rank = len(shape)
    return struct.pack(f"{4 + 2 * rank}q", *device, is_complex, rank, *shape, *strides)


def pack_any_layout(device: Device) -> bytes:
    """For this array and all that follow: real numbers with no gaps, in any shape and order."""
    return struct.pack("4q", *device, False, -1)


NO_LAYOUT = pack_layout(Device(-1, 0), (), ())  # matches no array, so its status is LEFT


def are_writable_as(arrays: list[Any], layouts: bytes) -> list[bool]:
    """For each array, whether it has its layout and librift could write it as it is."""
    statuses, _ = locate(arrays, layouts, ffi.buffer(ffi.new("rt_array[]", len(arrays))), True)
    return [status == LOCATED for status in statuses]


def indices_left(statuses: bytes) -> Iterator[int]:
    index = -1
    while (index := statuses.find(LEFT, index + 1)) >= 0:
        yield index
