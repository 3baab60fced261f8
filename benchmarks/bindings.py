"""The same step from C, Rust, Go and Python, all through pyrift's own copy of librift.

Each compiled language has a timer program. Its arguments are the tensors' element counts, and for
each count N on its standard input it prints the median nanoseconds of N steps of AdamW.
"""

import functools
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import torch

import pyrift
from floors import Floor
from harness import Bench, Contender, Result, time_once
from steps import ADAMW_TARGETS, CHECKED, Field
from workloads import element_count

Timer = Callable[[int], float]  # takes so many steps, and gives their median seconds

ROOT = Path(__file__).parent.parent
BUILT = ROOT / "build" / "timers"

# The folder to build in, the command, and the program that it leaves in $BUILT.
PROGRAMS = {
    "C": (
        "benchmarks",
        'cc -O2 step_timer.c $(pkg-config --cflags --libs rift) -o "$BUILT/c"',
        "c",
    ),
    "Rust": (
        "bindings/rust",
        'cargo build --quiet --release --example step_timer --target-dir "$BUILT/rust"',
        "rust/release/examples/step_timer",
    ),
    "Go": ("bindings/go", 'go build -o "$BUILT/go" ./internal/steptimer', "go"),
}
ROUNDS = 21
SETTLING_SECONDS = 0.02  # for the last contender's OpenMP threads to stop spinning


@functools.cache
def _programs() -> dict[str, Path]:
    config = [sys.executable, "-m", "pyrift", "config", "--pkgconfigdir"]
    found = subprocess.check_output(config, text=True).strip()
    # Go's usual cache may remember another librift.
    cgo = {"CGO_ENABLED": "1", "CC": "cc", "GOCACHE": str(BUILT / "go-cache")}
    environment = os.environ | cgo | {"PKG_CONFIG_PATH": found, "BUILT": str(BUILT)}
    BUILT.mkdir(parents=True, exist_ok=True)
    programs = {}
    for language, (folder, command, program) in PROGRAMS.items():
        if shutil.which(tool := command.split()[0]):
            subprocess.run(command, shell=True, cwd=ROOT / folder, env=environment, check=True)
            programs[language] = BUILT / program
        else:
            warnings.warn(f"{language} is not timed: it needs {tool}", stacklevel=1)
    return programs


def _in_program(running: ExitStack, program: Path, sizes: list[int]) -> Timer:
    process = subprocess.Popen(
        [str(program), *map(str, sizes)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
    )
    running.enter_context(process)

    def timer(steps: int) -> float:
        assert process.stdout
        print(steps, file=process.stdin, flush=True)
        return int(process.stdout.readline()) / 1e9

    return timer


def _in_python(bench: Bench, contender: Contender) -> Timer:
    return lambda steps: statistics.median(time_once(bench, contender) for _ in range(steps))


def _take_turns(bench: Bench, timers: Mapping[str, Timer]) -> dict[str, float]:
    share = bench.seconds / len(timers) / ROUNDS
    steps = {name: max(3, int(share / timer(3))) for name, timer in timers.items()}
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            time.sleep(SETTLING_SECONDS)
            samples[name].append(timer(steps[name]))
    return {name: statistics.median(medians) for name, medians in samples.items()}


def bindings(bench: Bench, workload: str) -> Iterator[Result]:
    field, peer = Field(bench, workload), "torch clip + fused + zero"
    field.add_torch(peer, lambda parameters: torch.optim.AdamW(parameters, fused=True))
    field.add_pyrift("Python", pyrift.AdamW)
    floor = Floor(bench, element_count(field.shapes), {CHECKED})
    contenders = field.contenders | floor.contenders
    timers = {name: _in_python(bench, contender) for name, contender in contenders.items()}
    with ExitStack() as running:
        for language, program in _programs().items():
            timers[language] = _in_program(running, program, list(map(math.prod, field.shapes)))
        times = _take_turns(bench, timers)

    target, least = field.target(*ADAMW_TARGETS), floor.seconds(CHECKED, times)
    allowed = times["C"] + 2e-6 if workload == "mlp" else 1.1 * times["C"]
    for language in ("Python", *_programs()):
        feature, ours = f"AdamW from {language}", times[language]
        yield Result(feature, workload, ours, peer, times[peer], target, least)
        if language not in ("Python", "C"):
            yield Result(feature, workload, ours, "from C", times["C"], times["C"] / allowed)
