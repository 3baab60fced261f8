"""pyrift.torch.Muon against `clip_grad_norm_` and torch's Muon."""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import pyrift.torch
from harness import Bench, Result, check_same_course, race
from steps import Field

TARGETS: dict[str, dict[str, float]] = {
    "cpu": {"lora": 8, "matrices-128": 2, "gpt2-2-layers": 1.5, "gpt2-matrices": 1.5, "uneven": 1},
    "cuda": {"lora": 8, "matrices-128": 2, "gpt2-matrices": 2, "uneven": 1},
}
# Holds each of torch's libraries, and librift, to AVX2. They read these when they are loaded.
_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "RIFT_ISA": "avx2",
}


def muon(bench: Bench, workload: str) -> Iterator[Result]:
    field = Field(bench, workload)
    name, peer = "torch.Muon(max_grad_norm=1)", "torch clip + Muon"
    # Without decay, the agreement of the values is that of the directions.
    field.add_torch(peer, partial(torch.optim.Muon, weight_decay=0), zeroes=False)
    ours = partial(pyrift.torch.Muon, weight_decay=0, max_grad_norm=1)
    field.add_torch(name, ours, clips=False, zeroes=False)
    times = race(bench, field.contenders)
    check_same_course(field.values[1], field.values[0], field.start)
    yield Result(name, workload, times[name], peer, times[peer], TARGETS[bench.device][workload])


def muon_without_bfloat16(bench: Bench, workload: str) -> Iterator[Result]:
    """In a process of its own, as on a CPU that has no bfloat16 products."""
    command = sys.executable, __file__, workload, str(bench.seconds), str(torch.get_num_threads())
    done = subprocess.run(command, env=os.environ | _AVX2, check=True, stdout=subprocess.PIPE)
    result = pickle.loads(done.stdout)
    yield replace(result, feature=f"{result.feature}, held to AVX2", target=10)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[3]))
    pickle.dump(next(muon(Bench("cpu", float(sys.argv[2])), sys.argv[1])), sys.stdout.buffer)
