"""A step goes on from the pytree that it is given, alone or together with other optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pyrift
from pyrift import InvalidArgumentError, NonFiniteError
from pyrift.jax import SGD, AdamW, _mirror, step_together
from tests.jax.trees import bits, everything, random_tree


def clamp(tree):
    return jax.tree.map(lambda leaf: jnp.clip(leaf, -0.5, 0.5), tree)


def test_clamped_parameters_follow_optax():
    ours = theirs = random_tree(0)
    optimizer, peer = SGD(ours, learning_rate=0.1, momentum=0.9), optax.sgd(0.1, 0.9)
    state = peer.init(theirs)
    for step in range(1, 5):
        ours = clamp(optimizer.step(random_tree(step), ours)[0])
        updates, state = peer.update(random_tree(step), state)
        theirs = clamp(optax.apply_updates(theirs, updates))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), ours, theirs)


def test_only_changed_leaves_are_read(monkeypatch):
    optimizer, read, mirror = AdamW(random_tree(0)), [], _mirror.mirror
    parameters, _ = optimizer.step(random_tree(1))
    monkeypatch.setattr(_mirror, "mirror", lambda x, name: read.append(name) or mirror(x, name))
    parameters["embedding"].delete()  # as donating it would
    parameters, _ = optimizer.step(random_tree(2), parameters)
    optimizer.step(random_tree(3), parameters | {"scale": jnp.float32(2)})
    assert read == ["scale"]


def test_frozen_and_untrained_leaves_take_edits_too():
    optimizer = SGD({"count": jnp.int32(0), "frozen": jnp.ones(()), "w": 1.0}, learning_rate=1)
    edited = {"count": jnp.int32(3), "frozen": jnp.zeros(()), "w": 5.0}
    parameters, _ = optimizer.step({"count": None, "frozen": None, "w": 1.0}, edited)
    assert parameters == {"count": 3, "frozen": 0, "w": 4}


@pytest.mark.parametrize("on_nonfinite", ["raise", "skip"])
def test_a_refused_step_takes_no_edits_and_a_skipped_one_keeps_them(on_nonfinite):
    optimizer = AdamW(random_tree(0) | {"n": jnp.int32(0)}, on_nonfinite=on_nonfinite)
    before, bad = everything(optimizer), random_tree(1) | {"scale": jnp.nan, "n": None}
    edited = clamp(random_tree(0)) | {"n": jnp.int32(1)}
    if on_nonfinite == "skip":
        assert bits(optimizer.step(bad, edited)[0]) == bits(edited)
        return
    with pytest.raises(NonFiniteError):
        optimizer.step(bad, edited)
    jax.tree.map(lambda leaf: leaf.delete(), optimizer.parameters)  # so they are made anew
    assert everything(optimizer) == before


@pytest.mark.parametrize("edit", [{"scale": jnp.inf}, {"scale": np.ones(2)}, {"extra": 1.0}])
def test_a_bad_edit_changes_nothing(edit):
    optimizer = AdamW(random_tree(0))
    before = everything(optimizer)
    with pytest.raises(pyrift.RiftError):
        optimizer.step(random_tree(1), random_tree(2) | edit)
    assert everything(optimizer) == before


@pytest.mark.parametrize("rate", [3e-4, 1, np.float32(3e-4), optax.constant_schedule(3e-4)])
def test_a_rate_in_the_place_of_the_parameters_is_refused(rate):
    with pytest.raises(InvalidArgumentError, match=r"AdamW\(parameters, learning_rate="):
        AdamW(rate)


def test_optimizers_that_step_together_share_a_norm_and_a_verdict():
    pair = [SGD(jnp.zeros(()), learning_rate=1, maximum_gradient_norm=1) for _ in range(2)]
    with pytest.raises(NonFiniteError):
        step_together(pair, [3.0, jnp.nan], [jnp.ones(()), None])
    assert [optimizer.parameters for optimizer in pair] == [0, 0]
    trees, stats = step_together(pair, [3.0, 4.0], [None, jnp.ones(())])
    assert (stats.gradient_norm, trees) == (5, pytest.approx([-0.6, 0.2]))


def test_a_spike_is_scaled_down_and_counted():
    optimizer = SGD({"w": jnp.zeros(())}, learning_rate=1)
    for gradient in [1.0] * 20 + [1e6]:
        parameters, _ = optimizer.step({"w": gradient})
    assert (parameters["w"], optimizer.spike_count) == (pytest.approx(-21), 1)
    assert optimizer.gradient_norms() == {"w": 1e6}
    assert repr(optimizer).startswith("SGD(1 parameter, learning_rate=1.0, ")


def test_a_checkpoint_holds_counters_keys_and_masks(tmp_path):
    def tree(number, size=2):
        mask = jnp.float32([0, -jnp.inf])
        counts = jnp.full(size, number), np.int8(number), np.zeros(0, bool)
        return {"counts": counts, "key": jax.random.key(number), "mask": mask, "name": str(number)}

    first, second, third = (SGD(t, validation="gradients") for t in (tree(0), tree(0), tree(0, 3)))
    first.parameters = tree(7)
    first.save_checkpoint(tmp_path / "file")
    second.load_checkpoint(tmp_path / "file")
    expected = tree(7) | {"name": "0"}
    assert jax.tree.all(jax.tree.map(lambda a, b: np.all(a == b), second.parameters, expected))
    with pytest.raises(pyrift.CheckpointError, match=r"'counts\.0' is \['int32', \[2\]\], not"):
        third.load_checkpoint(tmp_path / "file")


def test_options_resume_as_in_the_core(tmp_path):
    groups = [pyrift.jax.Group(lambda name, leaf: leaf.ndim < 2, weight_decay=0)]
    first, second = (AdamW(random_tree(seed), groups=groups) for seed in (0, 1))
    first.learning_rate, first.groups[1].learning_rate_scale = 1e-5, 0
    first.save_checkpoint(tmp_path / "file")
    second.load_checkpoint(tmp_path / "file")
    assert bits(second.step(random_tree(2))) == bits(first.step(random_tree(2)))
