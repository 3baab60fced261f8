"""Adafactor is right wherever parameters stay whole, and refuses shards."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import pyrift
import pyrift.torch
from tests.torch.ranks import scenario
from tests.torch.ranks.runs import LIMIT, backward, network, own_half, whole


def assert_trains_as_one_process(model, optimizer):
    alone = network()
    theirs = torch.optim.Adafactor(alone.parameters())
    for step in range(3):
        backward(model, step, own_half()), backward(alone, step)
        torch.nn.utils.clip_grad_norm_(alone.parameters(), LIMIT)
        optimizer.step(), theirs.step()
    torch.testing.assert_close(whole(model), whole(alone))


def sharded(*shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    return fully_shard(network(), mesh=mesh)


@scenario
def adafactor_on_whole_parameters(_):
    for model in (DistributedDataParallel(network()), sharded(2, 1)):
        optimizer = pyrift.torch.Adafactor(model.parameters(), max_grad_norm=LIMIT)
        assert_trains_as_one_process(model, optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
    model = DistributedDataParallel(network())
    zero = ZeroRedundancyOptimizer(model.parameters(), pyrift.torch.Adafactor, max_grad_norm=LIMIT)
    assert_trains_as_one_process(model, zero)


@scenario
def adafactor_refuses_shards(_):
    cpu = torch.device("cpu")
    flat = FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=True)
    refusal = pytest.raises(
        pyrift.InvalidArgumentError, match=r"sharded or flattened.*Keep it whole"
    )
    for model in (sharded(1, 2), flat):
        with refusal:
            pyrift.torch.Adafactor(model.parameters())
    model = sharded(1, 2)
    late = pyrift.torch.Adafactor([torch.ones(1, requires_grad=True)])
    late.add_param_group({"params": list(model.parameters())})
    backward(model, 0, own_half())
    with refusal:
        late.step()
