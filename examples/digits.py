"""Trains a NumPy network to read handwritten digits.

It saves a checkpoint after every epoch. Kill it at any moment, run it again with --resume, and it
ends with the same weights, bit for bit.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import pyrift
from pyrift.losses import cross_entropy
from pyrift.schedules import warmup_cosine

PIXELS, HIDDEN, CLASSES = 64, 128, 10
EPOCHS, BATCH_SIZE = 40, 32
# Each rule with its peak rate. Lion moves every weight by the whole rate, so it needs a lower one.
RULES = {"adam": (pyrift.Adam, 0.01), "lion": (pyrift.Lion, 0.002)}


class Linear:
    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        weight = rng.standard_normal((inputs, outputs), np.float32) * math.sqrt(2 / inputs)
        self.weight = pyrift.Parameter(weight)
        self.bias = pyrift.Parameter(np.zeros(outputs, np.float32))

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        self.inputs = inputs
        return np.asarray(inputs @ self.weight.value + self.bias.value)

    def backward(self, upstream: np.ndarray) -> np.ndarray:
        self.weight.gradient += self.inputs.T @ upstream
        self.bias.gradient += upstream.sum(axis=0)
        return np.asarray(upstream @ self.weight.value.T)


class Network:
    def __init__(self, rng: np.random.Generator) -> None:
        self.hidden, self.output = Linear(PIXELS, HIDDEN, rng), Linear(HIDDEN, CLASSES, rng)
        self.parameters = {
            "hidden.weight": self.hidden.weight,
            "hidden.bias": self.hidden.bias,
            "output.weight": self.output.weight,
            "output.bias": self.output.bias,
        }

    def forward(self, images: np.ndarray) -> np.ndarray:
        self.activations = np.maximum(self.hidden.forward(images), 0)
        return self.output.forward(self.activations)

    def backward(self, upstream: np.ndarray) -> None:
        self.hidden.backward(self.output.backward(upstream) * (self.activations > 0))


def train(images: np.ndarray, labels: np.ndarray, arguments: argparse.Namespace) -> Network:
    rng = np.random.default_rng(arguments.seed)
    network = Network(rng)
    parameters, path = network.parameters, arguments.checkpoint
    batches = math.ceil(len(images) / BATCH_SIZE)
    rule, peak = RULES[arguments.rule]

    with rule(
        parameters, state_storage=arguments.state_storage, page_size=arguments.page_size
    ) as optimizer:
        if arguments.resume and path.exists():
            pyrift.load_checkpoint(path, parameters, optimizer, rng=rng)
            print(f"Resuming from step {optimizer.step_count}")

        done = optimizer.step_count // batches
        progress = trange(done, EPOCHS, initial=done, total=EPOCHS, unit="epoch")
        for _ in progress:
            losses = []
            for batch in np.array_split(rng.permutation(len(images)), batches):
                loss, gradient = cross_entropy(network.forward(images[batch]), labels[batch])
                network.backward(gradient)
                optimizer.learning_rate = warmup_cosine(
                    optimizer.step_count,
                    peak=peak,
                    warmup_steps=2 * batches,
                    total_steps=EPOCHS * batches,
                )
                optimizer.step()  # clips, updates and zeroes the gradients
                losses.append(loss)
            pyrift.save_checkpoint(path, parameters, optimizer, rng=rng)
            progress.set_postfix(loss=f"{np.mean(losses):.4f}", refresh=False)
    return network


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rule", choices=RULES, default="adam")
    add("--resume", action="store_true", help="go on from the checkpoint, if there is one yet")
    add("--checkpoint", type=Path, default="digits.riftckpt", help="default: %(default)s")
    add("--state-storage", choices=["contiguous", "paged"], default="contiguous")
    add("--page-size", type=int, default=4096, help="elements per page of paged state")
    add("--seed", type=int, default=0, help="of a new run; a checkpoint brings its own generator")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        pixels.astype(np.float32) / 16, digits, test_size=0.25, random_state=0, stratify=digits
    )
    print(f"Training with pyrift's {pyrift.instruction_set()} kernels")
    print(f"Saving each epoch to {arguments.checkpoint}")
    network = train(images, labels, arguments)
    correct = network.forward(test_images).argmax(axis=1) == test_labels
    print(f"Accuracy on {correct.size} held-out digits: {correct.mean():.1%}")


if __name__ == "__main__":
    try:
        main()
    except pyrift.RiftError as error:
        raise SystemExit(f"error: {error}") from error
