"""All that surrounds the steps: importing, constructing, and exporting and loading state."""

import copy
import ctypes
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import pyrift
import pyrift.torch
from harness import Bench, Contender, Result, race
from memory import peak_growth
from workloads import WORKLOADS, Shapes

Tasks = dict[str, Callable[[], object]]


def _on_fresh_memory(task: Callable[[], object]) -> Contender:
    """Or the page faults would fall on whoever asks for blocks too large for glibc to keep."""
    return Contender(task, partial(ctypes.CDLL(None).malloc_trim, 0))


def _tasks(
    make: Callable[[], Any], export: Callable[[Any], Any], load: Callable[[Any, Any], object]
) -> Tasks:
    def begin() -> Any:  # torch leaves its allocations to the first step
        optimizer = make()
        optimizer.step()
        return optimizer

    optimizer = begin()
    return {
        "construction and first step": begin,
        "copy of the state": partial(export, optimizer),
        "load of a copy": partial(load, optimizer, export(optimizer)),
    }


def _core_tasks(bench: Bench, shapes: Shapes) -> Tasks:
    values, gradients = (bench.own_copies(bench.random(shapes, seed)) for seed in (1, 2))
    return _tasks(
        lambda: pyrift.AdamW(list(map(pyrift.Parameter, values, gradients))),
        pyrift.AdamW.state,
        pyrift.AdamW.load_state,
    )


def _torch_tasks(bench: Bench, shapes: Shapes, is_ours: bool) -> Tasks:
    """torch's load keeps the tensors that it is given, so it is handed a copy. Ours makes one."""
    parameters = bench.random(shapes, seed=1)
    for parameter, gradient in zip(parameters, bench.random(shapes, seed=2), strict=True):
        parameter.grad = gradient

    def load_and_step(optimizer: Any, saved: Any) -> None:
        optimizer.load_state_dict(saved if is_ours else copy.deepcopy(saved))
        optimizer.step()

    rule = pyrift.torch.AdamW if is_ours else torch.optim.AdamW
    return _tasks(
        lambda: rule(parameters, fused=True),
        lambda optimizer: copy.deepcopy(optimizer.state_dict()),
        load_and_step,
    )


def _our_tasks(bench: Bench, shapes: Shapes) -> dict[str, Tasks]:
    return {"AdamW": _core_tasks(bench, shapes), "torch.AdamW": _torch_tasks(bench, shapes, True)}


def lifecycle(bench: Bench, workload: str) -> Iterator[Result]:
    shapes, peer = WORKLOADS[workload](), "torch fused"
    ours, theirs = _our_tasks(bench, shapes), _torch_tasks(bench, shapes, False)
    for task, run in theirs.items():
        contenders = {name: _on_fresh_memory(tasks[task]) for name, tasks in ours.items()}
        times = race(bench, contenders | {peer: _on_fresh_memory(run)})
        for name in ours:
            yield Result(f"{name}: {task}", workload, times[name], peer, times[peer])


def growth(bench: Bench, workload: str) -> Iterator[Result]:
    """Ten times the elements. scaling.py does the same for the number of tensors."""
    small, large = (_our_tasks(bench, [(size,)]) for size in (10_000_000, 100_000_000))
    peer, first = "10 times a tenth", "construction and first step"
    for name, tasks in large.items():
        for task, run in tasks.items():
            pair = {"large": _on_fresh_memory(run), "small": _on_fresh_memory(small[name][task])}
            times = race(bench, pair)
            # Only the smaller fits the caches.
            yield Result(
                f"{name}: {task}", workload, times["large"], peer, 10 * times["small"], 0.8
            )
        ours, tenth = peak_growth(tasks[first]), peak_growth(small[name][first])
        yield Result(f"{name}: {first}", workload, ours, peer, 10 * tenth, 0.95, unit="MB")


def imports(bench: Bench, workload: str) -> Iterator[Result]:
    """Whole processes. Each package may add a quarter to what it is built on."""

    def python(statement: str) -> Contender:
        return Contender(partial(subprocess.run, [sys.executable, "-c", statement], check=True))

    for ours, base in ("import pyrift", "import numpy"), ("import pyrift.torch", "import torch"):
        times = race(bench, {ours: python(ours), base: python(base)})
        yield Result(ours, workload, times[ours], base, times[base], 1 / 1.25)
