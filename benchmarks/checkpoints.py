"""Saving and loading against a plain durable write, and a plain read, of as many bytes."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import pyrift
from harness import Bench, Contender, Result, race
from memory import peak_growth
from workloads import WORKLOADS


def _write_durably(path: Path, payload: np.ndarray) -> None:
    with path.with_suffix(".new").open("wb") as file:
        file.write(payload.data)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".new").replace(path)


def checkpoints(bench: Bench, workload: str) -> Iterator[Result]:
    values = bench.own_copies(bench.random(WORKLOADS[workload](), seed=1))
    optimizer = pyrift.AdamW(values)
    optimizer.step([value.copy() for value in values])
    # Not the system's temporary folder, which is often in memory.
    with tempfile.TemporaryDirectory(dir=".") as folder:
        ours, plain = Path(folder, "run.riftckpt"), Path(folder, "plain")
        extra = peak_growth(lambda: pyrift.save_checkpoint(ours, values, optimizer))
        payload = np.fromfile(ours, np.uint8)

        def read() -> None:
            with plain.open("rb") as file:
                file.readinto(payload.data)

        contenders = {
            "save_checkpoint": Contender(lambda: pyrift.save_checkpoint(ours, values, optimizer)),
            "write + fsync": Contender(lambda: _write_durably(plain, payload)),
            "load_checkpoint": Contender(lambda: pyrift.load_checkpoint(ours, values, optimizer)),
            "read": Contender(read),
        }
        times = race(bench, contenders)
    for name, peer in (("save_checkpoint", "write + fsync"), ("load_checkpoint", "read")):
        yield Result(name, workload, times[name], peer, times[peer], 1 / 1.5)
    size = payload.size
    yield Result(
        "peak memory of a save", workload, size + extra, "its bytes", size, 0.99, unit="MB"
    )
