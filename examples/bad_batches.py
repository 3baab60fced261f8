"""Trains a BatchNorm autoencoder on handwritten digits, through batches that are badly scaled.

The two optimizers get the same batches and default options. Draws their held-out losses.
"""

import argparse
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import pyrift.torch

STEPS, BATCH_SIZE, STEPS_PER_POINT = 2000, 64, 10
# The step of each bad batch, and what it is multiplied by.
FAULTS = {300: 1e3, 600: 1e6, 900: 1e12, 1150: 1e30, 1400: math.inf, 1650: math.nan}

Maker = Callable[[nn.Module], torch.optim.Optimizer]


def torchs(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 2e-3)


def pyrifts(model: nn.Module) -> torch.optim.Optimizer:
    return pyrift.torch.AdamW(model.parameters(), 2e-3, model=model)


def train(make_optimizer: Maker, images: Tensor, faults: Mapping[int, float]) -> list[float]:
    """The held-out loss along the way."""
    torch.manual_seed(0)
    held_out, training = images[:300], images[300:]
    model = nn.Sequential(
        *(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 8)),
        *(nn.Linear(8, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64)),
    )
    optimizer, losses = make_optimizer(model), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in range(1, STEPS + 1):
        batch = training[torch.randint(len(training), (BATCH_SIZE,))] * faults.get(step, 1)
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.mse_loss(model.train()(batch), batch))
        optimizer.step()
        schedule.step()
        if step % STEPS_PER_POINT == 0:
            with torch.no_grad():
                losses.append(nn.functional.mse_loss(model.eval()(held_out), held_out).item())
    return losses


def draw(curves: Mapping[str, list[float]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    steps = range(STEPS_PER_POINT, STEPS + 1, STEPS_PER_POINT)
    styles = ("silver", 4), ("tab:red", 1.5), ("tab:blue", 1.5)
    for (label, losses), (color, width) in zip(curves.items(), styles, strict=True):
        axes.plot(steps, losses, color=color, linewidth=width, label=label)
        if dead := [step for step, loss in zip(steps, losses, strict=True) if math.isnan(loss)]:
            axes.text(dead[0], 30, " NaN from here on", color=color)
    labels = [f"\N{MULTIPLICATION SIGN} {factor:g}" for factor in FAULTS.values()]
    axes.secondary_xaxis("top").set_xticks(list(FAULTS), labels)
    axes.vlines(list(FAULTS), 0.01, 100, color="gainsboro", linestyle=":", zorder=0)
    axes.set(xlabel="step", xlim=(0, STEPS), ylabel="held-out loss", yscale="log", ylim=(0.01, 100))
    axes.legend(loc="center right", framealpha=1)
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=Path("bad_batches.png"))
    chart = parser.parse_args().chart

    images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    curves = {
        "torch, no bad batch": train(torchs, images, {}),
        "torch": train(torchs, images, FAULTS),
        "pyrift": train(pyrifts, images, FAULTS),
    }
    for label, losses in curves.items():
        print(f"{label}: {losses[-1]:.5f}")
    draw(curves, chart)


if __name__ == "__main__":
    main()
