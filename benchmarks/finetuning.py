"""Whole steps through Hugging Face Trainer, with and without `prepare`, and their peak memory.

It runs examples/finetune.py, which gives each side a process of its own.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from harness import Bench, Result

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune.py"


class Job(NamedTuple):
    options: str
    speed: float = 1.0  # the targets: so many times as fast, in this share of the memory
    memory: float = 1.0


JOBS = {
    "distilgpt2": Job("", 2, 0.5),
    "distilgpt2-float32": Job("--dtype float32 --state float32", 1.7, 0.65),
    "distilgpt2-all-labels": Job("--prompt 0"),
    "smollm2": Job("--model HuggingFaceTB/SmolLM2-135M-Instruct --batch 4"),
}


def finetune(bench: Bench, workload: str) -> Iterator[Result]:
    job = JOBS[workload]
    settings = [f"OMP_NUM_THREADS={torch.get_num_threads()}"]
    settings += ["CUDA_VISIBLE_DEVICES="] if bench.device == "cpu" else []
    command = "env", *settings, sys.executable, str(EXAMPLE), "--steps", "3", *job.options.split()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def columns(label: str) -> np.ndarray:
        """The stock Trainer's figures, and ours."""
        return np.array(re.findall(rf"^{label} +([\d.]+) +([\d.]+)", output, re.M), float).T

    their_losses, our_losses = columns(r"loss at step \d+")
    np.testing.assert_allclose(our_losses, their_losses, rtol=0.05)
    (their_time,), (our_time,) = columns("seconds a step")
    (their_peak,), (our_peak,) = 1e6 * columns("peak MB")
    yield Result("a step under prepare", workload, our_time, "Trainer", their_time, job.speed)
    feature, target = "peak memory under prepare", 1 / job.memory
    yield Result(feature, workload, our_peak, "Trainer", their_peak, target, unit="MB")
