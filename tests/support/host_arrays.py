"""What must hold of any library's host arrays. A `form` makes one from a NumPy array."""

import gc
import weakref

import numpy as np
import pytest

import pyrift
from pyrift import SGD, InvalidArgumentError, Parameter

GRADIENT = np.float32([[1, 2, 3], [4, 5, 6]])


def check_borrowed(form, order):
    value, gradient = np.zeros((2, 3), np.float32, order), GRADIENT.copy(order)
    SGD([Parameter(form(value), form(gradient))], learning_rate=1).step()
    assert (value == -GRADIENT).all() and not gradient.any()


def check_passed_as_a_gradient(form):
    value, gradient = np.zeros((2, 3), np.float32), form(GRADIENT.copy())
    SGD([value], learning_rate=1).step([gradient])
    assert (value == -GRADIENT).all()
    assert pyrift.global_gradient_norm([gradient]) == 91**0.5
    accumulator = pyrift.GradientAccumulator([value])
    accumulator.add([gradient])
    assert (accumulator.mean()["0"] == GRADIENT).all()


def check_bound_and_clipped(form):
    parameter = Parameter(np.zeros((2, 3), np.float32), form(GRADIENT.copy()))
    optimizer = SGD([parameter], learning_rate=1)
    pyrift.clip_gradient_value([parameter], 4)
    optimizer.step()
    assert optimizer.step().gradient_norm == 0
    assert (parameter.value == -GRADIENT.clip(max=4)).all()


def check_never_written(form):
    array = form(GRADIENT.copy())
    for call in (
        lambda: SGD({"w": array}),
        lambda: SGD({"w": Parameter(GRADIENT.copy(), array)}),
        lambda: pyrift.clip_gradient_norm({"w": array}, 1),
        lambda: pyrift.clip_gradient_value({"w": array}, 1),
    ):
        with pytest.raises(InvalidArgumentError, match="'w' is read-only"):
            call()


def check_refused_as_a_value(form, cause):
    with pytest.raises(InvalidArgumentError, match=f"'w'.*{cause}"):
        SGD({"w": form(GRADIENT.copy())})


def check_held_while_needed(form, closes):
    arrays = [np.ones(3) for _ in range(4)]
    value, gradient, next_gradient, passed = map(weakref.ref, arrays)
    parameter = Parameter(form(arrays[0]), form(arrays[1]))
    optimizer = SGD([parameter])
    parameter.gradient = form(arrays[2])
    optimizer.step([form(arrays[3])])
    del arrays, parameter
    assert gradient() is None and passed() is None
    assert value() is not None and next_gradient() is not None
    if closes:
        optimizer.close()
    else:
        del optimizer
        gc.collect()
    assert value() is None and next_gradient() is None


def check_a_class_is_refused_as_a_gradient(kind):
    for use in (
        pyrift.Adam([np.ones(1)]).step,
        pyrift.global_gradient_norm,
        pyrift.GradientAccumulator([np.ones(1)]).add,
        lambda gradients: SGD([Parameter(np.ones(1), *gradients)]),
    ):
        with pytest.raises(InvalidArgumentError, match=f"gradient of '0'.*class {kind.__name__}"):
            use([kind])
