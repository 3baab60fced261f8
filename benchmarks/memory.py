"""Peak memory against the least that values, gradients and state can take."""

import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

import pyrift
from harness import Bench, Result
from workloads import WORKLOADS, element_count


def _resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def peak_growth(work: Callable[[], object]) -> int:
    """How far `work` raises the resident memory of this process, on Linux."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets earlier peaks
    before = _resident_bytes("VmRSS")
    work()
    return _resident_bytes("VmHWM") - before


def _train(workload: str, storage: Literal["contiguous", "paged"]) -> None:
    parameters = [pyrift.Parameter(np.ones(shape, np.float32)) for shape in WORKLOADS[workload]()]
    with pyrift.AdamW(parameters, state_storage=storage) as optimizer:
        for _ in range(3):
            for parameter in parameters:
                parameter.gradient += 1
            optimizer.step()


def memory(_: Bench, workload: str) -> Iterator[Result]:
    least = 16 * element_count(WORKLOADS[workload]())
    for storage in ("contiguous", "paged"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            peak = fresh_process.submit(peak_growth, partial(_train, workload, storage)).result()
        name, peer = f"AdamW peak memory, {storage}", "values + gradients + state"
        yield Result(name, workload, peak, peer, least, least / (1.01 * least + 8e6), unit="MB")
