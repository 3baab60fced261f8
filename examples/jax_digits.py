"""Trains a JAX network to read handwritten digits, on all the devices that JAX sees.

Each batch is split between the devices. To simulate four, set JAX_NUM_CPU_DEVICES=4.
"""

import argparse
import itertools
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import pyrift.jax
from pyrift.schedules import warmup_cosine

WIDTHS = 64, 128, 10
EPOCHS, BATCH_SIZE = 30, 64

Network = list[dict[str, jax.Array]]


def initialize(key: jax.Array) -> Network:
    he_normal, shapes = jax.nn.initializers.he_normal(), list(itertools.pairwise(WIDTHS))
    return [
        {"weight": he_normal(layer_key, shape), "bias": jnp.zeros(shape[1])}
        for layer_key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def forward(network: Network, activations: jax.Array) -> jax.Array:
    for layer in network[:-1]:
        activations = jax.nn.relu(activations @ layer["weight"] + layer["bias"])
    return activations @ network[-1]["weight"] + network[-1]["bias"]


@jax.jit
@jax.value_and_grad
def loss_and_gradients(network: Network, images: jax.Array, labels: jax.Array) -> jax.Array:
    log_probabilities = jax.nn.log_softmax(forward(network, images))
    return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()


def train(images: np.ndarray, labels: np.ndarray, arguments: argparse.Namespace) -> Network:
    mesh = Mesh(np.array(jax.devices()), "batch")
    replicated, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([], ["batch"]))
    network: Network = jax.device_put(initialize(jax.random.key(0)), replicated)
    rng, path = np.random.default_rng(0), arguments.checkpoint
    batch_size = math.ceil(BATCH_SIZE / mesh.size) * mesh.size
    batches = len(images) // batch_size

    biases = pyrift.jax.Group(lambda name, leaf: leaf.ndim == 1, weight_decay=0)
    with pyrift.jax.AdamW(network, groups=[biases]) as optimizer:
        if arguments.resume and path.exists():
            optimizer.load_checkpoint(path, rng=rng)
            network = optimizer.parameters
            print(f"Resuming from step {optimizer.step_count}")

        done = optimizer.step_count // batches
        progress = trange(done, EPOCHS, initial=done, total=EPOCHS, unit="epoch")
        for _ in progress:
            for rows in rng.choice(len(images), (batches, batch_size), replace=False):
                batch = jax.device_put((images[rows], labels[rows]), split)
                loss, gradients = loss_and_gradients(network, *batch)
                optimizer.learning_rate = warmup_cosine(
                    optimizer.step_count,
                    peak=0.02,
                    warmup_steps=2 * batches,
                    total_steps=EPOCHS * batches,
                )
                network, _ = optimizer.step(gradients, network)
            optimizer.save_checkpoint(path, rng=rng)
            progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--resume", action="store_true", help="go on from the checkpoint, if there is one yet")
    add("--checkpoint", type=Path, default="jax_digits.riftckpt", help="default: %(default)s")
    arguments = parser.parse_args()
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        pixels.astype(np.float32) / 16, digits, test_size=0.25, random_state=0, stratify=digits
    )
    print(f"Training on {jax.device_count()} {jax.default_backend()} device(s)")
    network = train(images, labels, arguments)
    correct = forward(network, test_images).argmax(axis=1) == test_labels
    print(f"Accuracy on {correct.size} held-out digits: {correct.mean():.1%}")


if __name__ == "__main__":
    try:
        main()
    except pyrift.RiftError as error:
        raise SystemExit(f"error: {error}") from error
