"""What goes with 16-bit values and int8 state: a step of shards, and the export to float32."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import HashStore  # type: ignore[attr-defined]
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import pyrift.torch
from harness import Bench, Contender, Result, check_agreement, check_same_course, race
from workloads import WORKLOADS, Shapes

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


def full_values(bench: Bench, workload: str) -> Iterator[Result]:
    """Against torch's operations on the bits, and its plain cast, which loses the remainders."""
    values = [each.bfloat16() for each in bench.random(WORKLOADS[workload](), seed=1)]
    for value in values:
        value.grad = torch.randn_like(value)
    optimizer = pyrift.torch.SGD(values)
    optimizer.step()
    remainders = [optimizer.state[value]["remainder"] for value in values]

    def join(value: Tensor, remainder: Tensor) -> Tensor:
        return value.float().view(torch.int32).add_(remainder).view(torch.float32)

    def each_of(function: Any, *lists: list[Tensor]) -> list[Tensor]:
        return list(map(function, *lists))

    joined = partial(each_of, join, values, remainders)
    check_agreement(list(optimizer.full_values().values()), joined(), 0)
    name = "torch full_values"
    peers = {"float() + remainder": joined, "float() alone": partial(each_of, Tensor.float, values)}
    runs: dict[str, Callable[[], object]] = {name: optimizer.full_values, **peers}
    times = race(bench, {key: Contender(run) for key, run in runs.items()})
    for peer, target in zip(peers, (1, 0.75), strict=True):  # the cast moves 6 bytes of our 8
        yield Result(name, workload, times[name], peer, times[peer], target)
