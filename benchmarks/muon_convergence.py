"""Loss against wall time for AdamW, torch's Muon and pyrift's, on a small byte-level GPT.

The text is the source of Python's standard library. A sweep first finds each optimizer's best rate,
on a seed of its own. Then all three train side by side on each of three more seeds, from the same
weights and on the same batches. Much of the loss falls only as the rate does, so no run can stop
early. Muon has one run of half of AdamW's steps and a longer one, each with its own schedule.
"""

import argparse
import json
import sysconfig
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn import functional

import pyrift.torch
from harness import Bench

SYMBOLS, HEAD_WIDTH, HELD_OUT_WINDOWS, POINTS = 256, 32, 256, 20
SWEEP_SEED, SEEDS, FIRST_RATE = 0, (1, 2, 3), 0.008
BETAS, DECAY, LIMIT = (0.9, 0.95), 0.1, 1.0
BASELINE = "AdamW"

Optimizers = list[torch.optim.Optimizer]
Point = tuple[float, float]  # seconds of training, and the held-out loss by then
Sweeps = dict[str, dict[str, float]]  # final losses, by optimizer and rate


@dataclass(frozen=True)
class Size:
    width: int = 96
    layers: int = 3
    context: int = 64
    batch: int = 16
    steps: int = 1000  # AdamW's


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.attend(hidden).unflatten(2, (3, -1, HEAD_WIDTH))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.project(mixed.transpose(1, 2).flatten(2))
        return torch.add(hidden, self.feed_forward(hidden))


class GPT(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, size.width)
        self.positions = nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.layers)))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, SYMBOLS))

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each byte from those before it."""
        hidden = self.blocks(self.symbols(windows[:, :-1]) + self.positions.weight)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())


def _fused_adamw(parameters: list[Any], rate: float) -> torch.optim.Optimizer:
    groups = [
        {"params": [each for each in parameters if each.dim() > 1], "weight_decay": DECAY},
        {"params": [each for each in parameters if each.dim() == 1], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, rate, BETAS, fused=True)


def _adamw(model: GPT, rate: float) -> Optimizers:
    return [_fused_adamw(list(model.parameters()), rate)]


def _torchs_muon(model: GPT, rate: float) -> Optimizers:
    hidden = {id(each): each for each in model.blocks.parameters() if each.dim() == 2}
    others = [each for each in model.parameters() if id(each) not in hidden]
    muon = torch.optim.Muon(hidden.values(), rate, DECAY, adjust_lr_fn="match_rms_adamw")
    return [muon, _fused_adamw(others, rate)]


def _our_muon(model: GPT, rate: float) -> Optimizers:
    return [pyrift.torch.muon_with_adamw(model, rate, DECAY, betas=BETAS, max_grad_norm=LIMIT)]


CONTENDERS: dict[str, Callable[[GPT, float], Optimizers]] = {
    BASELINE: _adamw,
    "torch's Muon": _torchs_muon,
    "pyrift's Muon": _our_muon,
}


class Run(NamedTuple):
    name: str
    length: float  # as a share of AdamW's steps


# An optimizer's rate is swept at its first length.
RUNS = [Run(name, n) for name in CONTENDERS for n in ([1] if name == BASELINE else [0.5, 0.6])]


class Trainer:
    def __init__(self, size: Size, device: str) -> None:
        self._size, self._bench = size, Bench(device, 0)
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = torch.frombuffer(bytearray().join(map(Path.read_bytes, sources)), dtype=torch.uint8)
        windows = text.unfold(0, size.context + 1, size.context + 1)
        order = torch.randperm(len(windows), generator=torch.manual_seed(0))
        windows = windows[order].to(device, torch.int64)
        self._held_out, self._training = windows[:HELD_OUT_WINDOWS], windows[HELD_OUT_WINDOWS:]

    def train(self, run: Run, rate: float, seed: int, points: int) -> Iterator[Point]:
        """Evaluation is not timed."""
        size, device = self._size, self._bench.device
        steps = round(run.length * size.steps)
        torch.manual_seed(seed)
        model = GPT(size).to(device)
        order = torch.randperm(len(self._training)).to(device)
        batches = order[torch.arange(steps * size.batch) % len(order)].view(steps, size.batch)
        optimizers = CONTENDERS[run.name](model, rate)
        factor = partial(_share_of_rate, steps)
        schedules = [torch.optim.lr_scheduler.LambdaLR(each, factor) for each in optimizers]
        parameters, seconds = list(model.parameters()), 0.0
        for stretch in batches.tensor_split(points):
            start = time.perf_counter()
            for batch in stretch:
                model(self._training[batch]).backward()
                if not isinstance(optimizers[0], pyrift.torch.Guarded):
                    nn.utils.clip_grad_norm_(parameters, LIMIT)
                for optimizer, schedule in zip(optimizers, schedules, strict=True):
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
            self._bench.synchronize()
            seconds += time.perf_counter() - start
            with torch.no_grad():
                loss = model(self._held_out).item()
            yield seconds, loss

    def warm_up(self) -> None:
        """Has every library load and tune its kernels before anything is timed."""
        for name in CONTENDERS:
            next(self.train(Run(name, 1), FIRST_RATE, SWEEP_SEED, self._size.steps // 5))


def _share_of_rate(steps: int, step: int) -> float:
    """Rises over the first 5% of the steps, and falls to 0 over the second half."""
    return min(20 * (step + 1) / steps, 1, 2 * (steps - step) / steps)


def best_rate(losses: dict[str, float]) -> float:
    return float(min(losses, key=lambda rate: np.nan_to_num(losses[rate], nan=np.inf)))


def rate_to_try(losses: dict[str, float]) -> float | None:
    """None once twice and half the best rate are both known to be worse."""
    best = best_rate(losses) if losses else FIRST_RATE
    return next((rate for rate in (best, 2 * best, best / 2) if str(rate) not in losses), None)


def draw(sweeps: Sweeps, curves: np.ndarray, path: Path) -> None:
    """`curves` is indexed by seed, run and point."""
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(10, 4), width_ratios=(2, 1), layout="constrained"
    )
    for index, (name, losses) in enumerate(sweeps.items()):
        own = np.concatenate(curves[:, [run.name == name for run in RUNS]])
        lines = left.plot(*own.T, "o-", color=f"C{index}", linewidth=0.7, markevery=[-1], ms=4)
        lines[0].set_label(f"{name}, rate {best_rate(losses):g}")
        tried = sorted((float(rate), loss) for rate, loss in losses.items())
        right.plot(*np.transpose(tried), "o-", color=f"C{index}")
    seconds, goal = curves[:, 0, -1].mean(0)
    left.axhline(goal, color="0.5", linestyle=":", label="AdamW's final loss, and half its time")
    left.axvline(seconds / 2, color="0.5", linestyle=":")
    left.set(title=f"{len(SEEDS)} seeds", xlabel="seconds", ylabel="held-out loss (nats per byte)")
    left.set_ylim(top=1.4 * goal, bottom=0.98 * curves[..., 1].min())
    left.legend()
    rates = sorted({float(rate) for losses in sweeps.values() for rate in losses})
    right.set(title="The sweep", xlabel="rate", ylabel="final loss", xscale="log")
    right.set_xticks(rates, [f"{rate:g}" for rate in rates])
    right.minorticks_off()
    figure.savefig(path, dpi=100)


def report(sweeps: Sweeps, curves: np.ndarray, size: Size) -> None:
    seconds, losses = curves[:, :, -1].T
    rows = [
        [name, best_rate(sweeps[name]), round(length * size.steps), own.mean(), *ends]
        for (name, length), own, ends in zip(RUNS, seconds, losses, strict=True)
    ]
    headers = "", "rate", "steps", "seconds", *(f"loss, seed {seed}" for seed in SEEDS)
    print(tabulate(rows, headers, "github", floatfmt=".4g"))
    for name in list(CONTENDERS)[1:]:
        own = [run.name == name for run in RUNS]
        # From the lowest loss upwards. Outside the runs' losses there is nothing to go by.
        times, ends = seconds[own].mean(1)[::-1], losses[own].mean(1)[::-1]
        share = np.interp(losses[0].mean(), ends, times, np.nan, np.nan) / seconds[0].mean()
        print(f"{name}: AdamW's loss in {share:.2f} of its time, interpolated between the runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--output", type=Path, default=Path("build/muon_convergence"))
    parser.add_argument("--resume", action="store_true", help="keep the runs already in --output")
    parser.add_argument("--sweep", nargs="+", choices=CONTENDERS, help="only find their rates")
    for field in fields(Size):
        parser.add_argument(f"--{field.name}", type=int, default=field.default)
    arguments = parser.parse_args()
    size = Size(*(getattr(arguments, field.name) for field in fields(Size)))
    trainer = Trainer(size, arguments.device)

    arguments.output.mkdir(parents=True, exist_ok=True)
    record = arguments.output / "losses.json"
    sweeps: Sweeps = {name: {} for name in CONTENDERS}
    curves: list[Any] = []
    if arguments.resume:
        sweeps, curves = json.loads(record.read_text())
    for name in arguments.sweep or CONTENDERS:
        first = next(run for run in RUNS if run.name == name)
        while rate := rate_to_try(sweeps[name]):
            _, sweeps[name][str(rate)] = next(trainer.train(first, rate, SWEEP_SEED, points=1))
            print(f"{name} at {rate:g}: {sweeps[name][str(rate)]:.4f}", flush=True)
            record.write_text(json.dumps([sweeps, curves]))
    if arguments.sweep:
        return

    trainer.warm_up()
    for seed in SEEDS[len(curves) :]:
        runs = [trainer.train(run, best_rate(sweeps[run.name]), seed, POINTS) for run in RUNS]
        turns = zip(*runs, strict=True)  # taking turns, they share the machine's slow spells
        curves.append(list(zip(*turns, strict=True)))
        record.write_text(json.dumps([sweeps, curves]))
    draw(sweeps, np.array(curves), arguments.output / "muon.png")
    report(sweeps, np.array(curves), size)


if __name__ == "__main__":
    main()
