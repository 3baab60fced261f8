"""Trains a small language model in each storage format, and compares the held-out losses.

The text is Python's language reference. For one seed, all formats start from the same weights and
see the same batches. The model computes in float32 throughout, so only the storage differs.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from tabulate import tabulate
from torch import nn
from tqdm import trange

import pyrift

FORMATS: dict[str, tuple[torch.dtype, Any]] = {
    "float32": (torch.float32, "float32"),
    "bfloat16 state": (torch.float32, "bfloat16"),
    "int8 state": (torch.float32, "int8"),
    "bfloat16 values": (torch.bfloat16, "float32"),
    "bfloat16 values, int8 state": (torch.bfloat16, "int8"),
}
SEEDS, STEPS, STEPS_PER_POINT, TOLERANCE = 3, 2000, 200, 0.01
SYMBOLS, CONTEXT, WIDTH, HEADS, LAYERS, BATCH, PEAK_RATE = 128, 32, 64, 4, 2, 16, 3e-3


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols, self.positions = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 2 * WIDTH, 0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss of predicting each symbol from those before it."""
        hidden = self.symbols(windows[:, :-1]) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        logits = self.head(hidden).flatten(0, 1)
        return nn.functional.cross_entropy(logits, windows[:, 1:].flatten())


def load_text() -> tuple[torch.Tensor, torch.Tensor]:
    """Windows to train on, and held-out ones. Topics repeat paragraphs, so each is taken once."""
    parts = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    paragraphs = list(dict.fromkeys(parts))
    held_out = paragraphs[::10]
    del paragraphs[::10]

    def windows(chosen: list[str], stride: int) -> torch.Tensor:
        text = "\n".join(chosen).encode("ascii", "replace")
        return torch.tensor(list(text)).unfold(0, CONTEXT + 1, stride)

    return windows(paragraphs, 1), windows(held_out, CONTEXT)


def train(name: str, seed: int) -> list[float]:
    """The held-out loss after every STEPS_PER_POINT steps."""
    dtype, precision = FORMATS[name]
    training, held_out = load_text()
    torch.manual_seed(seed)
    model = Transformer()
    working = list(model.parameters())
    stored = [parameter.detach().to(dtype, copy=True) for parameter in working]
    curve = []
    with pyrift.AdamW(stored, weight_decay=0.1, state_precision=precision, seed=seed) as optimizer:
        for step in trange(STEPS, desc=f"{name}, seed {seed}", disable=None):
            loss = model(training[torch.randint(len(training), (BATCH,))])
            optimizer.learning_rate = pyrift.schedules.warmup_cosine(
                step, peak=PEAK_RATE, warmup_steps=100, total_steps=STEPS
            )
            optimizer.step([gradient.to(dtype) for gradient in torch.autograd.grad(loss, working)])
            with torch.no_grad():
                torch._foreach_copy_(list(working), stored)
                if (step + 1) % STEPS_PER_POINT == 0:
                    curve.append(model(held_out).item())
    return curve


def draw(losses: np.ndarray, excess: np.ndarray, path: Path) -> None:
    """Both arrays are indexed by format, seed and point."""
    steps = np.arange(1, losses.shape[2] + 1) * STEPS_PER_POINT
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    right.axhspan(-100 * TOLERANCE, 100 * TOLERANCE, color="0.93", label=f"within {TOLERANCE:.0%}")
    for name, loss, percent in zip(FORMATS, losses, 100 * excess, strict=True):
        (line,) = left.plot(steps, loss.mean(0), label=name, linewidth=1.2)
        right.plot(steps, percent.T, color=line.get_color(), linewidth=1)
    left.set(title=f"Mean of {SEEDS} seeds", xlabel="step", ylabel="held-out loss (nats per byte)")
    right.set(title="Each seed against its float32 run", xlabel="step", ylabel="excess loss (%)")
    left.legend()
    right.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/convergence"))
    parser.add_argument("--resume", action="store_true", help="keep the runs already in --output")
    parser.add_argument("--runs", type=int, help="stop after so many new runs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    arguments.output.mkdir(parents=True, exist_ok=True)
    record = arguments.output / "losses.json"
    curves = json.loads(record.read_text()) if arguments.resume else {name: [] for name in FORMATS}
    pending = [(n, seed) for seed in range(SEEDS) for n in FORMATS if seed >= len(curves[n])]
    for name, seed in pending[: arguments.runs]:
        curves[name].append(train(name, seed))
        record.write_text(json.dumps(curves))
    if any(len(runs) < SEEDS for runs in curves.values()):
        return

    losses = np.array([curves[name] for name in FORMATS])
    excess = losses / losses[0] - 1
    draw(losses, excess, arguments.output / "convergence.png")
    rows = [
        [name, *(f"{loss:.4f} ({more:+.2%})" for loss, more in zip(ends, mores, strict=True))]
        for name, ends, mores in zip(FORMATS, losses[..., -1], excess[..., -1], strict=True)
    ]
    print(tabulate(rows, ["format", *(f"seed {seed}" for seed in range(SEEDS))], "github"))
    if not np.abs(excess[..., -1]).max() <= TOLERANCE:
        raise SystemExit(f"a run ended more than {TOLERANCE:.0%} from float32")


if __name__ == "__main__":
    main()
