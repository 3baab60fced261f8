"""Fine-tunes a language model under Hugging Face Trainer, without pyrift and then with it.

The two runs differ in one call. Each has a process of its own and does its own imports, so that its
peak memory is its own. The text is Python's reference manual. The first part of each passage is a
prompt, whose labels are ignored. Dropout is off.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

SIDES = "Trainer", "with pyrift"


class Run(NamedTuple):
    losses: list[float]
    seconds: float  # the median of the steps after the first
    peak_bytes: int


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the weights")
    add("--state", choices=["int8", "bfloat16", "float32"], default="int8", help="pyrift's")
    add("--steps", type=int, default=10)
    add("--batch", type=int, default=8)
    add("--length", type=int, default=512, help="tokens in a passage")
    add("--prompt", type=float, default=0.5, help="the share of the labels that is ignored")
    add("--rate", type=float, default=2e-4)
    arguments = parser.parse_args(words)
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, since the first is not timed")
    return arguments


def passages(arguments: argparse.Namespace) -> list[dict[str, list[int]]]:
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    text, length = " ".join("\n".join(topics.values()).split()), arguments.length
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    pieces = (tokens[start : start + length] for start in range(0, len(tokens) - length, length))
    prompt = round(arguments.prompt * length)
    return [{"input_ids": each, "labels": [-100] * prompt + each[prompt:]} for each in pieces]


def fine_tune(arguments: argparse.Namespace, with_pyrift: bool) -> Run:
    import torch
    import transformers

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    config = transformers.AutoConfig.from_pretrained(arguments.model)
    config.update({key: 0.0 for key in config.to_dict() if key.endswith(("pdrop", "_dropout"))})
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, config=config, dtype=getattr(torch, arguments.dtype)
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch,
            learning_rate=arguments.rate,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = transformers.Trainer(
            model, settings, train_dataset=passages(arguments), callbacks=[Clock()]
        )
        if with_pyrift:
            import pyrift.transformers

            pyrift.transformers.prepare(trainer, state_precision=arguments.state)  # the one call
        trainer.train()

    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    times = [ends[step] - ends[step - 1] for step in range(1, arguments.steps)]
    return Run(losses, statistics.median(times), peak)


def in_own_process(arguments: argparse.Namespace, with_pyrift: bool) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(fine_tune, arguments, with_pyrift).result()


def main() -> None:
    arguments = parse_arguments()
    theirs, ours = (in_own_process(arguments, with_pyrift) for with_pyrift in (False, True))
    print(f"\n{'':16}{SIDES[0]:>12}{SIDES[1]:>12}")
    for step, losses in enumerate(zip(theirs.losses, ours.losses, strict=True), 1):
        print(f"{f'loss at step {step}':16}{losses[0]:12.4f}{losses[1]:12.4f}")
    speed, share = theirs.seconds / ours.seconds, ours.peak_bytes / theirs.peak_bytes
    print(f"{'seconds a step':16}{theirs.seconds:12.2f}{ours.seconds:12.2f}  {speed:.2f}x as fast")
    peaks = f"{theirs.peak_bytes / 1e6:12.0f}{ours.peak_bytes / 1e6:12.0f}"
    print(f"{'peak MB':16}{peaks}  {share:.2f} of the memory")


if __name__ == "__main__":
    main()
