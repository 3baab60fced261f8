"""Pytrees to train, and the places that their leaves can be in."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def mesh(axis_type=AxisType.Auto):
    devices = np.reshape(jax.devices("cpu")[::-1], (2, 2))
    return Mesh(devices, ("x", "y"), axis_types=(axis_type,) * 2)


def sharded(*axes, axis_type=AxisType.Auto, **options):
    return lambda array: jax.device_put(array, NamedSharding(mesh(axis_type), P(*axes), **options))


PLACES = {
    "uncommitted": jnp.asarray,
    "last device": lambda array: jax.device_put(array, jax.devices("cpu")[-1]),
    "replicated": sharded(),
    "rows": sharded(("x", "y")),
    "columns, replicated twice": sharded(None, "y"),
    "tiles": sharded("y", "x"),
    "explicit rows": sharded("x", axis_type=AxisType.Explicit),
    "pinned": sharded("x", memory_kind="pinned_host"),
}


def random_tree(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.standard_normal(shape).astype(dtype)

    return {
        "embedding": PLACES["tiles"](normal(12, 8)),
        "layers": [
            {"weight": PLACES["rows"](normal(8, 5)), "bias": PLACES["replicated"](normal(5))}
            for _ in range(2)
        ],
        "scale": PLACES["replicated"](normal()),
    }


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def everything(optimizer):
    return bits(optimizer.parameters), bits(optimizer.state())
