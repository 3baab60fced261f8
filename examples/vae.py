"""Trains a small variational autoencoder on handwritten digits, in NumPy.

It saves a picture of digits that it has made up, beside its loss curve.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from digits import PIXELS, Linear
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from tqdm import trange

import pyrift
from pyrift import losses
from pyrift.schedules import warmup_cosine

HIDDEN, LATENT = 128, 8
EPOCHS, BATCH_SIZE = 120, 64
KL_WEIGHT = 0.3  # below 1, so that the codes keep more of each digit


class Autoencoder:
    def __init__(self, rng: np.random.Generator) -> None:
        self.encoder = Linear(PIXELS, HIDDEN, rng)
        self.mean, self.log_variance = Linear(HIDDEN, LATENT, rng), Linear(HIDDEN, LATENT, rng)
        self.decoder, self.output = Linear(LATENT, HIDDEN, rng), Linear(HIDDEN, PIXELS, rng)
        layers = self.encoder, self.mean, self.log_variance, self.decoder, self.output
        self.parameters = [part for layer in layers for part in (layer.weight, layer.bias)]

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The logit of each pixel."""
        return self.output.forward(np.maximum(self.decoder.forward(codes), 0))

    def learn(self, images: np.ndarray, noise: np.ndarray) -> tuple[float, float]:
        """Adds the gradients, and gives the reconstruction and KL terms per image."""
        hidden = np.maximum(self.encoder.forward(images), 0)
        mean, log_variance = self.mean.forward(hidden), self.log_variance.forward(hidden)
        logits = self.decode(losses.reparameterize(mean, log_variance, noise))

        # The mean over pixels, times their number, is the mean over images.
        per_pixel, for_logits = losses.binary_cross_entropy(logits, images, upstream=PIXELS)
        kl, from_kl = losses.gaussian_kl(mean, log_variance, upstream=KL_WEIGHT)

        for_codes = self.decoder.backward(
            self.output.backward(for_logits) * (self.output.inputs > 0)
        )
        from_codes = losses.reparameterize_backward(log_variance, noise, for_codes)
        for_hidden = self.mean.backward(from_kl[0] + from_codes[0])
        for_hidden += self.log_variance.backward(from_kl[1] + from_codes[1])
        self.encoder.backward(for_hidden * (hidden > 0))
        return PIXELS * per_pixel, kl


def train(model: Autoencoder, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Gives the two terms of the loss in each epoch."""
    batches, history = math.ceil(len(images) / BATCH_SIZE), []
    with pyrift.Adam(model.parameters) as optimizer:
        for _ in trange(EPOCHS, unit="epoch"):
            terms = []
            for batch in np.array_split(rng.permutation(images), batches):
                noise = rng.standard_normal((len(batch), LATENT), np.float32)
                terms.append(model.learn(batch, noise))
                optimizer.learning_rate = warmup_cosine(
                    optimizer.step_count,
                    peak=0.005,
                    warmup_steps=batches,
                    total_steps=EPOCHS * batches,
                )
                optimizer.step()
            history.append(np.mean(terms, axis=0))
    return np.array(history)


def draw(model: Autoencoder, history: np.ndarray, rng: np.random.Generator) -> Figure:
    logits = model.decode(rng.standard_normal((8 * 8, LATENT), np.float32))
    ink = (1 + np.tanh(logits / 2)) / 2
    framed = np.pad(ink.reshape(8, 8, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    samples, curves = figure.subplots(1, 2)
    samples.imshow(np.block([list(row) for row in framed]), cmap="gray_r", vmin=0, vmax=1)
    samples.set(title="Samples from the prior", xticks=[], yticks=[])
    curves.plot(np.arange(1, len(history) + 1), history, label=["reconstruction", "KL divergence"])
    curves.set(title="Training loss", xlabel="epoch", ylabel="nats per image", ylim=(0, None))
    curves.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default="vae.png", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    rng = np.random.default_rng(arguments.seed)
    model = Autoencoder(rng)
    history = train(model, load_digits().data.astype(np.float32) / 16, rng)
    draw(model, history, rng).savefig(arguments.picture)
    print("Nats per image: reconstruction {:.2f}, KL divergence {:.2f}".format(*history[-1]))
    print(f"Saved {arguments.picture}")


if __name__ == "__main__":
    main()
