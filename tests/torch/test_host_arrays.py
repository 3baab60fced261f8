"""torch's CPU tensors, given to pyrift's own optimizers."""

import pytest
import torch

import pyrift
from pyrift import SGD, InvalidArgumentError, Parameter
from tests.support import host_arrays

in_torch = torch.from_numpy


def in_torch_bfloat16(array):
    return in_torch(array).bfloat16()


@pytest.mark.parametrize("order", ["C", "F"])
def test_values_and_gradients_are_borrowed(order):
    host_arrays.check_borrowed(in_torch, order)


@pytest.mark.parametrize("form", [in_torch, in_torch_bfloat16])
def test_a_gradient_can_be_passed_or_bound_and_clipped(form):
    host_arrays.check_passed_as_a_gradient(form)
    host_arrays.check_bound_and_clipped(form)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (lambda array: in_torch(array).to_sparse(), "cannot be used"),
        (lambda array: in_torch(array).to("meta"), "no memory"),
        (lambda array: in_torch(array * 1j).conj().imag, "negated"),
    ],
)
def test_a_value_that_cannot_be_updated_in_place_is_refused(form, cause):
    host_arrays.check_refused_as_a_value(form, cause)


@pytest.mark.parametrize("closes", [True, False])
def test_tensors_are_held_for_as_long_as_they_are_needed(closes):
    host_arrays.check_held_while_needed(in_torch, closes)


def test_a_torch_module_trains_in_place():
    layer = torch.nn.Linear(3, 2)
    named, expected = dict(layer.named_parameters()), layer.weight.detach() - 4
    layer(torch.ones(4, 3)).sum().backward()
    with pytest.raises(InvalidArgumentError, match=r"pass its \.grad"):
        pyrift.clip_gradient_norm(named, 1)
    SGD(named, learning_rate=1).step({name: tensor.grad for name, tensor in named.items()})
    assert torch.equal(layer.weight, expected)


@pytest.mark.parametrize("moved", ["value", "gradient"])
@pytest.mark.parametrize("how", ["share_memory_", "data"])
def test_a_tensor_that_gets_other_memory_is_followed(moved, how):
    parameter = Parameter(torch.ones(1000), torch.ones(1000))
    optimizer = SGD([parameter], learning_rate=1)
    tensor = getattr(parameter, moved)
    if how == "data":
        tensor.data = tensor.clone()
    else:
        tensor.share_memory_()
    optimizer.step()
    assert not parameter.value.any()
    assert not parameter.gradient.any()


def test_a_tensor_whose_memory_was_freed_is_refused():
    value = torch.ones(1000)
    optimizer = SGD([value])
    value.untyped_storage().resize_(0)
    with pytest.raises(InvalidArgumentError, match="no memory"):
        optimizer.step([torch.ones(1000)])
