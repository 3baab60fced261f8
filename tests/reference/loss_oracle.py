"""The losses in plain float64, written apart from the kernels, and random inputs for each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


def softmax_terms(logits, mass):
    shifted = logits - logits.max(-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return -(mass * log_p).sum(-1), [np.exp(log_p) * mass.sum(-1, keepdims=True) - mass]


def adjusted_logs(logits, softcap=None, temperature=1):
    """The adjusted logits' log-softmax, their logsumexp, and their slope against the given ones."""
    capped = logits if softcap is None else softcap * np.tanh(logits / softcap)
    slope = 1 if softcap is None else 1 / np.cosh(logits / softcap) ** 2
    logsumexp = np.logaddexp.reduce(capped / temperature, -1, keepdims=True)
    return capped / temperature - logsumexp, logsumexp, slope / temperature


def entropy(logits, **adjustments):
    log_p, _, slope = adjusted_logs(logits, **adjustments)
    terms = -(np.exp(log_p) * log_p).sum(-1)
    return terms, [-np.exp(log_p) * (log_p + terms[..., None]) * slope], None


def cross_entropy(
    logits,
    targets,
    ignore_index=-100,
    label_smoothing=0,
    class_weights=None,
    z_loss=0,
    **adjustments,
):
    classes = logits.shape[-1]
    weights = np.ones(classes) if class_weights is None else class_weights
    kept, divisor = True, None
    if targets.dtype.kind == "i":
        kept = (targets != ignore_index)[..., None]
        targets = (targets[..., None] == np.arange(classes)) & kept
        divisor = (targets * weights).sum()
    mass = kept * weights * ((1 - label_smoothing) * targets + label_smoothing / classes)
    if not (z_loss or adjustments):
        return *softmax_terms(logits, mass), divisor
    log_p, logsumexp, slope = adjusted_logs(logits, **adjustments)
    terms, (gradient,) = softmax_terms(log_p, mass)
    terms = terms + (kept * z_loss * logsumexp**2)[..., 0]
    return terms, [(gradient + kept * 2 * z_loss * logsumexp * np.exp(log_p)) * slope], divisor


def binary_cross_entropy(logits, targets, positive_weight=1):
    if_yes, if_no = np.logaddexp(0, -logits), np.logaddexp(0, logits)
    yes, no = positive_weight * targets, 1 - targets
    return yes * if_yes + no * if_no, [no * np.exp(-if_yes) - yes * np.exp(-if_no)], None


def mse(predictions, targets):
    return (predictions - targets) ** 2, [2 * (predictions - targets)], None


def mae(predictions, targets):
    return abs(predictions - targets), [np.sign(predictions - targets)], None


def huber(predictions, targets, delta=1):
    size = abs(predictions - targets)
    q = np.minimum(size, delta)
    return q * q / 2 + delta * (size - q), [q * np.sign(predictions - targets)], None


def contrastive(a, b, similar, margin=1):
    distance = np.sqrt(((a - b) ** 2).sum(-1) + 1e-12)
    stretch = np.where(similar, distance, np.minimum(distance - margin, 0))
    gradient = (stretch / distance)[..., None] * (a - b)
    return stretch**2 / 2, [gradient, -gradient], None


def info_nce(queries, keys, temperature=0.07):
    lengths = [np.sqrt((x * x).sum(1, keepdims=True) + 1e-12) for x in (queries, keys)]
    q, k = queries / lengths[0], keys / lengths[1]
    terms, (slopes,) = softmax_terms(q @ k.T / temperature, np.eye(len(q)))
    pulls = zip((slopes @ k, slopes.T @ q), (q, k), lengths, strict=True)
    gradients = [(g - u * (g * u).sum(1, keepdims=True)) / n / temperature for g, u, n in pulls]
    return terms, gradients, None


def gaussian_kl(mean, log_variance):
    terms = (mean**2 + np.expm1(log_variance) - log_variance).sum(-1) / 2
    return terms, [mean, np.expm1(log_variance) / 2], None


def widen(item):
    is_float = isinstance(item, np.ndarray) and item.dtype.kind == "f"
    return item.astype(np.float64) if is_float else item


def evaluate(name, inputs, options, reduction="mean", upstream=1):
    """The value, and a list of gradients."""
    options = {key: widen(option) for key, option in options.items()}
    terms, gradients, divisor = globals()[name](*map(widen, inputs), **options)
    if reduction == "none":
        factor = np.asarray(upstream, np.float64)
        factor = factor[..., None] if terms.shape != inputs[0].shape else factor
        return terms, [factor * gradient for gradient in gradients]
    divisor = 1 if reduction == "sum" else terms.size if divisor is None else divisor
    share = 1 / divisor if divisor else 0
    return terms.sum() * share, [upstream * share * gradient for gradient in gradients]


def linear_cross_entropy(
    inputs, weight, targets, bias=None, reduction="mean", upstream=1, **options
):
    """The value, and a list of gradients."""
    inputs, weight = inputs.astype(np.float64), weight.astype(np.float64)
    logits = inputs @ weight.T + (0 if bias is None else bias.astype(np.float64))
    value, (slopes,) = evaluate("cross_entropy", (logits, targets), options, reduction, upstream)
    rows = slopes.reshape(-1, len(weight))
    gradients = [slopes @ weight, rows.T @ inputs.reshape(len(rows), inputs.shape[-1]), rows.sum(0)]
    return value, gradients[: 2 if bias is None else 3]


class Case(NamedTuple):
    title: str
    name: str
    others: Callable  # the inputs after the first, from a generator and the shape
    options: Callable = lambda rng, shape: {}
    gradient_count: int = 1

    def __str__(self):
        return self.title

    def sample(self, shape, dtype, seed=0):
        """Inputs and options."""
        rng = np.random.default_rng(seed)

        def cast(item):
            return np.asarray(item, dtype) if np.asarray(item).dtype.kind == "f" else np.array(item)

        inputs = [2 * rng.normal(size=shape), *self.others(rng, shape)]
        options = self.options(rng, shape).items()
        return list(map(cast, inputs)), {k: cast(v) if np.ndim(v) else v for k, v in options}


def _classes(rng, shape):
    classes = rng.integers(shape[-1], size=shape[:-1])
    ignored = np.arange(np.size(classes)).reshape(shape[:-1]) % 5 == 1
    return [np.where(ignored, -100, classes)]


def _probabilities(rng, shape):
    return [rng.dirichlet(np.ones(shape[-1]), shape[:-1])]


def _normal(rng, shape):
    return [rng.normal(size=shape)]


def _uniform(rng, shape):
    return [rng.random(shape)]


def _pairs(rng, shape):
    return [rng.normal(size=shape), rng.random(shape[:-1]) < 0.5]


def _weights(rng, shape):
    return {"class_weights": 0.5 + rng.random(shape[-1])}


def _smoothed(rng, shape):
    return {"label_smoothing": 0.2, **_weights(rng, shape)}


def _adjusted(rng, shape):
    return {"softcap": 3.0, "z_loss": 0.01, **_smoothed(rng, shape)}


def _positive_weights(rng, shape):
    return {"positive_weight": 0.5 + rng.random(shape[-1])}


CASES = [
    Case("classes", "cross_entropy", _classes),
    Case("weighted", "cross_entropy", _classes, _weights),
    Case("smoothed", "cross_entropy", _classes, lambda *_: {"label_smoothing": 0.1}),
    Case("smoothed-weighted", "cross_entropy", _classes, _smoothed),
    Case("probabilities", "cross_entropy", _probabilities),
    Case("probabilities-smoothed", "cross_entropy", _probabilities, _smoothed),
    Case("binary", "binary_cross_entropy", _uniform, lambda *_: {"positive_weight": 1.5}),
    Case("binary-weighted", "binary_cross_entropy", _uniform, _positive_weights),
    Case("mse", "mse", _normal),
    Case("mae", "mae", _normal),
    Case("huber", "huber", _normal, lambda *_: {"delta": 0.7}),
    Case("contrastive", "contrastive", _pairs, lambda _, s: {"margin": 4.0 * s[-1] ** 0.5}, 2),
    Case("gaussian_kl", "gaussian_kl", _normal, gradient_count=2),
    Case("z-loss", "cross_entropy", _classes, lambda *_: {"z_loss": 0.1}),
    Case("capped", "cross_entropy", _classes, _adjusted),
    Case("capped-probabilities", "cross_entropy", _probabilities, _adjusted),
]
INFO_NCE = Case("info_nce", "info_nce", _normal, lambda *_: {"temperature": 0.3}, 2)
