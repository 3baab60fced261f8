"""Arguments so odd that even describing them can go wrong are refused by cause."""

import copy

import numpy as np
import pytest

import pyrift
from pyrift import InvalidArgumentError
from tests.support.host_arrays import check_a_class_is_refused_as_a_gradient

UNPRINTABLE = 10**5000


def adam(**options):
    return pyrift.Adam([np.ones(1)], **options)


@pytest.mark.parametrize(
    "option",
    [
        "epsilon",
        "page_size",
        "amsgrad",
        "validation",
        "state_spill",
        "stream",
        "maximum_gradient_norm",
    ],
)
def test_an_option_of_thousands_of_digits(option):
    with pytest.raises(InvalidArgumentError, match=option):
        adam(**{option: UNPRINTABLE})


@pytest.mark.parametrize(
    "call",
    [
        lambda number: pyrift.Adam({number: np.ones(1)}),
        lambda number: adam().step({number: np.ones(1)}),
        lambda number: adam().load_state({"step": number}),
        lambda number: pyrift.save_checkpoint(number, [np.ones(1)]),
        lambda number: pyrift.losses.huber([1.0], [1.0], delta=[number]),
        pyrift.set_thread_count,
    ],
)
def test_another_argument_of_thousands_of_digits(call):
    with pytest.raises(InvalidArgumentError, match="too long to print"):
        call(UNPRINTABLE)


def test_a_path_that_no_file_can_have(tmp_path):
    path = tmp_path / "\ud800"
    for use in (pyrift.save_checkpoint, pyrift.load_checkpoint):
        with pytest.raises(InvalidArgumentError, match="surrogate"):
            use(path, [np.ones(1)])
    with pytest.raises(InvalidArgumentError, match="surrogate"):
        adam(state_spill=path)


@pytest.mark.parametrize("kind", [np.ndarray, float])
def test_a_class_as_a_gradient(kind):
    check_a_class_is_refused_as_a_gradient(kind)


def test_a_copy_of_a_group_is_the_same_group():
    optimizer = adam()
    copy.copy(optimizer.groups[0]).beta1 = 0.5
    assert optimizer.groups[0].beta1 == 0.5
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(optimizer.groups[0])
