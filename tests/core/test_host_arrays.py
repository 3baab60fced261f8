"""Host arrays as users bring them, from NumPy and plain DLPack."""

import copy

import numpy as np
import pytest

import pyrift
from pyrift import SGD, InvalidArgumentError, Parameter
from pyrift._ffi.native import ffi, lib
from tests.support import host_arrays
from tests.support.host_arrays import GRADIENT


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **arguments):
        return self.array.__dlpack__(**arguments)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Subclass(np.ndarray):
    pass


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    copy[...] = array
    return copy


def byte_swapped(array):
    return array.astype(">f4")


def reversed_in_memory(array):
    return np.flip(np.flip(array).copy())


def long_double(array):
    return array.astype(np.longdouble)


def subclassed(array):
    return array.view(Subclass)


def fortran_dlpack(array):
    return OnlyDLPack(np.asfortranarray(array))


IN_PLACE = [OnlyDLPack, OldDLPack, subclassed]
THROUGH_A_COPY = [unaligned, byte_swapped, reversed_in_memory, long_double, fortran_dlpack]
ONLY_READ = [read_only, np.ndarray.tolist]


def test_the_documented_use():
    w = Parameter(np.ones((3, 2), np.float32))
    with pyrift.Adam({"w": w}, learning_rate=1e-2, state_storage="paged", page_size=4) as optimizer:
        w.gradient += 2.0
        assert optimizer.step() == pytest.approx((1, 24**0.5, 24**-0.5, False))
        assert optimizer.state_page_count == 2 and not w.gradient.any()
    np.testing.assert_allclose(w.value, 0.99)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("form", IN_PLACE)
def test_values_and_gradients_are_borrowed(form, order):
    host_arrays.check_borrowed(form, order)


@pytest.mark.parametrize("form", IN_PLACE + THROUGH_A_COPY + ONLY_READ)
def test_any_float_array_can_be_passed_as_a_gradient(form):
    host_arrays.check_passed_as_a_gradient(form)


@pytest.mark.parametrize("form", IN_PLACE + THROUGH_A_COPY)
def test_any_writable_float_array_can_be_bound_and_clipped(form):
    host_arrays.check_bound_and_clipped(form)


@pytest.mark.parametrize("form", [read_only, lambda array: OnlyDLPack(read_only(array))])
def test_a_read_only_array_is_never_written(form):
    host_arrays.check_never_written(form)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (unaligned, "not aligned"),
        (byte_swapped, "byte-swapped"),
        (reversed_in_memory, "not dense"),
        (np.ma.masked_array, "mask"),
        (lambda array: array.astype(bool), "bool"),
        (lambda array: array.astype(object), "object"),
        (lambda array: array[0, 0], "not a NumPy or DLPack array"),
    ],
)
def test_a_value_that_cannot_be_updated_in_place_is_refused(form, cause):
    host_arrays.check_refused_as_a_value(form, cause)


def test_a_memory_mapped_value_is_updated_in_its_file(tmp_path):
    value = np.memmap(tmp_path / "w", np.float32, "w+", shape=(2, 3))
    SGD([value], learning_rate=1).step([GRADIENT])
    value.flush()
    assert (tmp_path / "w").read_bytes() == (-GRADIENT).tobytes()


@pytest.mark.parametrize("form", IN_PLACE)
@pytest.mark.parametrize("closes", [True, False])
def test_arrays_are_held_for_as_long_as_they_are_needed(form, closes):
    host_arrays.check_held_while_needed(form, closes)


@pytest.mark.huge
def test_a_tensor_beyond_32_bit_sizes():
    value, gradient = (np.zeros(2**31 + 5, np.float32) for _ in range(2))
    optimizer = SGD([value], learning_rate=1)
    gradient[[0, -1]] = 3, np.nan
    with pytest.raises(pyrift.NonFiniteError, match=f"element {2**31 + 4} of"):
        optimizer.step([gradient])
    gradient[-1] = 4
    assert optimizer.step([gradient]).gradient_norm == 5
    assert (value[0], value[-1], np.count_nonzero(value)) == (-3, -4, 2)


def test_thousands_of_interleaved_gradients():
    columns = list(np.ones((3, 3000), np.float32).T)
    parameters = [Parameter(np.ones(3, np.float32), column) for column in columns]
    optimizer = SGD(parameters, learning_rate=1)
    optimizer.step()
    assert not np.any([[p.value, p.gradient] for p in parameters])
    parameters[2999].gradient = columns[300][::-1]
    with pytest.raises(InvalidArgumentError, match=r"'300' and .* '2999' share memory"):
        optimizer.step()


def test_strided_gradients_overlap_when_numpy_says_so():
    rng, memory, verdicts = np.random.default_rng(0), np.zeros(400, np.uint8), set()
    for _ in range(400):
        pair = []
        for dtype in rng.choice([np.float16, np.float32, np.float64], 2):
            strides = rng.choice([-1, 1], 2) * [rng.integers(8, 13), rng.integers(36, 60)]
            pair.append(np.ndarray((3, 2), dtype, memory, rng.integers(100, 200), strides))
        verdicts.add(shared := np.shares_memory(*pair))
        if shared:
            with pytest.raises(InvalidArgumentError, match="share memory"):
                pyrift.clip_gradient_value(pair, 1)
        else:
            pyrift.clip_gradient_value(pair, 1)
    assert verdicts == {False, True}


def test_thousands_of_groups_can_be_set_by_index():
    values = np.zeros((5000, 1))
    optimizer = SGD([pyrift.Group(value) for value in values], learning_rate=1)
    for index in range(len(optimizer.groups)):
        optimizer.groups[index].learning_rate_scale = index
    optimizer.step(list(np.ones_like(values)))
    assert (values.ravel() == -np.arange(5000)).all()
    assert [group.learning_rate for group in optimizer.groups[-2:]] == [4998, 4999]


def test_misuse_is_named():
    optimizer = SGD([np.ones(2)], momentum=0.9)
    with pytest.raises(InvalidArgumentError, match="use a rule"):
        pyrift.Optimizer([np.ones(2)])
    with pytest.raises(InvalidArgumentError, match="mask"):
        optimizer.load_state({"step": 1, "momentum_buffer.0": np.ma.array([1.0, 2], mask=[0, 1])})
    with pytest.raises(TypeError, match="accumulator"):
        copy.copy(pyrift.GradientAccumulator([np.ones(2)]))


@pytest.mark.parametrize(("call", "left"), [("step", 0), ("clip", 0.5)])
def test_ctrl_c_as_librift_returns_treats_converted_gradients_as_the_rest(monkeypatch, call, left):
    def interrupt(_status):
        raise KeyboardInterrupt

    parameters = [Parameter(np.ones(2), np.ones(2, dtype)) for dtype in (np.float16, np.float64)]
    optimizer = SGD(parameters)
    monkeypatch.setattr("pyrift._optimizer.optimizer.check", interrupt)
    monkeypatch.setattr("pyrift._gradients.clipping.check", interrupt)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step() if call == "step" else pyrift.clip_gradient_norm(parameters, 1)
    assert [list(parameter.gradient) for parameter in parameters] == [[left] * 2] * 2


@pytest.mark.parametrize("shift", [-3, 3, 3_000_003])
def test_a_copy_large_enough_for_threads_moves_every_byte(shift):
    size, memory = 3_000_001, np.random.default_rng(0).integers(0, 256, 6_000_010, np.uint8)
    expected = memory.copy()
    expected[3 + shift : 3 + shift + size] = memory[3 : 3 + size]
    source = ffi.from_buffer(memory) + 3
    assert lib.rt_copy((0, 0), ffi.NULL, source + shift, source, size) == 0
    assert np.array_equal(memory, expected)
