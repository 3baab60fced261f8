"""The import and a step survive the loss of any private interface of JAX."""

import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pyrift import InvalidArgumentError
from pyrift.jax import SGD, _private
from tests.jax.trees import PLACES, bits

NAMES = re.findall(r'_find\("(.*?)"\)', Path(_private.__file__).read_text())


@pytest.fixture(params=[*([name] for name in NAMES), NAMES], ids=[*NAMES, "all"])
def without(request, monkeypatch):
    """JAX itself needs these, so they are gone only while the module is imported."""
    with monkeypatch.context() as patch:
        for name in request.param:
            module, attribute = name.split(":")
            patch.delattr(pkgutil.resolve_name(module), attribute)
        importlib.reload(_private)
    yield
    importlib.reload(_private)


def form(leaf):
    return jax.typeof(leaf), leaf.sharding, leaf.committed


def test_this_version_of_jax_has_them_all():
    assert len(NAMES) == 4
    assert all(map(_private._find, NAMES))


def test_a_step_keeps_numbers_types_and_places(without):
    tree = {name: put(np.ones((4, 4), np.float32)) for name, put in PLACES.items()}
    tree |= {"weak": jnp.asarray(1.0), "half": jnp.ones(3, jnp.bfloat16), "big": jnp.ones(1 << 18)}
    with jax.enable_x64():
        tree["double"] = jnp.ones(2, jnp.float64)
    optimizer = SGD(tree, learning_rate=0.25)
    first, _ = optimizer.step(tree)
    second, _ = optimizer.step(tree, first)
    assert jax.tree.map(form, second) == jax.tree.map(form, tree)
    for stepped, expected in (first, 0.75), (second, 0.5):
        assert bits(stepped) == bits(jax.tree.map(lambda x, e=expected: np.full_like(x, e), tree))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
def test_a_traced_step_is_still_refused(without, transform):
    ones = jnp.ones(2)
    optimizer = SGD(ones)
    with pytest.raises(InvalidArgumentError, match="jit, grad, vmap"):
        transform(lambda x: optimizer.step(ones if transform is jax.jit else x))(ones)
    assert optimizer.step_count == 0


def test_a_private_call_that_takes_other_arguments_is_passed_over(monkeypatch):
    monkeypatch.setattr(_private, "_batched_device_put", lambda: None)
    assert SGD(jnp.ones(1), learning_rate=1).step(jnp.ones(1))[0] == 0
