"""Each way of spreading a model over ranks trains as a single process does."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import pyrift
import pyrift.torch
from tests.torch.ranks import SCENARIOS, scenario
from tests.torch.ranks.runs import (
    OPTIONS,
    a_local_gradient,
    backward,
    ddp,
    fsdp,
    network,
    own_half,
    single_process_run,
    train,
    whole,
    zero,
)
from tests.torch.twins import assert_same


def fsdp_with_replicas():
    return fsdp((2, 1), ("replicate", "shard"))


def zero_through_a_subclass_and_a_factory():
    class Mine(ZeroRedundancyOptimizer):
        pass

    def make(groups):
        return pyrift.torch.AdamW(groups, **OPTIONS)

    model = DistributedDataParallel(network())
    return model, Mine(model.parameters(), make)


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


for make in (ddp, fsdp, fsdp_with_replicas, zero, zero_through_a_subclass_and_a_factory):
    SCENARIOS[make.__name__] = lambda _, make=make: check_scheme(make)


@scenario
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


@scenario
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


@scenario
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
