"""DTensors in every placement count once in the norm, and are stepped as torch steps them."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pyrift
import pyrift.torch
from tests.torch.ranks import scenario
from tests.torch.ranks.runs import LIMIT, OPTIONS, whole
from tests.torch.twins import assert_near, randn


@scenario
def placements(_):
    """Sharded, replicated and plain parameters each count once, as do those of a smaller mesh."""
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("outer", "inner"))
    spreads = [
        lambda each: distribute_tensor(each, mesh, [Shard(1), Replicate()]),
        lambda each: distribute_tensor(each, mesh, [Replicate(), Shard(0)]),
        lambda each: distribute_tensor(each, mesh["inner"], [Shard(0)]),
        torch.clone,
    ]
    weights = [torch.nn.Parameter(spread(torch.zeros(3, 3))) for spread in spreads]
    for weight, spread in zip(weights, spreads, strict=True):
        weight.grad = spread(torch.ones(3, 3))
    optimizer = pyrift.torch.SGD(weights, 1, momentum=0.5, max_grad_norm=3)
    optimizer.step()
    assert optimizer.last_step == (1, 6, 0.5, False)
    optimizer.state[weights[0]]["momentum_buffer"].mul_(4)
    optimizer.step()
    assert weights[0].full_tensor().eq(-2).all()
    assert weights[1].full_tensor().eq(-1.25).all()


@scenario
def gradients_in_other_placements(_):
    """The second rank's shard of the last value is empty, which must not reorder the exchanges."""
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()

    def spread(tensor, placement):
        if placement.is_partial():
            share = 0.25 + rank / 2 if placement.reduce_op == "sum" else 0.5 + rank
            return DTensor.from_local(tensor * share, mesh, [placement])
        return distribute_tensor(tensor, mesh, [placement])

    cases = [
        (shape, of_value, of_gradient)
        for shape in ((3, 5), (1, 2))
        for of_value in (Shard(0), Shard(1), Replicate())
        for of_gradient in (Shard(0), Shard(1), Replicate(), Partial(), Partial("avg"))
    ]
    plain = [torch.nn.Parameter(randn(shape, 0).double()) for shape, _, _ in cases]
    own = [torch.nn.Parameter(spread(randn(shape, 0), placement)) for shape, placement, _ in cases]
    ours, theirs = pyrift.torch.AdamW(own, **OPTIONS), torch.optim.AdamW(plain, 0.01, eps=1e-3)
    for step in range(3):
        for index, (shape, _, placement) in enumerate(cases):
            plain[index].grad = randn(shape, 100 * step + index).double()
            own[index].grad = spread(plain[index].grad.float(), placement)
        if step == 2 and rank == 0:
            ours.spike_factor = 30  # so that only this rank binds anew
        norm = torch.nn.utils.clip_grad_norm_(plain, LIMIT).item()
        ours.step()
        theirs.step()
        assert ours.last_step.gradient_norm == pytest.approx(norm, rel=1e-5)
    for mine, expected, (_, _, placement) in zip(own, plain, cases, strict=True):
        assert_near(mine.full_tensor(), expected)
        assert mine.grad.placements == (placement,)


@scenario
def tensor_parallel(_):
    """The embedding's weight is sharded, and its gradient comes replicated."""

    def run(package):
        torch.manual_seed(0)
        layers = nn.Embedding(6, 4), nn.LayerNorm(4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)
        model, lookup = nn.Sequential(*layers), RowwiseParallel(input_layouts=Replicate())
        plan = {"0": lookup, "2": ColwiseParallel(), "4": RowwiseParallel()}
        parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
        optimizer = package.AdamW(model.parameters(), 0.01, foreach=False)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.tensor([step, 4, 5])).square().sum().backward()
            optimizer.step()
        return whole(model)

    torch.testing.assert_close(run(pyrift.torch), run(torch.optim))


@scenario
def experts(_):
    """Each rank has an expert of its own, which looks like a replica until the gradients differ."""
    rank, whole_mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    own_mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("expert", "own"))["own"]
    for spread in (lambda each: distribute_tensor(each, own_mesh, [Shard(0)]), torch.clone):
        dense = torch.nn.Parameter(distribute_tensor(torch.zeros(2), whole_mesh, [Shard(0)]))
        dense.grad = distribute_tensor(torch.tensor([3.0, 4.0]), whole_mesh, [Shard(0)])
        expert = torch.nn.Parameter(spread(torch.zeros(1)))
        expert.grad = spread(torch.tensor([12.0 * rank]))
        optimizer = pyrift.torch.SGD([dense, expert], 1)
        with pytest.raises(pyrift.InvalidArgumentError, match="shard_group"):
            optimizer.step()
        assert not dense.full_tensor().any()
        expert.grad = spread(torch.tensor([12.0 + rank / 64]))  # as rounding could leave replicas
        optimizer.step()
        expert.grad, optimizer.shard_group = spread(torch.tensor([12.0 * rank])), dist.group.WORLD
        optimizer.step()
        assert optimizer.last_step.gradient_norm == pytest.approx(13)
