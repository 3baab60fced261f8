"""A sharded 16-bit model in float32."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import pyrift.torch
from tests.torch.ranks import scenario
from tests.torch.ranks.runs import backward, network
from tests.torch.twins import assert_same


def trained(model, optimizer):
    for step in range(3):
        backward(model, step)
        optimizer.step()
    return optimizer


@scenario
def full_values_of_shards(_):
    alone, sharded = network().bfloat16(), network().bfloat16()
    fully_shard(sharded, mesh=init_device_mesh("cpu", (2,)))
    expected, found = (
        trained(model, pyrift.torch.AdamW(model.parameters())).full_values(model)
        for model in (alone, sharded)
    )
    assert not expected["0.weight"].equal(alone[0].weight.float())
    assert_same({name: each.full_tensor() for name, each in found.items()}, expected)


@scenario
def full_values_are_refused_where_a_rank_lacks_remainders(_):
    model = network().bfloat16()
    zero = trained(model, ZeroRedundancyOptimizer(model.parameters(), pyrift.torch.AdamW))
    with pytest.raises(pyrift.InvalidArgumentError, match="only its share"):
        zero.optim.full_values(model)

    model = FullyShardedDataParallel(network().bfloat16(), device_id=torch.device("cpu"))
    optimizer = pyrift.torch.AdamW(model.parameters(), shard_group=dist.group.WORLD)
    with pytest.raises(pyrift.InvalidArgumentError, match="without the model"):
        trained(model, optimizer).full_values(model)
