"""The kernels, with lanes in both orders and arrays that end at a guard page."""

import numpy as np
import pytest

import pyrift
from tests.backends.emulation.control import emulator
from tests.backends.emulation.runs import fetch, make_parameters, on_device, random_arrays, snapshot

SIZES = [1, 3, 4, 31, 256, 1023, 1025, 4096, 4097, 32_768, 40_003]
TENSORS = {f"{dtype}-{size}": (size, dtype) for dtype in ("float32", "float64") for size in SIZES}


@pytest.fixture(params=[1, -1], ids=["forwards", "backwards"])
def order(request):
    emulator.emulator_set_order(request.param)
    yield
    emulator.emulator_set_order(0)


def test_norm_matches_numpy(order):
    for name, array in random_arrays(0, TENSORS).items():
        norm = pyrift.global_gradient_norm(on_device({name: array}))
        assert norm == pytest.approx(np.linalg.norm(array.astype(np.float64)), rel=1e-12), name


def test_update_matches_numpy(order):
    parameters = make_parameters(tensors=TENSORS)
    with pyrift.SGD(parameters, learning_rate=0.5, momentum=0.9, validation="none") as optimizer:
        optimizer.step()
        state = optimizer.state()
    values, gradients = random_arrays(0, TENSORS), random_arrays(1, TENSORS)
    for name, parameter in parameters.items():
        np.testing.assert_array_equal(fetch(parameter.value), values[name] - gradients[name] / 2)
        np.testing.assert_array_equal(state[f"momentum_buffer.{name}"], gradients[name])
        assert not fetch(parameter.gradient).any()


@pytest.mark.parametrize("index", [0, 31, 32, 255, 256, 32_767, 32_768, 70_000])
@pytest.mark.parametrize(("number", "message"), [(np.nan, "nan"), (1e21, "overflow")])
def test_the_first_bad_element_is_named(order, index, number, message):
    parameters = make_parameters()
    with pyrift.Adam(parameters, maximum_gradient_norm=None) as optimizer:
        parameters["wide"].gradient[index:].set(number)
        with pytest.raises(pyrift.NonFiniteError, match=f"element {index} of .*'wide'.*{message}"):
            optimizer.step()


def test_the_order_of_lanes_changes_no_bit():
    results = []
    for order in (1, -1, 0):
        emulator.emulator_set_order(order)
        parameters = make_parameters(tensors=TENSORS)
        with pyrift.AdamW(parameters, amsgrad=True) as optimizer:
            results.append(
                (optimizer.step(), hash(tuple(snapshot(parameters, optimizer).values())))
            )
    assert results[0] == results[1] == results[2]
