"""Arguments from torch, or to the drop-in, so odd that even describing them can go wrong."""

import numpy as np
import pytest
import torch

import pyrift
import pyrift.torch
from pyrift import InvalidArgumentError
from tests.support.host_arrays import check_a_class_is_refused_as_a_gradient


def torch_adam(**options):
    return pyrift.torch.Adam([torch.nn.Parameter(torch.ones(1))], **options)


@pytest.mark.parametrize("option", ["lr", "max_grad_norm", "state_precision"])
def test_an_option_of_thousands_of_digits(option):
    with pytest.raises(InvalidArgumentError, match=option):
        torch_adam(**{option: 10**5000})


def test_a_path_that_no_file_can_have(tmp_path):
    with pytest.raises(InvalidArgumentError, match="surrogate"):
        torch_adam(state_spill=tmp_path / "\ud800")


def test_the_tensor_class_as_a_gradient():
    check_a_class_is_refused_as_a_gradient(torch.Tensor)


@pytest.mark.parametrize("options", [{"requires_grad": True}, {"dtype": torch.bfloat16}], ids=str)
def test_a_list_that_numpy_cannot_read(options):
    listed = [torch.ones((), **options)]
    with pytest.raises(InvalidArgumentError, match="targets cannot be used"):
        pyrift.losses.mse([1.0], listed)
    with pytest.raises(InvalidArgumentError, match="gradient of '0' cannot be used"):
        pyrift.Adam([np.ones(1)]).step([listed])


def test_a_list_of_tensors_that_require_gradients():
    optimizer = pyrift.SGD([np.ones(2)], momentum=0.9)
    with pytest.raises(InvalidArgumentError, match="gradient of '0'"):
        optimizer.step([[torch.ones((), requires_grad=True)] * 2])
