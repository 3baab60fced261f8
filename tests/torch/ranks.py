"""What each of two ranks does. Every scenario compares itself with a run in a single process."""

import copy
import math
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import pyrift
import pyrift.torch
from pyrift.torch._state.bound import BoundState
from tests.torch.rank_group import joined
from tests.torch.twins import assert_near, assert_same, randn

LIMIT = 0.05
OPTIONS = {"lr": 0.01, "eps": 1e-3, "max_grad_norm": LIMIT}  # with this eps, the clip scale shows


def network():
    """The last layer's one row leaves the second rank an empty shard."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))


def backward(model, step, part=slice(None)):
    model.zero_grad()
    inputs = randn((8, 4), step)[part].to(next(model.parameters()).dtype)
    (model(inputs) - inputs[:, :1]).square().mean().backward()


def own_half():
    return slice(dist.get_rank(), None, 2)


def single_process_run(steps):
    """The model that torch's AdamW and clipping leave, and the norms on the way."""
    model, norms = network().double(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, foreach=False)
    for step in range(steps):
        backward(model, step)
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT).item())
        optimizer.step()
    assert min(norms) > LIMIT
    return model, norms


def whole(model):
    values = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [value.detach().clone() for value in values]


def assert_matches_single_process(model, steps):
    for ours, theirs in zip(whole(model), single_process_run(steps)[0].parameters(), strict=True):
        assert_near(ours, theirs)


def ddp():
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    return model, pyrift.torch.AdamW(model.parameters(), **OPTIONS)


def fsdp(shape=(2,), names=None):
    model, mesh = network(), init_device_mesh("cpu", shape, mesh_dim_names=names)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model, pyrift.torch.AdamW(model.parameters(), **OPTIONS)


def fsdp_with_replicas():
    return fsdp((2, 1), ("replicate", "shard"))


def zero():
    model = DistributedDataParallel(network())
    return model, ZeroRedundancyOptimizer(model.parameters(), pyrift.torch.AdamW, **OPTIONS)


def zero_through_a_subclass_and_a_factory():
    class Mine(ZeroRedundancyOptimizer):
        pass

    def make(groups):
        return pyrift.torch.AdamW(groups, **OPTIONS)

    model = DistributedDataParallel(network())
    return model, Mine(model.parameters(), make)


def inner(optimizer):
    return getattr(optimizer, "optim", optimizer)


def train(model, optimizer, steps):
    norms = single_process_run(steps.stop)[1]
    for step in steps:
        backward(model, step, own_half())
        optimizer.step()
        assert inner(optimizer).last_step.gradient_norm == pytest.approx(norms[step], rel=1e-5)
    assert_matches_single_process(model, steps.stop)


def a_local_gradient(optimizer):
    gradient = inner(optimizer).param_groups[0]["params"][0].grad
    return gradient.to_local() if isinstance(gradient, DTensor) else gradient


def check_scheme(make):
    model, optimizer = make()
    train(model, optimizer, range(3))
    before = whole(model)
    if make is ddp:  # its ranks have the same gradients, so the NaN has to precede their exchange
        model.zero_grad()
        (model(torch.ones(1, 4)).sum() * (math.nan if dist.get_rank() else 1)).backward()
    elif dist.get_rank() == 1:
        a_local_gradient(optimizer).fill_(math.nan)
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_same(whole(model), before)
    train(model, optimizer, range(3, 5))


def faults_on_one_rank(_):
    model, optimizer = fsdp()
    train(model, optimizer, range(2))
    optimizer.on_nonfinite, before, rank = "raise", whole(model), dist.get_rank()

    # The first rank needs a second round, which the one that cannot begin has to join.
    a_local_gradient(optimizer).fill_(1e25 if rank == 0 else 1)
    optimizer.param_groups[0]["eps"] = 0 if rank else 1e-3
    with pytest.raises(pyrift.RiftError, match="eps is 0" if rank else "another participant"):
        optimizer.step()
    optimizer.param_groups[0]["eps"], optimizer.max_grad_norm = 1e-3, None
    with pytest.raises(pyrift.NonFiniteError, match="another" if rank else "would overflow"):
        optimizer.step()
    assert_same(whole(model), before)
    optimizer.max_grad_norm = LIMIT
    train(model, optimizer, range(2, 4))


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


def a_frozen_stage(_):
    """torch steps an optimizer that has no state before it saves or loads, on that rank alone."""
    model, rank = network(), dist.get_rank()
    model.requires_grad_(rank == 0)
    optimizer = pyrift.torch.AdamW(model.parameters(), shard_group=dist.group.WORLD)
    for step in range(3):
        if rank == 0:
            backward(model, step)
        optimizer.step()
        saved = get_optimizer_state_dict(model, optimizer)
        assert bool(saved["state"]) == (rank == 0)
        assert optimizer.last_step.step == step + 1


def a_scaler_that_skips_on_one_rank(_):
    weight, scaler = torch.nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu")
    optimizer = pyrift.torch.SGD([weight], 1, shard_group=dist.group.WORLD)
    for factor in (1, math.inf if dist.get_rank() else 1, 1):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == -2


def a_spike_on_one_rank(_):
    """A gradient that first comes on one rank restarts the guard on both."""
    rank = dist.get_rank()
    weight, late, foreign = (torch.zeros(1) for _ in range(3))
    inner = pyrift.torch.SGD([weight, late], 1), torch.optim.SGD([foreign], 1)
    optimizer = pyrift.torch.Guarded(inner, shard_group=dist.group.WORLD)

    def step(size):
        weight.grad, foreign.grad = torch.ones(1), torch.full((1,), size if rank else 1.0)
        optimizer.step()

    for _ in range(20):
        step(1.0)
    with pytest.warns(RuntimeWarning, match="spike"):
        step(2e6)
    assert optimizer.last_step.clip_scale == pytest.approx(1e-6)
    assert foreign.item() == pytest.approx(-22 if rank else -20)
    late.grad = torch.full((1,), 1e3) if rank else None
    step(1.0)
    assert (optimizer.last_step.clip_scale, optimizer.spike_count) == (1, 1)
    before = foreign.clone()
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        step(math.nan)
    assert foreign == before


def shard_group(_):
    """As in a pipeline, each rank has its own parameters, and one has no gradient at first."""
    weight, rank = torch.zeros(1), dist.get_rank()
    optimizer = pyrift.torch.SGD([weight], 1, max_grad_norm=1, shard_group=dist.group.WORLD)
    weight.grad = None if rank else torch.tensor([3.0])
    optimizer.step()
    assert optimizer.last_step.gradient_norm == 3
    weight.grad = torch.tensor([3.0 + rank])
    optimizer.step()
    assert weight.item() == pytest.approx(-0.8 if rank else -1.6)
    assert copy.deepcopy(optimizer).shard_group is dist.group.WORLD


def flat_shards(_):
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        optimizer = pyrift.torch.AdamW(model.parameters(), **OPTIONS)
        with pytest.raises(pyrift.InvalidArgumentError, match="shard_group"):
            optimizer.step()
        optimizer.shard_group = dist.group.WORLD
        for step, norm in enumerate(single_process_run(3)[1]):
            backward(model, step, own_half())
            optimizer.step()
            assert optimizer.last_step.gradient_norm == pytest.approx(norm, rel=1e-5)


def zero_resumes(_):
    model, optimizer = zero()
    train(model, optimizer, range(2))
    optimizer.consolidate_state_dict()
    saved = [copy.deepcopy(optimizer.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    backward(model, 9, own_half())
    kept = copy.deepcopy(model.state_dict())
    optimizer.step()
    model.load_state_dict(kept)
    optimizer.load_state_dict(copy.deepcopy(saved[0]))
    train(model, optimizer, range(2, 4))

    model, optimizer = zero()
    model.load_state_dict(kept)
    optimizer.load_state_dict(saved[0])
    train(model, optimizer, range(2, 4))
    assert optimizer.optim.last_step.step == 4
    with mock.patch.object(BoundState, "_check_again", side_effect=AssertionError("read twice")):
        optimizer.step()


def load_checkpoint(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder / "checkpoint")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def checkpoint(folder):
    model, optimizer = fsdp()
    train(model, optimizer, range(3))
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "checkpoint")
    model, optimizer = fsdp()
    load_checkpoint(model, optimizer, folder)
    train(model, optimizer, range(3, 5))


def bfloat16_run(steps, is_sharded, load_from=None, **extras):
    """Both ranks take the whole batch, so that their mean is exactly one process's gradient."""
    model = network().bfloat16()
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = pyrift.torch.AdamW(model.parameters(), 1e-3, **extras)
    if load_from:
        load_checkpoint(model, optimizer, load_from)
    for step in steps:
        backward(model, step)
        optimizer.step()
    return model, optimizer


def bfloat16_shards(folder):
    alone = whole(bfloat16_run(range(12), is_sharded=False)[0])
    compact = {"state_precision": "bfloat16", "state_spill": folder}
    for name, extras in {"bfloat16": {}, "compact": compact}.items():
        unbroken = whole(bfloat16_run(range(12), True, **extras)[0])
        weights, state = get_state_dict(*bfloat16_run(range(5), True, **extras))
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / name / "checkpoint")
        assert_same(whole(bfloat16_run(range(5, 12), True, folder / name, **extras)[0]), unbroken)
        if not extras:
            assert_same(unbroken, alone)
    with pytest.raises(pyrift.InvalidArgumentError, match='"int8" cannot be resharded'):
        bfloat16_run(range(1), True, state_precision="int8")


def zero_with_int8_state(_):
    def run(steps, saved=(None, None)):
        model = network().bfloat16()
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), pyrift.torch.AdamW, state_precision="int8", **OPTIONS
        )
        for each, state in zip((model, optimizer), saved, strict=True):
            if state:
                each.load_state_dict(state)
        for step in steps:
            backward(model, step)
            optimizer.step()
        optimizer.consolidate_state_dict()
        saved = [model.state_dict(), optimizer.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
        return copy.deepcopy(saved)

    assert_same(run(range(3, 6), run(range(3)))[0], run(range(6))[0])


SCENARIOS = {
    make.__name__: lambda _, make=make: check_scheme(make)
    for make in (ddp, fsdp, fsdp_with_replicas, zero, zero_through_a_subclass_and_a_factory)
} | {
    each.__name__: each
    for each in (
        faults_on_one_rank,
        placements,
        gradients_in_other_placements,
        tensor_parallel,
        experts,
        a_frozen_stage,
        a_scaler_that_skips_on_one_rank,
        a_spike_on_one_rank,
        shard_group,
        flat_shards,
        zero_resumes,
        checkpoint,
        bfloat16_shards,
        zero_with_int8_state,
    )
}


def main(rank, folder):
    warnings.filterwarnings("error", "skipped a step")
    with joined(rank, folder):
        for name, scenario in SCENARIOS.items():
            scenario(folder)
            print(f"{name} passed", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
