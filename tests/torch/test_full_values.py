"""`full_values` gives a 16-bit model as training follows it."""

import copy

import pytest
import torch
from torch import nn

import pyrift.torch
from tests.torch.twins import SHAPES, assert_same, randn, reversed_axes, with_gaps


def at_an_odd_address(tensor):
    if not (tensor.is_cpu and tensor.numel()):
        return tensor
    memory = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)


def train(optimizer, steps=5):
    values = [value for group in optimizer.param_groups for value in group["params"]]
    for step in range(steps):
        for value in values:  # bfloat16 and float16 both hold these gradients
            value.grad = (randn(value.shape, step) * 8).round().to(value)
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("layout", [torch.clone, reversed_axes, with_gaps, at_an_odd_address])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_they_follow_a_float32_run(place, dtype, layout):
    narrow = {str(shape): layout(randn(shape, 9).to(place, dtype)) for shape in SHAPES}
    wide = {name: value.float() for name, value in narrow.items()}
    optimizer = pyrift.torch.AdamW(narrow.items(), 1e-4)
    assert_same(optimizer.full_values(), wide)
    train(pyrift.torch.AdamW(wide.items(), 1e-4))
    assert_same(train(optimizer).full_values(), wide)

    resumed = pyrift.torch.AdamW(copy.deepcopy(narrow).items())
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(resumed.full_values(device="cpu"), {k: v.cpu() for k, v in wide.items()})


def test_an_int8_remainder_may_be_spilled(place, tmp_path):
    narrow = randn((4, 1024), 9).to(place, torch.bfloat16)
    wide, spill = narrow.float(), tmp_path if place == "cpu" else "host"
    optimizer = pyrift.torch.SGD([("w", narrow)], 1e-4, state_precision="int8", state_spill=spill)
    train(pyrift.torch.SGD([wide], 1e-4))
    torch.testing.assert_close(train(optimizer).full_values()["w"], wide, rtol=2**-12, atol=1e-6)


def network(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model.bfloat16().to(dtype)


def test_a_model_gives_its_whole_state_dict():
    """It has tied weights, buffers, a parameter that is not trained, and two optimizers."""

    def optimizer_of(model):
        first, second = [model[0].weight], model[1].parameters()
        return pyrift.torch.Guarded([pyrift.torch.AdamW(first), pyrift.torch.SGD(second)])

    narrow, wide = network(torch.bfloat16), network(torch.float32)
    train(optimizer_of(wide))
    found = train(optimizer_of(narrow)).full_values(narrow)
    assert_same(found, wide.state_dict())
    assert found["0.weight"] is found["2.weight"]
    assert not any(each.requires_grad for each in found.values())
    network(torch.float32).load_state_dict(found)


def test_wide_values_are_copied():
    values = {str(dtype): randn(3, 0, dtype) for dtype in (torch.float64, torch.complex64)}
    found = pyrift.torch.SGD(values.items()).full_values()
    assert_same(found, values)
    assert all(found[name].data_ptr() != values[name].data_ptr() for name in values)


def test_they_are_the_average_while_that_is_swapped_in():
    weight = randn(70, 0).bfloat16()
    optimizer = train(pyrift.torch.AdamW([("w", weight)], ema_decay=0.5))
    with optimizer.averaged_parameters():
        assert_same(optimizer.full_values()["w"], optimizer.state[weight]["ema"])
    assert not optimizer.full_values()["w"].equal(optimizer.state[weight]["ema"])
