"""The norm, clipping and accumulation against torch's."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

import pyrift
from floors import Floor, Traffic
from harness import Bench, Contender, Result, check_agreement, race, refill
from workloads import WORKLOADS, element_count

CLIPPING = Traffic(surveyed=1, slots=0, clears=False, reads_gradient=False)
ADDING = Traffic(surveyed=0, slots=0, clears=False)


def clipping(bench: Bench, workload: str) -> Iterator[Result]:
    source = bench.random(WORKLOADS[workload](), seed=2)
    ours, theirs = bench.own_copies(source), [gradient.clone() for gradient in source]
    parameters = [torch.empty_like(gradient) for gradient in source]
    for parameter, gradient in zip(parameters, theirs, strict=True):
        parameter.grad = gradient
    utils = torch.nn.utils
    pairs: dict[tuple[str, str], tuple[Callable[[], Any], Callable[[], Any]]] = {
        ("global_gradient_norm", "torch get_total_norm"): (
            lambda: pyrift.global_gradient_norm(ours),
            lambda: utils.get_total_norm(theirs),
        ),
        ("clip_gradient_norm", "torch clip_grad_norm_"): (
            lambda: pyrift.clip_gradient_norm(ours, 1),
            lambda: utils.clip_grad_norm_(parameters, 1),
        ),
        ("clip_gradient_value", "torch clip_grad_value_"): (
            lambda: pyrift.clip_gradient_value(ours, 1),
            lambda: utils.clip_grad_value_(parameters, 1),
        ),
    }
    floor = Floor(bench, element_count(WORKLOADS[workload]()), {CLIPPING})
    for (name, peer), (own, other) in pairs.items():
        clips = name.startswith("clip")
        contenders = {
            name: Contender(own, refill(ours, source)),
            peer: Contender(other, refill(theirs, source)),
        }
        times = race(bench, contenders | (floor.contenders if clips else {}))
        check_agreement(ours, theirs)
        target = 1.5 if bench.device == "cpu" and clips else 1
        least = floor.seconds(CLIPPING, times) if clips else None
        yield Result(name, workload, times[name], peer, times[peer], target, least)


def accumulation(bench: Bench, workload: str) -> Iterator[Result]:
    source, batches = bench.random(WORKLOADS[workload](), seed=2), 4
    gradients = bench.own_copies(source)
    accumulator = pyrift.GradientAccumulator(gradients)

    def ours() -> list[Any]:
        for _ in range(batches):
            accumulator.add(gradients)
        return list(accumulator.mean().values())

    def theirs() -> list[Any]:
        means = torch._foreach_mul(source, 1 / batches)
        for _ in range(batches - 1):
            torch._foreach_add_(means, source, alpha=1 / batches)
        return list(means)

    check_agreement(ours(), theirs())
    floor = Floor(bench, element_count(WORKLOADS[workload]()), {ADDING})
    times = race(bench, {"ours": Contender(ours), "theirs": Contender(theirs)} | floor.contenders)
    name, once = f"GradientAccumulator, {batches} batches", floor.seconds(ADDING, times)
    least = once and batches * once
    yield Result(name, workload, times["ours"], "torch foreach add", times["theirs"], 1.5, least)
