"""Steps of an embedding table whose gradient lists a few of its rows."""

from collections.abc import Iterator
from typing import Any

import torch

import pyrift
import pyrift.torch
from harness import Bench, Contender, Result, check_agreement, race

# The rows that a batch lists, some of them twice, and the rows and the width of the table.
TABLES = {
    "512/1M": (512, 10**6, 64),
    "512/10k": (512, 10**4, 64),
    "5k/1M": (5_120, 10**6, 64),
    "50k/1M": (50_000, 10**6, 64),
    "3k/200k, width 19": (3_001, 200_003, 19),
    "700/30k, width 770": (701, 30_011, 770),
}


def _race(bench: Bench, workload: str, rule: str) -> Iterator[Result]:
    listed, size, width = TABLES[workload]
    start, rows = bench.random([(size, width), (listed, width)], seed=1)

    def contender(step: Any, table: torch.Tensor) -> Contender:
        """Each batch lists other rows, so that they are not in the cache."""
        generator = torch.Generator(bench.device).manual_seed(2)

        def draw() -> None:
            indices = torch.randint(size, (1, listed), generator=generator, device=bench.device)
            table.grad = torch.sparse_coo_tensor(indices, rows, table.shape, check_invariants=False)

        return Contender(step, draw)

    theirs, ours, cores = start, start.clone(), start.clone()
    core = getattr(pyrift, rule)([cores])

    def step_core() -> None:
        gradient: Any = cores.grad
        core.step([pyrift.SparseRows(gradient._indices()[0].cpu(), gradient._values())])

    peer, names = f"torch {rule}", (f"torch.{rule}, sparse", f"{rule}, SparseRows")
    contenders = {
        peer: contender(getattr(torch.optim, rule)([theirs]).step, theirs),
        names[0]: contender(getattr(pyrift.torch, rule)([ours]).step, ours),
        names[1]: contender(step_core, cores),
    }
    times = race(bench, contenders)
    check_agreement([ours, cores], [theirs, theirs], 1e-3)
    for name in names:
        yield Result(name, workload, times[name], peer, times[peer], 0.5)


def sparse_rows(bench: Bench, workload: str) -> Iterator[Result]:
    """torch neither checks nor measures a norm, for which repeated rows have to be summed first."""
    for rule in ("SGD", "Adagrad"):
        yield from _race(bench, workload, rule)
