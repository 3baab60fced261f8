"""The fused head with its gradients, against torch's three ways, in time and in peak memory."""

import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from harness import Bench, Contender, Result, race, time_once
from memory import peak_growth
from pyrift.torch import functional as fused


class Head(NamedTuple):
    rows: int
    width: int
    classes: int
    dtype: torch.dtype = torch.float32
    ignores_half: bool = False


HEADS = {
    "gpt2": Head(2048, 768, 50257),
    "gpt2-half-ignored": Head(2048, 768, 50257, ignores_half=True),
    "gpt2-bfloat16": Head(2048, 768, 50257, torch.bfloat16),
    "llama-bfloat16": Head(4096, 2048, 128256, torch.bfloat16),
    "1000x576x49152": Head(1000, 576, 49152),
    "300x2048x32001": Head(300, 2048, 32001),
    "8192x256x5000": Head(8192, 256, 5000),
    "256x512x1000": Head(256, 512, 1000),
    "128x64x1000": Head(128, 64, 1000),
    "64x32x10": Head(64, 32, 10),
}
ON_CPU = [name for name in HEADS if name != "llama-bfloat16"]
# The peers of each head and the ratios to reach, where these are not just the eager pair and 1.
TARGETS = {
    "gpt2": {"torch": 1.7, "torch, in chunks": 2.3, "torch.compile": 1.0},
    "gpt2-half-ignored": {"torch": 3.0},
}
MOST_BEYOND_GRADIENTS = 128e6
NO_WAIT = "wait=False"


def eager_pair(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """16-bit logits are widened, as trainers do."""
    return functional.cross_entropy(functional.linear(input, weight).float(), target)


def in_chunks(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions()
    return functional.linear_cross_entropy(input, weight, target, options=options)


def loss_named(name: str) -> Callable[..., Tensor]:
    if name == "torch.compile":
        return torch.compile(eager_pair)
    losses: dict[str, Callable[..., Tensor]] = {"torch": eager_pair, "torch, in chunks": in_chunks}
    losses[NO_WAIT] = partial(fused.linear_cross_entropy, wait=False)
    return losses.get(name, fused.linear_cross_entropy)


def tensors_of(bench: Bench, head: Head) -> list[Tensor]:
    input, weight = bench.random([(head.rows, head.width), (head.classes, head.width)], seed=0)
    target = torch.randint(head.classes, (head.rows,), generator=torch.Generator().manual_seed(0))
    if head.ignores_half:
        target[torch.arange(head.rows) % 512 < 256] = -100
    trained = [x.to(head.dtype).requires_grad_() for x in (input, weight.mul_(head.width**-0.5))]
    return [*trained, target.to(bench.device)]


def step_of(name: str, tensors: list[Tensor]) -> Callable[[], Any]:
    """The loss is scaled, as it is under gradient accumulation."""
    loss = loss_named(name)
    return lambda: torch.autograd.grad(loss(*tensors) / 3, tensors[:2])


def fused_head(bench: Bench, workload: str) -> Iterator[Result]:
    head, targets = HEADS[workload], TARGETS.get(workload, {"torch": 1.0})
    names = ["pyrift", *targets]
    if bench.device != "cpu":  # the targets are for the CPU's products
        names, targets = ["pyrift", NO_WAIT, "torch"], {"torch": 1.0}
    tensors = tensors_of(bench, head)
    contenders = {name: Contender(step_of(name, tensors)) for name in names}
    ours: Any = contenders["pyrift"].run()
    for name in names[1:]:
        theirs: Any = contenders[name].run()
        for own, other in zip(ours, theirs, strict=True):
            tolerance = max(1e-5, torch.finfo(head.dtype).eps)
            assert (own - other).float().norm() <= tolerance * other.float().norm()
    del ours, theirs
    if head.rows * head.width * head.classes < 1e10 or bench.device != "cpu":
        times = race(bench, contenders)
    else:  # a race would take minutes
        rounds = [[time_once(bench, one) for one in contenders.values()] for _ in range(3)]
        times = dict(
            zip(contenders, map(statistics.median, zip(*rounds, strict=True)), strict=True)
        )
    for peer, target in targets.items():
        yield Result("linear_cross_entropy", workload, times["pyrift"], peer, times[peer], target)
    if NO_WAIT in times:
        feature = f"linear_cross_entropy, {NO_WAIT}"
        yield Result(feature, workload, times[NO_WAIT], "torch", times["torch"])


def _peak_beyond_gradients(bench: Bench, name: str, head: Head) -> int:
    step_of(name, tensors_of(bench, head._replace(rows=128, classes=1024)))()  # loads the libraries
    tensors = tensors_of(bench, head)
    step = step_of(name, tensors)
    if name == "torch.compile":
        step()
    if bench.device == "cpu":
        peak = peak_growth(step)
    else:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        peak = torch.cuda.max_memory_allocated() - before
    return peak - tensors[0].nbytes - tensors[1].nbytes


def fused_head_memory(bench: Bench, workload: str) -> Iterator[Result]:
    peaks = {}
    for name in ("pyrift", *TARGETS.get(workload, ["torch"])):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            job = fresh_process.submit(_peak_beyond_gradients, bench, name, HEADS[workload])
            peaks[name] = job.result()
    feature, ours = "linear_cross_entropy, peak beyond the gradients", peaks.pop("pyrift")
    for peer, theirs in peaks.items():
        target = theirs / MOST_BEYOND_GRADIENTS
        yield Result(feature, workload, ours, peer, theirs, target, unit="MB")
