"""The reader takes just the arrays that librift can use as they are, and says where they are."""

import itertools
import sys
from operator import attrgetter
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from pyrift._arrays import reader
from pyrift._arrays.library import Way
from pyrift._arrays.reader import ABSENT, LEFT, LOCATED, locate_plain, pack_any_layout, pack_layout
from pyrift._arrays.views import HOST, Device, view_of_numpy
from pyrift._ffi.native import ffi, lib

GPU = Device(lib.RT_BACKEND_CUDA, 1)


def locate(arrays, layouts, written=False):
    table = ffi.new("rt_array[]", len(arrays))
    statuses, classes = reader.locate(arrays, layouts, ffi.buffer(table), written)
    return list(statuses), [(row.data, row.size, row.dtype) for row in table], classes


def arrays_of_every_layout():
    whole = np.zeros((2, 3, 4), np.float32)
    cuts = slice(None), slice(1), slice(0), slice(None, None, 2), slice(None, None, -1)
    for order in itertools.permutations(range(3)):
        for index in itertools.product(cuts, repeat=3):
            yield whole.transpose(order)[index]
    yield from (whole[0, 0, 0, ...], np.broadcast_to(whole[0], whole.shape))


def test_it_agrees_with_the_views_on_every_layout():
    arrays = list(arrays_of_every_layout())
    views = list(map(view_of_numpy, arrays))
    statuses, rows, classes = locate(arrays, pack_any_layout(HOST))
    dense = [view for view in views if view.is_dense_in(view.order)]
    assert statuses == [LOCATED if view.is_dense_in(view.order) else LEFT for view in views]
    assert [row for row in rows if row[0]] == [view.row for view in dense]
    assert classes == [np.ndarray]
    for value in dense[::7]:
        layout = pack_layout(HOST, value.shape, value.element_strides)
        fits = [view.shape == value.shape and view.is_dense_in(value.order) for view in views]
        assert locate(arrays, layout * len(arrays))[0] == [LOCATED if f else LEFT for f in fits]
    for array, view in zip(arrays, views, strict=True):
        is_plain = view.is_c_ordered and view.size and view.writable
        assert locate_plain(array) == ((view.row, HOST) if is_plain else None)


@pytest.mark.parametrize(
    "odd",
    [
        np.zeros(2, np.int32),
        np.zeros(2, np.complex64),
        np.zeros(2, ">f4"),
        np.zeros(2, "M8[s]"),
        np.zeros(9, np.uint8)[1:].view(np.float32),
        np.zeros((1,) * 9),
        np.ma.zeros(2),
        np.float32(1),
        [1.0],
        np.ndarray,
    ],
)
def test_odd_arrays_are_left_without_disturbing_their_neighbours(odd):
    narrow, wide = np.zeros(3, ml_dtypes.bfloat16), np.zeros(2)
    statuses, rows, _ = locate([narrow, odd, None, wide], pack_any_layout(HOST))
    assert statuses == [LOCATED, LEFT, ABSENT, LOCATED]
    assert rows == [view_of_numpy(narrow).row, (0, 0, 0), (0, 0, 0), view_of_numpy(wide).row]
    assert locate_plain(odd) is None


def test_the_device_the_writing_and_the_number_of_layouts_count():
    fixed = np.zeros(2)
    fixed.flags.writeable = False
    assert locate([fixed, fixed, None], pack_layout(HOST, [2], [1]))[0] == [LOCATED, LEFT, ABSENT]
    assert locate([fixed], pack_any_layout(HOST), written=True)[0] == [LEFT]
    assert locate([fixed], pack_any_layout(GPU))[0] == [LEFT]
    with pytest.raises(ValueError, match="too short"):
        reader.locate([fixed], b"", bytearray(8), False)


def test_an_array_is_read_through_attributes_as_cupys_are(monkeypatch):
    attributes_of = attrgetter("pointer", "dtype.itemsize", "ordinal", "shape", "strides")
    monkeypatch.setitem(reader._ways, SimpleNamespace, Way(attributes_of=attributes_of))
    fields = {"pointer": 1 << 47, "dtype": np.dtype("f2"), "ordinal": 1, "shape": (3, 2)}
    arrays = [SimpleNamespace(**fields, strides=each) for each in [(4, 2), (2, 6), (8, 2)]]
    statuses, rows, _ = locate(arrays, pack_any_layout(GPU))
    assert statuses == [LOCATED, LOCATED, LEFT]
    assert locate_plain(arrays[0]) == (rows[0], GPU) == ((1 << 47, 6, lib.RT_FLOAT16), GPU)
    with pytest.raises(AttributeError, match="strides"):
        locate([arrays[0], SimpleNamespace(**fields)], pack_any_layout(GPU))


def test_it_keeps_no_reference():
    array = np.zeros(2, np.dtype("f4", metadata={}))
    things = array, array.dtype, np.ndarray

    def count_after_reading():
        arrays = [array, None, [], array]
        locate(arrays, pack_any_layout(HOST))
        reader.describe(arrays), reader.record_headers(arrays), locate_plain(array)
        return list(map(sys.getrefcount, things))

    assert count_after_reading() == count_after_reading()


def test_identity_of_lists():
    first, second = [1.5], [1.5]
    assert reader.are_identical([first, second], [first, second])
    assert not reader.are_identical([first, first], [first, second])
    assert not reader.are_identical([first], [first, first])
    assert not reader.are_identical([first, first], [first])
