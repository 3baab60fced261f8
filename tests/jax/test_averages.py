"""The average and Schedule-Free over pytrees, against optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pyrift.jax


def tree(seed, dtype=jnp.float32):
    numbers = jax.random.normal(jax.random.key(seed), (12,), dtype)
    return {"w": numbers[:8].reshape(2, 4), "b": numbers[8:]}


def assert_near(ours, theirs, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), ours, theirs)


def test_the_average_is_a_pytree_apart_from_the_parameters():
    parameters = tree(0) | {"count": jnp.int32(7)}
    optimizer, expected = pyrift.jax.Adam(parameters, learning_rate=0.1, ema_decay=0.75), None
    for step in range(1, 5):
        parameters, _ = optimizer.step(tree(step) | {"count": None}, parameters)
        expected = optax.incremental_update(parameters, expected or parameters, 0.25)
        with optimizer.averaged_parameters() as averaged:
            assert optimizer.parameters["w"] is parameters["w"]
        assert_near(averaged, expected)
    assert_near(optimizer.step({"w": None, "b": None, "count": None})[0], parameters, 0)
    assert_near(averaged, expected)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_schedule_free_is_optaxs_and_resumes_from_either_mode(mode, tmp_path):
    ours = theirs = tree(0)
    options = {"learning_rate": 0.05, "weight_decay": 0.1}
    optimizer = pyrift.jax.AdamWScheduleFree(ours, **options)
    peer = optax.contrib.schedule_free_adamw(**options)
    state = peer.init(theirs)
    for step in range(1, 7):
        if step == 4:
            getattr(optimizer, mode)()
            optimizer.save_checkpoint(tmp_path / "run")
            optimizer = pyrift.jax.AdamWScheduleFree(tree(9), **options)
            optimizer.load_checkpoint(tmp_path / "run")
            ours = optimizer.train()
        ours, _ = optimizer.step(tree(step), ours)
        updates, state = peer.update(tree(step), state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    assert_near(ours, theirs)
    evaluated = optimizer.eval()
    assert_near(evaluated, optax.contrib.schedule_free_eval_params(state, theirs))
    with pytest.raises(pyrift.InvalidArgumentError, match="eval mode"):
        optimizer.step(tree(7), evaluated)
    assert_near(optimizer.train(), theirs)
