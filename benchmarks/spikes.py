"""Does the spike guard leave good runs alone, and save bad ones? python benchmarks/spikes.py

Trains small tasks with the guard and without, from the same seeds, and prints a Markdown table.
"""

import math
import statistics
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from sklearn.datasets import load_digits
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn import functional

import pyrift.torch

SEEDS = 3


class Run:
    """Makes a task's optimizers and steps them, noting the largest norm over the reference."""

    def __init__(self, spike_factor: float | None) -> None:
        self.spike_factor = spike_factor
        self.largest_ratio = 0.0
        self.spike_count = 0

    def adam(self, values: Iterable[Tensor], rate: float, beta1: float = 0.9) -> pyrift.torch.Adam:
        return pyrift.torch.Adam(values, rate, (beta1, 0.999), spike_factor=self.spike_factor)

    def step(self, optimizer: pyrift.torch.Adam, loss: Tensor) -> None:
        guard = optimizer._history.guard
        reference, measured_steps = guard.reference, guard.measured_steps
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        stats = optimizer.last_step
        assert stats is not None
        if 20 <= measured_steps <= optimizer._history.guard.measured_steps:
            self.largest_ratio = max(self.largest_ratio, stats.gradient_norm / reference)
        self.spike_count += stats.clip_scale < 1


def network(*widths: int) -> nn.Sequential:
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def classify_digits(
    run: Run,
    steps: int,
    batch: int = 32,
    rate: float = 3e-3,
    images: int = 1400,
    frozen_steps: int = 0,
    warmup_steps: int = 1,
    bad_steps: Iterable[int] = (),
) -> float:
    """The loss on the images that were held out."""
    pixels, digits = map(torch.as_tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(digits))
    pixels, digits = pixels[order].float() / 16, digits[order]
    model = network(64, 32, 10)
    optimizer = run.adam(model.parameters(), rate)
    for step in range(steps):
        model[0].requires_grad_(step >= frozen_steps)
        optimizer.param_groups[0]["lr"] = rate * min(1, (step + 1) / warmup_steps)
        rows = torch.randint(images, (batch,))
        inputs = pixels[rows] * (1e6 if step in bad_steps else 1)
        run.step(optimizer, functional.cross_entropy(model(inputs), digits[rows]))
    return functional.cross_entropy(model(pixels[1400:]), digits[1400:]).item()


def gan(run: Run) -> float:
    """How far the samples lie from the circle that holds the eight modes of the data."""
    generator, critic = network(4, 32, 32, 2), network(2, 32, 32, 1)
    of_generator, of_critic = (run.adam(m.parameters(), 2e-3, 0.5) for m in (generator, critic))
    for _ in range(1500):
        angles = torch.randint(8, (64,)) * math.pi / 4
        real = 2 * torch.stack([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(64, 2)
        fake = generator(torch.randn(64, 4))
        errors = torch.cat([-critic(real), critic(fake.detach())])
        run.step(of_critic, functional.softplus(errors).mean())
        run.step(of_generator, functional.softplus(-critic(fake)).mean())
    return float((generator(torch.randn(1000, 4)).detach().norm(dim=1) - 2).abs().mean())


def push_cart(state: list[float], force: float) -> list[float]:
    place, speed, angle, spin = state
    push = (force + 0.05 * spin**2 * math.sin(angle)) / 1.1
    inertia = (4 / 3 - math.cos(angle) ** 2 / 11) / 2
    turn = (9.8 * math.sin(angle) - math.cos(angle) * push) / inertia
    rates = speed, push - turn * math.cos(angle) / 22, spin, turn
    return [
        value + 0.02 * rate for value, rate in zip((place, speed, angle, spin), rates, strict=True)
    ]


def balance_pole(run: Run) -> float:
    """REINFORCE, with a step per episode. The mean length of the last 50, of at most 200."""
    policy = network(4, 32, 1)
    optimizer = run.adam(policy.parameters(), 5e-3)
    w1, b1, w2, b2 = (value.detach().numpy() for value in policy.parameters())
    lengths = []
    for _ in range(400):
        state, states, actions = (0.1 * torch.rand(4) - 0.05).tolist(), [], []
        for threshold in torch.rand(200).logit().tolist():
            states.append(state)
            actions.append(float((w2 @ np.maximum(w1 @ state + b1, 0) + b2)[0] > threshold))
            state = push_cart(state, 20 * actions[-1] - 10)
            if abs(state[0]) > 2.4 or abs(state[2]) > 0.21:
                break
        returns = 100 * (1 - 0.99 ** torch.arange(len(states), 0, -1))
        surprise = functional.binary_cross_entropy_with_logits(
            policy(torch.tensor(states))[:, 0], torch.tensor(actions), reduction="none"
        )
        run.step(optimizer, surprise @ (returns - returns.mean()))
        lengths.append(len(states))
    return statistics.mean(lengths[-50:])


def open_lock(run: Run, entropy_bonus: float) -> float:
    """REINFORCE, with a reward only if eight choices are all right. The episodes until that is
    likelier than not, of at most 4000."""
    logits = nn.Parameter(0.1 * torch.randn(8))
    optimizer = run.adam([logits], 0.03)
    for episode in range(4000):
        chances = logits.sigmoid()
        if chances.prod() > 0.5:
            return episode
        reward = (torch.rand(8) < chances).all()
        entropy = functional.binary_cross_entropy_with_logits(logits, chances, reduction="sum")
        run.step(optimizer, -(reward * chances.log().sum() + entropy_bonus * entropy))
    return 4000


TASKS: dict[str, Callable[[Run], float]] = {
    "Batch size 1 (loss)": partial(classify_digits, steps=4000, batch=1),
    "To zero training loss (loss)": partial(
        classify_digits, steps=5000, batch=8, rate=0.01, images=100
    ),
    "A layer unfrozen late (loss)": partial(classify_digits, steps=1500, frozen_steps=1000),
    "Warm-up (loss)": partial(classify_digits, steps=1500, rate=0.03, warmup_steps=1000),
    "GAN (distance from the data)": gan,
    "REINFORCE on a cart and pole (episode length)": balance_pole,
    "Rare rewards, else zero gradients (episodes needed)": partial(open_lock, entropy_bonus=0),
    "Rare rewards, else tiny gradients (episodes needed)": partial(open_lock, entropy_bonus=1e-3),
    "Seven batches times 1e6 (loss)": partial(
        classify_digits, steps=1500, rate=1e-3, bad_steps=range(50, 700, 100)
    ),
}


def median_result(task: Callable[[Run], float], run: Run) -> float:
    results = []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        results.append(task(run))
    return statistics.median(results)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*scaled down a spike")
    rows = []
    for name, task in TASKS.items():
        guarded = Run(20)
        result = median_result(task, guarded)
        rows.append(
            [
                name,
                guarded.largest_ratio,
                guarded.spike_count,
                result,
                median_result(task, Run(None)),
            ]
        )
    headers = "Task (result)", "Largest G / R", "Spikes", "With the guard", "Without"
    print(tabulate(rows, headers, "github", floatfmt=".4g"))
