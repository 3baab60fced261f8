"""Adafactor over a pytree."""

import jax
import jax.numpy as jnp
import numpy as np

import pyrift.jax
from tests.reference import adafactor as reference


def random_tree(seed):
    rng, shapes = np.random.default_rng(seed), {"kernel": (3, 8, 4), "bias": (4,)}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def test_a_leaf_that_is_sharded_by_rows_is_stepped_as_a_whole():
    mesh = jax.sharding.Mesh(jax.devices(), ["rows"])
    by_rows = jax.NamedSharding(mesh, jax.P(None, "rows"))

    def placed(tree):
        return {"kernel": jax.device_put(tree["kernel"], by_rows), "bias": jnp.array(tree["bias"])}

    expected, states = random_tree(0), {"kernel": {}, "bias": {}}
    optimizer = pyrift.jax.Adafactor(placed(expected))
    for count in (1, 2, 3):
        gradients = random_tree(count)
        parameters, _ = optimizer.step(placed(gradients))
        for name, gradient in gradients.items():
            arguments = expected[name], gradient, states[name], count
            expected[name], states[name] = reference.step({}, np.float32, *arguments)
            np.testing.assert_allclose(parameters[name], expected[name], rtol=1e-6, atol=1e-7)
    assert parameters["kernel"].sharding == by_rows
