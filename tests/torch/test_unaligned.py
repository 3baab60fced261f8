"""Values at odd addresses, as `from_pretrained` maps those of some files."""

import math

import pytest
import torch

import pyrift
import pyrift.torch
from tests.torch.twins import assert_same, randn, snapshot

SIZE = 70_003  # more than one tile


def at_odd_address(tensor):
    odd = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    return odd.copy_(tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("eps", [1e-8, 1e-40], ids=["fast", "in double"])
def test_they_step_in_place_as_aligned_ones_do(dtype, precision, eps):
    runs = []
    for place in (torch.clone, at_odd_address):
        weight = place(randn(SIZE, 0).to(dtype))
        optimizer = pyrift.torch.AdamW(
            [weight], eps=eps, state_precision=precision, validation="full"
        )
        for seed in range(3):
            weight.grad = randn(SIZE, seed).to(dtype)
            optimizer.step()
        assert optimizer._plan.parts[0]._with_stand_ins == []
        runs.append(snapshot(optimizer))
    assert_same(*runs)


@pytest.mark.parametrize("element", [5, 9000, SIZE - 1])
@pytest.mark.parametrize(("value", "words"), [(math.nan, "is nan"), (-3e38, "would overflow")])
def test_a_bad_element_is_found(element, value, words):
    weight = at_odd_address(torch.zeros(SIZE))
    weight[element], weight.grad = value, torch.ones(SIZE)
    before = weight.clone()
    with pytest.raises(pyrift.NonFiniteError, match=f"element {element} .* {words}"):
        pyrift.torch.SGD([weight], 1e38, validation="full", on_nonfinite="raise").step()
    assert_same(weight, before)
