"""Whole NumPy training steps, where the optimizer's threads have to get on with those of BLAS."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch

import pyrift
from harness import Bench, Contender, Result, race

Arrays = list[np.ndarray]
WIDTHS = {"narrow": 64, "medium": 384, "wide": 2048}


def _network(width: int) -> tuple[Arrays, Arrays, Callable[[], None]]:
    """Weights, their gradients, and the function that computes those."""
    rng = np.random.default_rng(0)
    sizes = [width, width, width, 10]
    weights = [
        rng.standard_normal((n, m), np.float32) / np.float32(n**0.5)
        for n, m in itertools.pairwise(sizes)
    ]
    gradients = [np.zeros_like(weight) for weight in weights]
    inputs, targets = (rng.standard_normal((128, n), np.float32) for n in (width, 10))

    def backpropagate() -> None:
        activations = [inputs]
        for weight in weights:
            activations.append(np.tanh(activations[-1] @ weight))
        error = activations[-1] - targets
        for layer in reversed(range(len(weights))):
            error = error * (1 - activations[layer + 1] ** 2)
            np.matmul(activations[layer].T, error, out=gradients[layer])
            error = error @ weights[layer].T

    return weights, gradients, backpropagate


def _with_pyrift(width: int, threads: int) -> Contender:
    weights, gradients, backpropagate = _network(width)
    optimizer = pyrift.AdamW(list(map(pyrift.Parameter, weights, gradients)))

    def train() -> None:
        pyrift.set_thread_count(threads)
        for _ in range(10):
            backpropagate()
            optimizer.step()
        pyrift.set_thread_count(0)

    return Contender(train)


def _with_torch(width: int) -> Contender:
    weights, gradients, backpropagate = _network(width)
    parameters = list(map(torch.from_numpy, weights))
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = torch.from_numpy(gradient)
    optimizer = torch.optim.AdamW(parameters, fused=True)

    def train() -> None:
        for _ in range(10):
            backpropagate()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            optimizer.step()

    return Contender(train)


def numpy_training(bench: Bench, workload: str) -> Iterator[Result]:
    width = WIDTHS[workload]
    peers = {"torch clip + fused": _with_torch(width), "pyrift, 1 thread": _with_pyrift(width, 1)}
    times = race(bench, {"ours": _with_pyrift(width, 0)} | peers)
    for peer, target in zip(peers, (1, 0.95), strict=True):
        yield Result("10 NumPy training steps", workload, times["ours"], peer, times[peer], target)
