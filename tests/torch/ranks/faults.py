"""What goes wrong on one rank has the same outcome on both."""

import math

import pytest
import torch
import torch.distributed as dist

import pyrift
import pyrift.torch
from tests.torch.ranks import scenario
from tests.torch.ranks.runs import LIMIT, a_local_gradient, fsdp, train, whole
from tests.torch.twins import assert_same


@scenario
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


@scenario
def a_scaler_that_skips_on_one_rank(_):
    weight, scaler = torch.nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu")
    optimizer = pyrift.torch.SGD([weight], 1, shard_group=dist.group.WORLD)
    for factor in (1, math.inf if dist.get_rank() else 1, 1):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == -2


@scenario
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
