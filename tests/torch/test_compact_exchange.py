"""int8 state on its way through bfloat16 numbers, as a shard's is saved, and into torch's rules."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import pyrift.torch
from tests.torch.twins import RULES, assert_same, randn, through_a_file


@pytest.fixture
def mesh(place):
    kind = torch.device(place).type
    backend = "gloo" if kind == "cpu" else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(kind, (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_shard_resumes_exactly_at_every_magnitude(place, mesh, dtype):
    """Each row is a block. Their squares range from subnormal to huge, and span every grid."""
    spreads = torch.tensor([0.1, 2, 6, 20]).repeat(6)[:, None]
    middles = torch.tensor([-130, -75, -62, -20, 0, 40]).repeat_interleave(4)[:, None]
    magnitudes = 2 ** (middles + spreads * randn((24, 64), 0)).clamp(max=60)

    def spread(tensor):
        return distribute_tensor(tensor.to(place, dtype), mesh, [Shard(0)])

    def start(value):
        optimizer = pyrift.torch.Adam([value], amsgrad=True, state_precision="int8")
        return value, optimizer

    def train(value, optimizer, steps):
        for step in steps:
            value.grad = spread(randn((24, 64), step) * magnitudes)
            optimizer.step()
        tensors = [value, *optimizer.state_dict()["state"][0].values()]
        return [each.full_tensor() if each.dim() else each for each in tensors]

    old = start(spread(randn((24, 64), 9)))
    before = train(*old, range(3))
    new = start(old[0].clone())
    new[1].load_state_dict(old[1].state_dict())
    assert_same(train(*new, []), before)
    assert_same(train(*new, range(3, 6)), train(*old, range(3, 6)))


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize(("name", "options"), RULES)
def test_torchs_rules_go_on_from_compact_state_or_raise(name, options, precision):
    value = randn(70, 0)
    value.grad = randn(70, 1)
    ours = getattr(pyrift.torch, name)([value], **options, state_precision=precision)
    ours.step()
    ours.step()
    other = value.clone()
    other.grad = value.grad = randn(70, 2)
    theirs = getattr(torch.optim, name)([other])
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    if precision == "int8" and name != "SGD":
        with pytest.raises(KeyError):
            theirs.step()
        return
    theirs.step()
    ours.step()
    torch.testing.assert_close(other, value)
