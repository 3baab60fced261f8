"""Arguments so odd that even describing them can go wrong are refused by cause."""

import copy

import numpy as np
import pytest
import torch

import pyrift
import pyrift.torch
from pyrift import InvalidArgumentError, Parameter

UNPRINTABLE = 10**5000


def adam(**options):
    return pyrift.Adam([np.ones(1)], **options)


def torch_adam(**options):
    return pyrift.torch.Adam([torch.nn.Parameter(torch.ones(1))], **options)


@pytest.mark.parametrize(
    ("make", "option"),
    [
        *((adam, name) for name in ("epsilon", "page_size", "amsgrad", "validation")),
        *((adam, name) for name in ("state_spill", "stream", "maximum_gradient_norm")),
        *((torch_adam, name) for name in ("lr", "max_grad_norm", "state_precision")),
    ],
)
def test_an_option_of_thousands_of_digits(make, option):
    with pytest.raises(InvalidArgumentError, match=option):
        make(**{option: UNPRINTABLE})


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
    for make in (adam, torch_adam):
        with pytest.raises(InvalidArgumentError, match="surrogate"):
            make(state_spill=path)


@pytest.mark.parametrize("kind", [np.ndarray, torch.Tensor, float])
def test_a_class_as_a_gradient(kind):
    for use in (
        adam().step,
        pyrift.global_gradient_norm,
        pyrift.GradientAccumulator([np.ones(1)]).add,
        lambda gradients: pyrift.SGD([Parameter(np.ones(1), *gradients)]),
    ):
        with pytest.raises(InvalidArgumentError, match=f"gradient of '0'.*class {kind.__name__}"):
            use([kind])


@pytest.mark.parametrize("options", [{"requires_grad": True}, {"dtype": torch.bfloat16}], ids=str)
def test_a_list_that_numpy_cannot_read(options):
    listed = [torch.ones((), **options)]
    with pytest.raises(InvalidArgumentError, match="targets cannot be used"):
        pyrift.losses.mse([1.0], listed)
    with pytest.raises(InvalidArgumentError, match="gradient of '0' cannot be used"):
        adam().step([listed])


def test_a_copy_of_a_group_is_the_same_group():
    optimizer = adam()
    copy.copy(optimizer.groups[0]).beta1 = 0.5
    assert optimizer.groups[0].beta1 == 0.5
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(optimizer.groups[0])
