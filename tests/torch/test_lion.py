"""The drop-in's Lion beside lion-pytorch's, in float64."""

import inspect

import pytest
import torch

import pyrift.torch
from tests.torch.twins import SHAPES, Twins, randn, through_a_file

lion_pytorch = pytest.importorskip("lion_pytorch")

OPTIONS = {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.2}


def lions(place, dtype=torch.float32, **extras):
    values = [randn(shape, seed).to(place, dtype) for seed, shape in enumerate(SHAPES)]
    twins = Twins(place, values=values)
    twins.ours = pyrift.torch.Lion(twins.own, **OPTIONS, **extras)
    twins.theirs = lion_pytorch.Lion(twins.other, **OPTIONS)
    return twins


def test_the_first_arguments_are_the_same():
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(each.Lion).parameters.values()][:4]
        for each in (pyrift.torch, lion_pytorch)
    )
    assert ours == theirs


@pytest.mark.parametrize("extras", [{}, {"max_grad_norm": 1}])
def test_steps_and_state_go_both_ways(place, extras):
    twins = lions(place, **extras).train(2, absent=[3]).train()
    ours, theirs = (through_a_file(optimizer.state_dict()) for optimizer, _ in twins.sides)
    twins.ours = pyrift.torch.Lion(twins.own, **extras)
    twins.theirs = lion_pytorch.Lion(twins.other)
    twins.ours.load_state_dict(theirs)
    twins.theirs.load_state_dict(ours)
    twins.train()


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_values_follow_it(place, dtype, precision):
    """The gradients keep their signs, so no rounding of the state can turn an update round."""
    twins = lions(place, dtype, state_precision=precision)
    for _ in range(5):
        twins.fill(shape_gradient=lambda gradient: gradient.abs() + 1)
        twins.ours.step()
        twins.theirs.step()
    for own, other in zip(twins.own, twins.other, strict=True):
        torch.testing.assert_close(own.cpu(), other.to(dtype), rtol=2**-7, atol=2**-12)


@pytest.mark.parametrize("options", [{"lr": -1}, {"betas": (0.9, 1.5)}, {"weight_decay": -1}])
def test_options_out_of_range_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("s")):
        pyrift.torch.Lion([torch.ones(1)], **options)
