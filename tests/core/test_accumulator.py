"""The accumulator uses a mean's memory again only when the caller can no longer tell."""

import numpy as np
import pytest

import pyrift


def mean_of(accumulator, *numbers):
    for number in numbers:
        accumulator.add([np.full((2, 2), number), np.full(3, -number)])
    return accumulator.mean()


@pytest.fixture
def accumulator():
    return pyrift.GradientAccumulator([np.zeros((2, 2)), np.zeros(3)])


@pytest.mark.parametrize("hold", [lambda a: a, lambda a: a[1:], memoryview, np.from_dlpack])
def test_a_mean_that_is_held_keeps_its_numbers(accumulator, hold):
    held = hold(mean_of(accumulator, 1.0, 3.0)["0"])
    assert (mean_of(accumulator, 5.0)["0"] == 5).all()
    assert (np.asarray(held) == 2).all()


def test_a_mean_that_was_let_go_is_used_again_and_starts_afresh(accumulator):
    means = mean_of(accumulator, np.nan)
    address = means["0"].ctypes.data
    del means
    _rival = np.empty((2, 2))  # which would get the memory if it had been freed
    accumulator.add([np.ones((2, 2)), None])
    means = mean_of(accumulator, 3.0)
    assert means["0"].ctypes.data == address
    assert (means["0"].tolist(), means["1"].tolist()) == ([[2, 2], [2, 2]], [-1.5] * 3)


def test_a_mean_that_is_used_again_starts_at_zero_after_an_empty_batch(accumulator):
    mean_of(accumulator, 100.0)
    accumulator.add({})
    assert mean_of(accumulator, 1.0)["1"].tolist() == [-0.5] * 3


@pytest.mark.parametrize("spoil", [lambda a: a.resize(4), lambda a: a.setflags(write=False)])
def test_a_mean_that_was_changed_in_place_is_not(accumulator, spoil):
    spoil(mean_of(accumulator, 1.0)["0"])
    assert mean_of(accumulator, 2.0)["0"].tolist() == [[2, 2], [2, 2]]
