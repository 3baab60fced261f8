"""The rules against optax, groups, refused steps and checkpoints."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pyrift
from pyrift import CheckpointError, InvalidArgumentError, NonFiniteError
from pyrift.jax import SGD, Adagrad, Adam, AdamW, Group, Lion, RMSProp, _private
from tests.jax.trees import bits, everything, random_tree

CLIP = optax.clip_by_global_norm(1.0)
PEERS = {
    AdamW: ({}, optax.chain(CLIP, optax.adamw(1e-3, weight_decay=0.01))),
    Adam: (
        {"weight_decay": 0.1, "beta1": 0.8},
        optax.chain(CLIP, optax.add_decayed_weights(0.1), optax.adam(1e-3, b1=0.8)),
    ),
    SGD: ({"momentum": 0.9, "nesterov": True}, optax.sgd(1e-3, 0.9, nesterov=True)),
    RMSProp: ({"centered": True}, optax.rmsprop(1e-2, 0.99, eps_in_sqrt=False, centered=True)),
    Lion: ({"weight_decay": 0.5}, optax.lion(1e-4, weight_decay=0.5)),
    # optax adds its epsilon under the root.
    Adagrad: ({"initial_accumulator_value": 0.1}, optax.adagrad(1e-2, 0.1, eps=0)),
}


def assert_follows(optimizer, peer, steps, before_step=lambda: None):
    """optax runs in float64. The gradients are clipped on even steps only."""
    with jax.enable_x64():
        expected = jax.tree.map(np.float64, random_tree(0))
        state, update = peer.init(expected), jax.jit(peer.update)
    for step in range(steps):
        size = np.float32(0.01 if step % 2 else 1)
        gradients = jax.tree.map(size.__mul__, jax.device_get(random_tree(step + 1)))
        placed = jax.device_put(gradients, jax.tree.map(lambda x: x.sharding, random_tree(0)))
        before_step()
        parameters, stats = optimizer.step(placed)
        exact = jax.tree.map(np.float64, gradients)
        with jax.enable_x64():
            updates, state = update(exact, state, expected)
        expected = jax.tree.map(np.add, expected, jax.device_get(updates))
        norm = np.linalg.norm(np.concatenate(jax.tree.leaves(exact), axis=None))
        assert (stats.step, stats.gradient_norm) == (step + 1, pytest.approx(norm))
    for ours, theirs in zip(*map(jax.tree.leaves, (parameters, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("rule", PEERS)
def test_matches_optax_over_100_steps(rule):
    options, peer = PEERS[rule]
    assert_follows(rule(random_tree(0), **options), peer, 100)


def test_groups_and_a_schedule_match_optax():
    groups = [
        Group(lambda name, leaf: leaf.ndim < 2, weight_decay=0),
        Group(lambda name, leaf: name.startswith("layers."), learning_rate_scale=0.1),
    ]
    optimizer = AdamW(random_tree(0), groups=groups, weight_decay=0.5)
    assert [group.weight_decay for group in optimizer.groups] == [0, 0.5, 0.5]
    optimizer.groups[2].beta1 = 0.5

    def rate(step):
        return 0.1 / (1 + step)

    def set_rate():
        optimizer.learning_rate = rate(optimizer.step_count)

    rules = {
        0: optax.adam(rate),
        1: optax.adamw(lambda step: rate(step) / 10, weight_decay=0.5),
        2: optax.adamw(rate, b1=0.5, weight_decay=0.5),
    }
    labels = {"embedding": 2, "layers": [{"weight": 1, "bias": 0}] * 2, "scale": 0}
    assert_follows(optimizer, optax.chain(CLIP, optax.partition(rules, labels)), 10, set_rate)


@pytest.mark.parametrize("rule", PEERS)
def test_options_are_those_of_the_core(rule):
    optimizer = rule(jnp.ones(2))
    assert optimizer.options == getattr(pyrift, rule.__name__)([np.ones(2)]).options
    assert {"learning_rate", "state", "parameters"} <= set(dir(optimizer))
    with pytest.raises(AttributeError, match="learning_rat"):
        optimizer.learning_rat = 1
    with pytest.raises(InvalidArgumentError, match="no option 'b1'"):
        rule(jnp.ones(2), b1=0.9)


def test_bad_groups_are_refused():
    with pytest.raises(InvalidArgumentError, match="group 0 selects no"):
        SGD(random_tree(0), groups=[Group(lambda name, leaf: name == "bais")])
    with pytest.raises(InvalidArgumentError, match=r"pyrift\.jax\.Group"):
        SGD(random_tree(0), groups=[pyrift.Group([])])
    with pytest.raises(InvalidArgumentError, match="function"):
        Group(["scale"])


def test_gradient_scale_undoes_loss_scaling():
    parameters, _ = SGD(jnp.zeros(1), learning_rate=1).step(jnp.ones(1), gradient_scale=0.25)
    assert parameters == -0.25


@pytest.mark.parametrize("on_nonfinite", ["raise", "skip"])
def test_a_nan_changes_nothing_and_publishes_nothing(on_nonfinite):
    optimizer, twin = AdamW(random_tree(0), on_nonfinite=on_nonfinite), AdamW(random_tree(0))
    last, _ = optimizer.step(random_tree(1))
    twin.step(random_tree(1))
    bad = random_tree(2)
    bad["layers"][1]["weight"] = bad["layers"][1]["weight"].at[7, 4].set(jnp.nan)
    if on_nonfinite == "raise":
        with pytest.raises(NonFiniteError, match=r"layers\.1\.weight"):
            optimizer.step(bad)
        now = optimizer.parameters
    else:
        now, stats = optimizer.step(bad)
        assert stats.skipped
    assert jax.tree.map(id, now) == jax.tree.map(id, last)
    assert everything(optimizer) == everything(twin)
    assert bits(optimizer.step(random_tree(3))) == bits(twin.step(random_tree(3)))


@pytest.mark.parametrize("failure", [jax.errors.JaxRuntimeError("no room"), KeyboardInterrupt()])
def test_a_failure_while_placing_loses_nothing(failure, monkeypatch):
    optimizer, twin, gradients = Adam(random_tree(0)), Adam(random_tree(0)), random_tree(1)
    earlier = optimizer.parameters
    twin.step(gradients)
    place, calls = _private._batched_device_put, iter(range(10))

    def fail_third(*arguments, **keywords):
        if next(calls) == 2:
            raise failure
        return place(*arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(type(failure)) as raised:
        patch.setattr(_private, "_batched_device_put", fail_third)
        optimizer.step(gradients)
    if isinstance(failure, Exception):
        assert "step is complete" in raised.value.__notes__[0]
    assert everything(optimizer) == everything(twin)
    assert bits(earlier) == bits(random_tree(0))


@pytest.mark.parametrize(
    ("dtype", "precision"), [(np.float32, "float32"), (jnp.bfloat16, "int8")], ids=str
)
def test_a_resumed_run_is_the_same_bit_for_bit(dtype, precision, tmp_path):
    path, rng = tmp_path / "run.riftckpt", np.random.default_rng(0)

    def train(optimizer, rng):
        for _ in range(3):
            optimizer.step(random_tree(rng.integers(1000), dtype))

    optimizer = AdamW(random_tree(0, dtype), state_precision=precision)
    train(optimizer, rng)
    optimizer.save_checkpoint(path, rng=rng, batch_position=7, metadata={"epoch": 1})
    resumed = AdamW(random_tree(1, dtype), state_precision=precision)
    other_rng = np.random.default_rng(1)
    earlier = resumed.parameters
    loaded = resumed.load_checkpoint(str(path), rng=other_rng)
    assert loaded[:3] == (3, 7, {"epoch": 1})
    assert everything(resumed) == everything(optimizer)
    assert bits(earlier) == bits(random_tree(1, dtype))
    train(optimizer, rng)
    train(resumed, other_rng)
    assert everything(resumed) == everything(optimizer)


def test_checkpoints_pass_to_and_from_numpy(tmp_path):
    path, weights = tmp_path / "run.riftckpt", {"layer.w": np.zeros(2, np.float32)}
    optimizer, core = Adam({"layer": {"w": jnp.ones(2)}}), pyrift.Adam(weights)
    optimizer.step({"layer": {"w": jnp.ones(2)}})
    optimizer.save_checkpoint(path)
    pyrift.load_checkpoint(path, weights, core)
    assert everything(optimizer) == (bits(weights), bits(core.state()))

    pyrift.save_checkpoint(path, {"layer.w": np.float32([3, 4])})
    before = everything(optimizer)
    with pytest.raises(CheckpointError, match="without an optimizer"):
        optimizer.load_checkpoint(path)
    assert everything(optimizer) == before
    optimizer.load_checkpoint(path, state=False)
    assert everything(optimizer) == (bits(np.float32([3, 4])), before[1])


def test_a_checkpoints_metadata_takes_jax_arrays(tmp_path):
    optimizer, metadata = SGD(jnp.ones(2)), {"loss": jnp.float32(0.25), "key": jnp.uint32([0, 7])}
    optimizer.save_checkpoint(tmp_path / "file", batch_position=jnp.int32(3), metadata=metadata)
    saved = optimizer.load_checkpoint(tmp_path / "file")
    assert (saved.batch_position, saved.metadata) == (3, {"loss": 0.25, "key": [0, 7]})


@pytest.mark.parametrize("function", [pyrift.save_checkpoint, pyrift.load_checkpoint])
def test_the_cores_checkpoint_functions_point_to_the_methods(function, tmp_path):
    optimizer = SGD(jnp.ones(2))
    with pytest.raises(InvalidArgumentError, match="optimizer's own save_checkpoint"):
        function(tmp_path / "file", optimizer.parameters, optimizer)


def test_values_and_state_can_be_moved_to_another_optimizer():
    optimizer, other = Adam(random_tree(0)), Adam(random_tree(1))
    other.parameters, _ = optimizer.step(random_tree(2))
    other.load_state(optimizer.state())
    assert bits(other.step(random_tree(3))) == bits(optimizer.step(random_tree(3)))


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (np.float32("nan"), "'scale' is not finite"),
        (np.ones(1, np.float32), r"'scale' cannot change from float32\[\] to float32\[1\]"),
        (np.float16(1), "to float16"),
        (None, "to untrained"),
    ],
)
def test_bad_new_values_change_nothing(scale, message):
    optimizer = SGD(random_tree(0))
    with pytest.raises(pyrift.RiftError, match=message):
        optimizer.parameters = random_tree(1) | {"scale": scale}
    assert bits(optimizer.step(jax.tree.map(jnp.zeros_like, random_tree(0)))[0]) == bits(
        random_tree(0)
    )


@pytest.mark.parametrize("subtree", [None, {"w": np.ones(2)}])
def test_an_untrained_leaf_can_be_replaced_but_only_by_a_leaf(subtree):
    optimizer = SGD({"count": jnp.int32(0), "w": jnp.ones(())})
    optimizer.parameters = {"count": jnp.int32(1), "w": jnp.ones(())}
    with pytest.raises(InvalidArgumentError, match="'count' cannot change from a leaf"):
        optimizer.parameters = {"count": subtree, "w": jnp.zeros(())}
    assert optimizer.parameters == {"count": 1, "w": 1}


def test_threads_take_turns():
    optimizer, ones = SGD(jnp.zeros(50_000), learning_rate=1), jnp.ones(50_000)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(optimizer.step, [ones] * 60))
    assert all((np.asarray(values) == -stats.step).all() for values, stats in results)


def test_a_closed_optimizer_is_refused_and_its_arrays_live_on():
    with SGD(jnp.zeros(1 << 19), learning_rate=1) as optimizer:
        parameters, _ = optimizer.step(jnp.ones(1 << 19))
    optimizer.close()
    assert optimizer.closed and (parameters == -1).all()
    with pytest.raises(InvalidArgumentError, match="closed"):
        optimizer.step(parameters)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(optimizer)


def test_pyrift_alone_does_not_import_jax():
    script = "import sys, pyrift; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
