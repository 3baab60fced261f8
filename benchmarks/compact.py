"""What goes with 16-bit values and int8 state: a step of shards, and the export to float32."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import HashStore  # type: ignore[attr-defined]
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.dlpack import from_dlpack

import pyrift.jax
import pyrift.torch
from harness import Bench, Contender, Result, check_agreement, check_same_course, race
from workloads import WORKLOADS, Shapes

RATE = 1e-3
# torchao compiles its step for each shape, so there is only one.
SHARDS: dict[str, Shapes] = {"16x1024x1024": [(1024, 1024)] * 16}


def int8_shards(bench: Bench, workload: str) -> Iterator[Result]:
    """One rank's step of float32 DTensors. Neither side clips, and only ours checks."""
    backend = "gloo" if bench.device == "cpu" else "nccl"
    dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh(bench.device, (1,))
    start, gradients = (bench.random(SHARDS[workload], seed) for seed in (1, 2))

    def spread() -> list[Any]:
        values = [distribute_tensor(each.clone(), mesh, [Shard(0)]) for each in start]
        for value, gradient in zip(values, gradients, strict=True):
            value.grad = distribute_tensor(gradient, mesh, [Shard(0)])
        return values

    ours, theirs = spread(), spread()
    torchao = importlib.import_module("torchao.optim")
    name, peer = "torch.AdamW, int8 state of DTensors", "torchao AdamW8bit"
    optimizers = {
        name: pyrift.torch.AdamW(ours, state_precision="int8"),
        peer: torchao.AdamW8bit(theirs),
    }
    times = race(bench, {key: Contender(each.step) for key, each in optimizers.items()})
    check_same_course([p.to_local() for p in ours], [p.to_local() for p in theirs], start)
    dist.destroy_process_group()
    yield Result(name, workload, times[name], peer, times[peer], 2)


def _other_exports(values: list[Tensor]) -> dict[str, Callable[[], Any]]:
    """`full_values` of NumPy's and JAX's copies of the values, after a step of each."""
    arrays, gradients = (
        [each.float().numpy().astype(jax.numpy.bfloat16) for each in tensors]
        for tensors in (values, [value.grad for value in values if value.grad is not None])
    )
    tree = pyrift.jax.SGD(jax.device_put(arrays), learning_rate=RATE)
    core = pyrift.SGD(arrays, learning_rate=RATE)
    tree.step(gradients)
    core.step(gradients)
    return {
        "full_values": lambda: core.full_values().values(),
        "jax full_values": lambda: jax.block_until_ready(tree.full_values()),
    }


def full_values(bench: Bench, workload: str) -> Iterator[Result]:
    """Against torch's operations on the bits."""
    values = [each.bfloat16() for each in bench.random(WORKLOADS[workload](), seed=1)]
    for value in values:
        value.grad = torch.randn_like(value)
    ours = _other_exports(values) if bench.device == "cpu" else {}
    optimizer = pyrift.torch.SGD(values, lr=RATE)
    optimizer.step()
    ours["torch full_values"] = lambda: optimizer.full_values().values()
    pairs = [(value, optimizer.state[value]["remainder"]) for value in values]

    def joined() -> list[Tensor]:
        return [v.float().view(torch.int32).add_(r).view(torch.float32) for v, r in pairs]

    for run in ours.values():
        check_agreement(list(map(from_dlpack, run())), joined(), 0)
    peer = "float() + remainder"
    times = race(bench, {key: Contender(run) for key, run in (ours | {peer: joined}).items()})
    for name in ours:
        yield Result(name, workload, times[name], peer, times[peer])
