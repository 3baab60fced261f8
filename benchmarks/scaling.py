"""Checks that time and memory per tensor stay level when there are ten times as many tensors."""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

import pyrift
import pyrift.torch

# Caches fit the smaller case better. Anything quadratic would show as 10.
MOST_GROWTH = 3.0

# Each yields the name of what it has just done, first of all the setting up.
Run = Callable[[int], Iterator[str]]


def core(count: int, grouped: bool) -> Iterator[str]:
    named = {f"p{i}": pyrift.Parameter(np.ones(4, np.float32)) for i in range(count)}
    groups = [pyrift.Group({name: named[name]}, weight_decay=0.1) for name in named]
    yield "set-up"
    optimizer = pyrift.AdamW(groups if grouped else named)
    yield "make"
    for _ in range(10):
        optimizer.step()
    yield "10 steps"
    state = optimizer.state()
    yield "state"
    optimizer.load_state(state)
    yield "load"
    with tempfile.TemporaryDirectory() as directory:
        pyrift.save_checkpoint(Path(directory, "run"), named, optimizer)
        yield "save file"
        pyrift.load_checkpoint(Path(directory, "run"), named, optimizer)
    yield "load file"
    optimizer.close()
    yield "close"


def dropin(count: int, grouped: bool) -> Iterator[str]:
    parameters = [torch.nn.Parameter(torch.ones(4)) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.ones(4)
    pyrift.torch.AdamW(parameters[:1])  # torch imports a great deal for its first optimizer
    yield "set-up"
    optimizer = pyrift.torch.AdamW([{"params": p} for p in parameters] if grouped else parameters)
    yield "make"
    optimizer.step()
    yield "first step"
    for _ in range(10):
        optimizer.step()
    yield "10 steps"
    state = optimizer.state_dict()
    yield "state"
    optimizer.load_state_dict(state)
    yield "load"
    del optimizer, state
    yield "close"


def evaluation(count: int) -> Iterator[str]:
    """The drop-in with 16-bit values, of which half get their first gradient late."""
    parameters = [torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16)) for _ in range(count)]
    gradient = torch.ones_like(parameters[0])
    pyrift.torch.AdamW(parameters[:1])
    optimizer = pyrift.torch.AdamWScheduleFree(parameters, ema_decay=0.9)
    optimizer.train()
    yield "set-up"
    for share in parameters[::2], parameters[1::4], parameters[3::4]:
        for parameter in share:
            parameter.grad = gradient
        optimizer.step()
    yield "3 first steps"
    with optimizer.averaged_parameters():
        yield "average"
    optimizer.full_values()
    yield "full values"
    optimizer.eval()
    yield "eval"


def whole_tensors(count: int) -> Iterator[str]:
    """What treats a tensor as more than a list of elements."""
    values = [np.ones((2, 2 + i % 7), np.float32) for i in range(count)]
    dense = [value.copy() for value in values]
    sparse = [pyrift.SparseRows([1], gradient[:1]) for gradient in dense]
    yield "set-up"
    for rule, gradients in (pyrift.Muon, dense), (pyrift.Adafactor, dense), (pyrift.SGD, sparse):
        with rule(values) as optimizer:
            optimizer.step(gradients)
        yield rule.__name__ + " of sparse rows" * (gradients is sparse)


# With what divides the number of tensors, since some take far longer over each.
CASES: dict[str, tuple[Run, int]] = {
    "core, one group": (partial(core, grouped=False), 1),
    "core, a group each": (partial(core, grouped=True), 1),
    "core, whole tensors": (whole_tensors, 4),
    "dropin, one group": (partial(dropin, grouped=False), 1),
    "dropin, a group each": (partial(dropin, grouped=True), 1),
    "dropin, evaluation": (evaluation, 4),
}


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def costs_per_tensor(run: Run, count: int) -> dict[str, float]:
    pyrift.set_thread_count(1)
    stages, costs = run(count), {}
    next(stages)
    peak, start = peak_bytes(), time.process_time()
    for stage in stages:
        costs[f"{stage}, µs"] = (time.process_time() - start) * 1e6 / count
        start = time.process_time()
    return costs | {"peak, bytes": (peak_bytes() - peak) / count}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=20_000, help="the smaller count")
    tensors = parser.parse_args().tensors
    rows, growths = [], []
    # A process for each case, so that each has its own peak.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for case, (run, divisor) in CASES.items():
            few = tensors // divisor
            small, large = (pool.submit(costs_per_tensor, run, n).result() for n in (few, 10 * few))
            for cost in small:
                # Below a microsecond, the clock's ticks and page faults decide.
                growths.append(max(large[cost], 1) / max(small[cost], 1))
                rows.append((case, few, cost, small[cost], large[cost], growths[-1]))
    columns = ["", "tensors", "per tensor", "of those", "of 10 times as many", "growth"]
    print(tabulate(rows, columns, "github", floatfmt=".1f"))
    if max(growths) > MOST_GROWTH:
        sys.exit(f"a cost per tensor grew more than {MOST_GROWTH} times")


if __name__ == "__main__":
    main()
