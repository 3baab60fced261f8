"""Tensors as users bring them, and memory that moves between steps."""

import copy
import gc
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import pyrift
import pyrift.torch
from tests.torch.twins import Twins, assert_same, randn, reversed_axes, with_gaps


def offset(tensor):
    return torch.cat([tensor.new_zeros(3), tensor.flatten()])[3:].view(tensor.shape)


LAYOUTS = [torch.clone, reversed_axes, with_gaps, offset, torch._neg_view]


def broadcast(tensor):
    return tensor.sum().expand(tensor.shape)


@pytest.mark.parametrize("value_layout", LAYOUTS)
def test_any_layout_of_value_meets_any_layout_of_gradient(place, value_layout):
    shapes = (4, 4), (2, 3, 1, 5), (7,), ()
    values = [value_layout(randn(shape, 0).to(place)) for shape in shapes]
    twins = Twins(place, values=values, max_grad_norm=1)
    for layout in [*LAYOUTS, broadcast, torch.clone]:
        twins.train(2, shape_gradient=layout)


def test_nothing_is_written_between_the_elements_of_a_view(place):
    memory = torch.zeros(4, device=place)
    view = memory[::2]
    view.grad = torch.ones(2, device=place)
    pyrift.torch.SGD([view], lr=1).step()
    assert memory.tolist() == [-1, 0, -1, 0]


def test_unaligned_and_conjugated_tensors():
    def unaligned(tensor):
        memory = bytearray(tensor.nbytes + 1)
        return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).copy_(tensor)

    Twins("cpu", values=[unaligned(randn(5, 0))]).train().train(shape_gradient=unaligned)
    values = [randn(5, 0, torch.complex64)]
    Twins("cpu", values=values).train().train(shape_gradient=torch.conj)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_gradients_of_another_type(place, dtype):
    twins = Twins(place).train(1)
    for parameter in twins.own:
        parameter.grad_dtype = None
    twins.train(shape_gradient=lambda gradient: gradient.to(dtype)).train(1)


def test_gradients_may_share_memory(place):
    twins = Twins(place, values=[randn(6, seed).to(place) for seed in range(2)]).train(1)
    twins.own[1].grad, twins.other[1].grad = twins.own[0].grad, twins.other[0].grad
    twins.step()


def test_sparse_gradients_are_for_sgd(place):
    values = [randn((6, 2), 0).to(place)]
    twins = Twins(place, "SGD", {"lr": 0.1, "momentum": 0.9}, values)
    twins.train(1).train(shape_gradient=torch.Tensor.to_sparse).train(1)
    with pytest.raises(RuntimeError, match="sparse"):
        Twins(place, values=values).train(1).train(shape_gradient=torch.Tensor.to_sparse)


@pytest.mark.parametrize("layout", [torch.clone, reversed_axes, with_gaps])
def test_values_may_move_under_the_same_parameter(place, layout):
    twins = Twins(place).train()
    for _ in range(2):
        old = [parameter.data for parameter in twins.own]
        before = copy.deepcopy(old)
        for parameter in twins.own:
            parameter.data = layout(parameter.data.clone())
        twins.train(2)
        assert_same(old, before)


def test_a_value_may_be_transposed_at_the_same_address(place):
    twins = Twins(place, values=[randn((4, 4), 0).to(place)]).train()
    twins.own[0].data = twins.own[0].data.t()
    twins.other[0].data = twins.other[0].data.t().contiguous()
    twins.train()


def test_a_model_may_change_type_and_device_in_mid_run(place):
    twins = Twins("cpu").train()
    for parameter in twins.own:
        parameter.grad = None
        parameter.data = parameter.data.to(place, torch.float64)
    twins.train()
    assert twins.ours.state[twins.own[0]]["exp_avg"].dtype == torch.float64


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(3, 4, 3)
        self.encoder, self.decoder = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.decoder.weight = self.encoder.weight

    def forward(self, images):
        return self.decoder(self.encoder(self.convolution(images).mean((2, 3))).tanh())


def test_a_channels_last_model_with_tied_weights_trains_as_under_torch(place):
    torch.manual_seed(0)
    ours = Network().to(place, torch.float64, memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    optimizers = (
        pyrift.torch.AdamW(ours.named_parameters(), 0.01),
        torch.optim.AdamW(theirs.named_parameters(), 0.01, foreach=False),
    )
    for seed in range(5):
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad(set_to_none=seed != 2)
            model(randn((2, 3, 6, 6), seed).to(place, torch.float64)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-10, atol=1e-12)


def test_autograd_learns_of_the_write(place):
    twins = Twins(place).train(1)
    stale, still_good = (twins.own[index].square().sum() for index in (0, 4))
    twins.train(1, absent=[4])
    still_good.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def set_data(tensor, data):
    tensor.data = data


def free(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda p: free(p), "value of 'b' has no memory"),
        (lambda p: free(p.grad), "gradient of 'b' has no memory"),
        (lambda p: set_data(p.grad, p.grad[:3]), r"gradient of 'b' has shape \(3,\)"),
        (lambda p: set_data(p, p.data[:3]), r"of 'b' has shape \(6,\), not \(3,\)"),
        (lambda p: set_data(p, p.data.int()), "value of 'b' is torch.int32"),
        (lambda p: set_data(p, p.data.to(torch.float8_e5m2)), "value of 'b' is torch.float8"),
        (lambda p: set_data(p, broadcast(p.data)), "value of 'b' is broadcast"),
        (lambda p: set_data(p.grad, p.data), "share memory"),
    ],
)
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_refusal_comes_before_any_group_changes(place, spoil, words, earlier_steps):
    a, b = (offset(torch.ones(6, device=place)).detach() for _ in range(2))
    a.grad, b.grad = offset(a).detach(), offset(b).detach()
    optimizer = pyrift.torch.Adam([{"params": [("a", a)]}, {"params": [("b", b)]}])
    for _ in range(earlier_steps):
        optimizer.step()
    before = copy.deepcopy([a, optimizer.state_dict()["state"]])
    spoil(b)
    with pytest.raises(pyrift.InvalidArgumentError, match=words):
        optimizer.step()
    assert_same([a, optimizer.state_dict()["state"]], before)


def test_a_meta_parameter_is_refused():
    weight = torch.ones(2, device="meta")
    weight.grad = torch.ones_like(weight)
    with pytest.raises(pyrift.InvalidArgumentError, match="no memory"):
        pyrift.torch.SGD([weight]).step()


def test_frozen_parameters_of_any_kind_are_left_alone(place):
    frozen = [torch.ones(2, dtype=torch.uint8), torch.ones(2).half(), torch.ones(2, device="meta")]
    Twins(place, group=lambda parameters: frozen + parameters).train()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("part", [slice(None), slice(None, None, 2)])
def test_memory_cannot_be_stepped_twice(place, part):
    weight = torch.ones(4, device=place)
    with pytest.raises(pyrift.InvalidArgumentError, match="listed twice"):
        pyrift.torch.SGD([weight, weight])
    alias = weight[part]
    weight.grad, alias.grad = torch.ones_like(weight), torch.ones_like(alias)
    with pytest.raises(pyrift.InvalidArgumentError, match=r"'[ab]' and .*'[ab]' share memory"):
        pyrift.torch.SGD([("a", weight), ("b", alias)]).step()
    assert weight.eq(1).all()


def test_memory_that_the_caller_lets_go_is_freed(place):
    twins = Twins(place).train()
    parameter, state = twins.own[0], twins.ours.state[twins.own[0]]
    held = [
        StorageWeakRef(tensor.untyped_storage())
        for tensor in (parameter, parameter.grad, state["exp_avg"])
    ]
    parameter.data, parameter.grad = parameter.data.clone(), None
    state["exp_avg"] = state["exp_avg"].clone()
    assert all(storage.expired() for storage in held)
    twins.train()

    optimizer = weakref.ref(twins.ours)
    gc.collect()
    del twins
    assert optimizer() is None
