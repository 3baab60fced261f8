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
GROWING: dict[str, Callable[[int], Shapes]] = {
    "tensors": lambda times: [(31,)] * (1000 * times),
    "elements": lambda times: [(10_000_000 * times,)],
}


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
    """Ten times the job may cost 15 times as much, since it no longer fits the caches."""
    small, large = (_our_tasks(bench, GROWING[workload](times)) for times in (1, 10))
    for name, tasks in large.items():
        for task, run in tasks.items():
            label, peer, tenth = f"{name}: {task}", "10 times a tenth", small[name][task]
            times = race(bench, {"large": _on_fresh_memory(run), "small": _on_fresh_memory(tenth)})
            yield Result(label, workload, times["large"], peer, 10 * times["small"], 1 / 1.5)
        if workload == "elements":
            task = "construction and first step"
            sizes = peak_growth(tasks[task]), 10 * peak_growth(small[name][task])
            yield Result(f"{name}: {task}", workload, sizes[0], peer, sizes[1], 0.95, unit="MB")


def imports(bench: Bench, workload: str) -> Iterator[Result]:
    """Whole processes. Each package may add a quarter to what it is built on."""

    def python(statement: str) -> Contender:
        return Contender(partial(subprocess.run, [sys.executable, "-c", statement], check=True))

    for ours, base in ("import pyrift", "import numpy"), ("import pyrift.torch", "import torch"):
        times = race(bench, {ours: python(ours), base: python(base)})
        yield Result(ours, workload, times[ours], base, times[base], 1 / 1.25)
