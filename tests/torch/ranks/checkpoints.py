"""Runs that are saved and resumed. tests/torch/resuming.py tries every route."""

import copy
from unittest import mock

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import pyrift
import pyrift.torch
from pyrift.torch._state.bound import BoundState
from tests.torch.ranks import scenario
from tests.torch.ranks.runs import (
    OPTIONS,
    backward,
    fsdp,
    network,
    own_half,
    train,
    whole,
    zero,
)
from tests.torch.twins import assert_same


@scenario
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


@scenario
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


@scenario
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


@scenario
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
