"""Peak memory against the least that values, gradients and state can take."""

import multiprocessing
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np

import pyrift
from harness import Bench, Result
from workloads import WORKLOADS, element_count


def _resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def _peak_of_training(workload: str, storage: Literal["contiguous", "paged"]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of the imports
    before = _resident_bytes("VmRSS")
    parameters = [pyrift.Parameter(np.ones(shape, np.float32)) for shape in WORKLOADS[workload]()]
    with pyrift.AdamW(parameters, state_storage=storage) as optimizer:
        for _ in range(3):
            for parameter in parameters:
                parameter.gradient += 1
            optimizer.step()
        return _resident_bytes("VmHWM") - before


def memory(_: Bench, workload: str) -> Iterator[Result]:
    least = 16 * element_count(WORKLOADS[workload]())
    for storage in ("contiguous", "paged"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            peak = fresh_process.submit(_peak_of_training, workload, storage).result()
        name, peer = f"AdamW peak memory, {storage}", "values + gradients + state"
        yield Result(name, workload, peak, peer, least, least / (1.01 * least + 8e6), unit="MB")
