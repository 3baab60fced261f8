"""Muon over pytrees, against optax's and the oracle."""

import jax
import numpy as np
import optax

import pyrift.jax
from tests.reference import muon_oracle


def tree_of(seed, shapes):
    rng = np.random.default_rng(seed)
    return {n: jax.numpy.asarray(rng.standard_normal(s, np.float32)) for n, s in shapes.items()}


def assert_moved_alike(found, expected, start):
    for name, first in start.items():
        moved = np.linalg.norm(expected[name] - first)
        assert np.linalg.norm(found[name] - expected[name]) < 0.01 * moved, name


def test_dense_kernels_move_as_under_optax():
    shapes = {"up": (16, 64), "down": (64, 16)}
    start = theirs = tree_of(0, shapes)
    ours = pyrift.jax.Muon(start, learning_rate=0.1, weight_decay=0)
    peer = optax.contrib.muon(0.1, weight_decay=0)
    gradients = tree_of(1, shapes)  # optax corrects its momentum for bias, which a first step hides
    updates, _ = peer.update(gradients, peer.init(theirs), theirs)
    assert_moved_alike(ours.step(gradients)[0], optax.apply_updates(theirs, updates), start)


def test_a_convolution_has_its_outputs_last():
    start, gradients = (tree_of(seed, {"kernel": (3, 3, 2, 24)}) for seed in (0, 1))
    found, _ = pyrift.jax.Muon(start, learning_rate=0.1).step(gradients)
    flat = [np.reshape(each["kernel"], (18, 24)).T for each in (start, gradients)]
    exact, _ = muon_oracle.update(flat[0], 0, flat[1], {"learning_rate": 0.1})
    assert_moved_alike(found, {"kernel": exact.T.reshape(3, 3, 2, 24)}, start)


def test_muon_with_adamw_trains_and_resumes(tmp_path):
    shapes = {"embedding": (9, 4), "kernel": (4, 6), "bias": (6,)}
    start = tree_of(0, shapes) | {"count": 3}
    groups = [pyrift.jax.Group(lambda name, _: name == "kernel", learning_rate_scale=2)]
    first, second = (pyrift.jax.muon_with_adamw(start, groups=groups) for _ in range(2))
    gradients = tree_of(1, shapes) | {"count": None}
    first.learning_rate = 0.05
    found, stats = first.step(gradients, start)
    own = {"learning_rate": 0.1, "match_rms_adamw": True}
    exact, _ = muon_oracle.update(start["kernel"], 0, gradients["kernel"], own)
    assert_moved_alike(found, {"kernel": exact}, {"kernel": start["kernel"]})
    np.testing.assert_allclose(
        found["bias"], start["bias"] - 0.05 * np.sign(gradients["bias"]), 1e-4
    )
    assert stats.clip_scale < 1 and first.optimizers[0].outputs_last
    full = first.full_values()
    assert all(np.array_equal(full[name], found[name]) for name in shapes)

    first.save_checkpoint(tmp_path / "saved")
    second.load_checkpoint(tmp_path / "saved")
    for ours, resumed in zip(
        *(jax.tree.leaves(o.step(gradients)[0]) for o in (first, second)), strict=True
    ):
        assert np.array_equal(ours, resumed)
