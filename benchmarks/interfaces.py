"""The average, Schedule-Free, Adafactor and Muon through each Python interface, and at scale."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optax
import schedulefree  # type: ignore[import-untyped]
import torch
from optax import contrib

import pyrift
import pyrift.jax
import pyrift.torch
from averages import DECAY, fused_with_average, in_train_mode
from harness import Bench, Result, check_same_course, race
from pytrees import OptaxSteps, OurSteps, leaves_of
from steps import Field
from workloads import WORKLOADS, Shapes


class Feature(NamedTuple):
    rule: str
    options: dict[str, Any]
    in_torch: Callable[[list[Any]], Any]
    in_optax: Any  # does the same work, but by equations of its own


FEATURES = {
    "AdamW with ema_decay": Feature(
        "AdamW",
        {"ema_decay": DECAY},
        partial(fused_with_average, []),
        optax.chain(optax.adamw(1e-3), optax.ema(DECAY)),
    ),
    "AdamWScheduleFree": Feature(
        "AdamWScheduleFree",
        {},
        partial(in_train_mode, schedulefree.AdamWScheduleFree, foreach=False),
        contrib.schedule_free_adamw(),
    ),
    "Adafactor": Feature(
        "Adafactor", {}, torch.optim.Adafactor, optax.adafactor(1e-2, min_dim_size_to_factor=2)
    ),
    "Muon": Feature("Muon", {}, torch.optim.Muon, contrib.muon(1e-3)),
}


def _add_ours(field: Field, feature: Feature) -> None:
    """All clip to a norm of 1, and none zeroes the gradients."""
    rule, options = feature.rule, feature.options
    field.add_pyrift("", getattr(pyrift, rule), passed=True, maximum_gradient_norm=1, **options)
    dropin = partial(getattr(pyrift.torch, rule), max_grad_norm=1, **options)
    field.add_torch("torch.", partial(in_train_mode, dropin), clips=False, zeroes=False)
    if rule == "Muon":  # torch's layout, so that the results agree
        options = options | {"outputs_last": False}
    tree = getattr(pyrift.jax, rule)(leaves_of(field.start), maximum_gradient_norm=1, **options)
    field.contenders["jax."] = OurSteps(tree, leaves_of(field.gradients))


def _race(field: Field, feature: Feature) -> dict[str, float]:
    """After a product, NumPy's BLAS spins on the cores, and would slow the next contender."""
    together = dict(field.contenders)
    if feature.rule != "Muon":
        return race(field.bench, together)
    apart = {"": together.pop(""), "jax.": together.pop("jax.")}
    return race(field.bench, together) | race(field.bench, apart)


def interfaces(bench: Bench, workload: str) -> Iterator[Result]:
    for name, feature in FEATURES.items():
        field = Field(bench, workload)
        _add_ours(field, feature)
        ours: dict[str, Any] = dict(field.contenders)
        field.add_torch("torch's, clipped", feature.in_torch, zeroes=False)
        arrays = map(leaves_of, (field.start, field.gradients))
        field.contenders["optax's, clipped"] = OptaxSteps(feature.in_optax, *arrays)
        times = _race(field, feature)
        *own, theirs = field.values
        for values in (*own, map(np.array, ours["jax."].parameters)):
            check_same_course(list(map(torch.as_tensor, values)), theirs, field.start)
        for prefix in ours:
            peer = "optax's, clipped" if prefix == "jax." else "torch's, clipped"
            yield Result(prefix + name, workload, times[prefix], peer, times[peer])


def _lengthened(shapes: Shapes) -> Shapes:
    """Muon's work is in step with a matrix's longer side, and with the square of its shorter."""
    return [(10 * a, b) if a > b else (a, 10 * b) for a, b in shapes]


def ten_times(bench: Bench, workload: str) -> Iterator[Result]:
    """Only the smaller partly fits the caches, so the larger may take a quarter longer."""
    shapes, peer = WORKLOADS[workload](), "10 times a tenth"
    larger = {"elements": _lengthened(shapes), "tensors": 10 * shapes}
    for kind, large in larger.items():
        fields = Field(bench, workload), Field(bench, workload, shapes=large)
        for name, feature in FEATURES.items():
            for field in fields:
                field.values.clear()
                _add_ours(field, feature)
            tenth, whole = (_race(field, feature) for field in fields)
            for prefix in whole:
                size = f"{workload}, 10x the {kind}"
                yield Result(prefix + name, size, whole[prefix], peer, 10 * tenth[prefix], 0.8)
