"""Times each feature beside its peers and the memory floor, and lists the worst first."""

import argparse
import gc
import platform
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate
from tqdm import tqdm

import adafactor
import averages
import bindings
import chart
import checkpoints
import compact
import dropin
import finetuning
import graphs
import head
import helpers
import interfaces
import lifecycle
import losses
import memory
import muon
import pyrift
import pytrees
import sparse
import steps
import training
import unusual
from harness import COLUMNS, Bench, Result


class Suite(NamedTuple):
    run: Callable[[Bench, str], Iterator[Result]]
    cpu: Sequence[str]  # the workloads on each device
    cuda: Sequence[str] = ()


MODELS = ("mlp", "lora", "resnet50", "gpt2")
LARGE = MODELS[2:]
SMALL = ("mlp", "lora", "small", "tiny")
UNTUNED = ("odd", "small", "tiny", "huge")
SUITES = {
    suite.run.__name__: suite
    for suite in (
        Suite(steps.adamw, MODELS + UNTUNED, (*MODELS, *UNTUNED, "billion")),
        Suite(steps.paged, MODELS, MODELS),
        Suite(steps.passed, MODELS, MODELS),
        Suite(steps.sgd, MODELS, MODELS),
        Suite(steps.rmsprop, MODELS, MODELS),
        Suite(steps.lion, MODELS, MODELS),
        Suite(steps.adagrad, MODELS, MODELS),
        Suite(adafactor.adafactor, MODELS, MODELS),
        Suite(adafactor.adafactor_channels_last, ["resnet50"], ["resnet50"]),
        Suite(steps.hard_data, ["lora"], ["resnet50"]),
        Suite(bindings.bindings, MODELS[:3]),
        Suite(unusual.float64, MODELS[:3], MODELS),
        Suite(unusual.channels_last, ["resnet50"], ["resnet50"]),
        Suite(unusual.moving_gradients, SMALL, SMALL),
        Suite(unusual.late_gradients, ["250", "1000"], ["250"]),
        Suite(unusual.held_state, (*SMALL, "resnet50"), MODELS[:3]),
        Suite(unusual.torch_tensors, SMALL, SMALL),
        Suite(unusual.one_tensor, ["500M"], ["500M"]),
        Suite(lifecycle.lifecycle, (*SMALL, "resnet50")),
        Suite(lifecycle.growth, ["100M"]),
        Suite(lifecycle.imports, ["import"]),
        Suite(dropin.dropin_adamw, MODELS + UNTUNED, MODELS + UNTUNED),
        Suite(dropin.dropin_compact, LARGE, LARGE),
        Suite(dropin.dropin_bfloat16, LARGE, LARGE),
        Suite(compact.int8_shards, list(compact.SHARDS), list(compact.SHARDS)),
        Suite(compact.full_values, ("lora", "ragged", *LARGE), ("lora", *LARGE)),
        Suite(sparse.sparse_rows, list(sparse.TABLES), list(sparse.TABLES)),
        Suite(dropin.dropin_unclipped, MODELS, MODELS),
        Suite(dropin.dropin_sgd, MODELS, MODELS),
        Suite(dropin.dropin_rmsprop, MODELS, MODELS),
        Suite(averages.average, MODELS, MODELS),
        Suite(averages.average_bfloat16, LARGE, LARGE),
        Suite(averages.schedule_free, MODELS, MODELS),
        Suite(dropin.dropin_clipping, MODELS, MODELS),
        Suite(dropin.torch_training, list(dropin.NETWORKS), list(dropin.NETWORKS)),
        Suite(muon.muon, list(muon.TARGETS["cpu"]), list(muon.TARGETS["cuda"])),
        Suite(muon.muon_without_bfloat16, ["lora", "matrices-128"]),
        Suite(interfaces.interfaces, ["ragged"]),
        Suite(interfaces.ten_times, ["ragged"]),
        Suite(graphs.queued_steps, (), MODELS),
        Suite(graphs.captured_training, (), list(dropin.NETWORKS)),
        # XLA compiles optax leaf by leaf, which is slow at the 20,000 of "tiny".
        Suite(pytrees.jax_adamw, (*MODELS, "odd", "huge")),
        Suite(helpers.clipping, (*MODELS, "small"), MODELS),
        Suite(helpers.accumulation, (*MODELS, "small"), MODELS),
        Suite(losses.cross_entropy, list(losses.LOGITS), list(losses.LOGITS)),
        Suite(losses.cross_entropy_bfloat16, ["2048x50257"], ["2048x50257"]),
        Suite(losses.other_losses, list(losses.SIZES), list(losses.SIZES)),
        Suite(head.fused_head, head.ON_CPU, list(head.HEADS)),
        Suite(head.fused_head_memory, list(head.HEADS)[:3], list(head.HEADS)[:3]),
        Suite(finetuning.finetune, list(finetuning.JOBS), list(finetuning.JOBS)),
        Suite(training.numpy_training, list(training.WIDTHS)),
        Suite(checkpoints.checkpoints, ["gpt2"]),
        Suite(memory.memory, ["lora", "gpt2"]),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--workloads", nargs="+", help="default: all of each suite")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=2, help="for each race")
    parser.add_argument("--chart", type=Path, help="an image to draw the headline results in")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)  # pyrift follows, through the shared OpenMP runtime

    bench = Bench(arguments.device, arguments.seconds)
    jobs = [
        (SUITES[name], workload)
        for name in arguments.suites
        for workload in getattr(SUITES[name], bench.device)
        if workload in (arguments.workloads or [workload])
    ]
    results: list[Result] = []
    failed = []
    try:
        for suite, workload in tqdm(jobs, disable=None):
            try:
                results += suite.run(bench, workload)
            except Exception:  # one peer that cannot run should not cost the other results
                traceback.print_exc()
                failed.append(f"{suite.run.__name__} on {workload}")
            gc.collect()
    finally:
        report(bench, results, arguments.chart)
    if failed:
        sys.exit("failed: " + ", ".join(failed))


def report(bench: Bench, results: list[Result], image: Path | None) -> None:
    machine = f"{platform.machine()} ({pyrift.instruction_set()}), {pyrift.thread_count()} threads"
    if bench.device == "cuda":
        machine = torch.cuda.get_device_name()
    machine += f"; torch {torch.__version__}"
    print(machine, end="\n\n")
    rows = [result.cells() for result in sorted(results, key=lambda result: result.margin)]
    print(tabulate(rows, COLUMNS, "github", disable_numparse=True))
    if image:
        chart.draw(results, machine, image)


if __name__ == "__main__":
    main()
