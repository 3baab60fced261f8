"""`full_values` gives a pytree of 16-bit leaves as training follows it."""

import jax.numpy as jnp
import numpy as np
import pytest

from pyrift.jax import AdamW
from tests.jax.trees import PLACES, bits

GRID = np.arange(32, dtype=np.float32).reshape(4, 8)


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_they_follow_a_float32_run(place):
    def train(dtype):
        tree = {"w": place(GRID.astype(dtype)), "host": GRID.astype(dtype), "count": jnp.arange(3)}
        optimizer = AdamW(tree | {"wide": jnp.ones(2)}, learning_rate=1e-4)
        optimizer.step({"w": GRID, "host": GRID, "count": None, "wide": np.ones(2)})
        return optimizer

    found, expected = train(jnp.bfloat16).full_values(), train(np.float32).parameters
    assert bits(found) == bits(expected)
    assert (found["w"].dtype, found["w"].sharding) == (np.float32, expected["w"].sharding)
    assert isinstance(found["host"], np.ndarray)
