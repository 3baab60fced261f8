"""`capturable=True` on a GPU: steps that the host only queues, and steps replayed from a graph."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import pyrift.torch
from dropin import NETWORKS
from harness import Bench, Contender, Result, check_agreement, race
from workloads import WORKLOADS

# Without a wait between them, the host can run ahead of the GPU, as it does in training.
STEPS_IN_A_ROW = 10
PEER = "torch clip + fused"

Step = Callable[[], object]


def _in_a_row(step: Step) -> Contender:
    return Contender(lambda: [step() for _ in range(STEPS_IN_A_ROW)])


def _captured(step: Step) -> Step:
    """Takes one step, as the others do before they are compared."""
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        step()
        torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()

    def replay(_kept: Step = step) -> None:  # the step holds the arrays that the graph writes
        graph.replay()

    return replay


def _ours(parameters: list[Any], *, capturable: bool) -> Step:
    return pyrift.torch.AdamW(parameters, max_grad_norm=1, capturable=capturable).step


def _torchs(parameters: list[Any]) -> Step:
    optimizer = torch.optim.AdamW(parameters, fused=True, capturable=True)

    def step() -> None:
        nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()

    return step


def _race(bench: Bench, make: Callable[[Callable[[list[Any]], Step]], Step]) -> dict[str, float]:
    """`make` turns a maker of optimizer steps into the step to be timed. Gives seconds per step."""
    steps = {
        "waiting": make(lambda parameters: _ours(parameters, capturable=False)),
        "queued": make(lambda parameters: _ours(parameters, capturable=True)),
        PEER: make(_torchs),
    }
    for step in steps.values():
        step()
    steps["captured"] = _captured(make(lambda parameters: _ours(parameters, capturable=True)))
    steps[f"{PEER}, captured"] = _captured(make(_torchs))
    times = race(bench, {name: _in_a_row(step) for name, step in steps.items()})
    return {name: seconds / STEPS_IN_A_ROW for name, seconds in times.items()}


def _results(feature: str, workload: str, times: dict[str, float]) -> Iterator[Result]:
    queued, captured = f"{feature}, capturable", f"{feature}, captured"
    yield Result(queued, workload, times["queued"], "ours, waiting", times["waiting"])
    yield Result(queued, workload, times["queued"], PEER, times[PEER])
    peer = f"{PEER}, captured"
    yield Result(captured, workload, times["captured"], peer, times[peer])


def queued_steps(bench: Bench, workload: str) -> Iterator[Result]:
    shapes, made = WORKLOADS[workload](), []

    def make(make_step: Callable[[list[Any]], Step]) -> Step:
        made.append(parameters := bench.random(shapes, seed=0))
        for parameter, gradient in zip(parameters, bench.random(shapes, seed=1), strict=True):
            parameter.grad = gradient
        return make_step(parameters)

    times = _race(bench, make)
    for parameters in made[1:]:
        check_agreement(parameters, made[0], tolerance=1e-2)
    yield from _results("torch.AdamW(max_grad_norm=1)", workload, times)


def captured_training(bench: Bench, workload: str) -> Iterator[Result]:
    torch.manual_seed(0)
    original, shape = NETWORKS[workload]()
    (batch,) = bench.random([shape], seed=3)

    def make(make_step: Callable[[list[Any]], Step]) -> Step:
        model = copy.deepcopy(original).to(bench.device)
        step = make_step(list(model.parameters()))

        def train() -> None:
            model.zero_grad()
            (model(batch) - 1).square().mean().backward()
            step()

        return train

    times = _race(bench, make)
    yield from _results("training step", workload, times)
    uncaptured = min(times["waiting"], times["queued"])
    yield Result("training step, captured", workload, times["captured"], "ours", uncaptured, 2)
