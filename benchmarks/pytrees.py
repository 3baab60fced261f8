"""pyrift.jax against optax, on JAX's CPU platform."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

import pyrift.jax
from harness import Bench, Contender, Result, check_agreement, race, target_for
from workloads import WORKLOADS


def jax_adamw(bench: Bench, workload: str) -> Iterator[Result]:
    """Each side goes from JAX gradients to JAX parameters that are ready."""
    shapes, cpu = WORKLOADS[workload](), jax.devices("cpu")[0]

    def random(seed: int) -> list[jax.Array]:
        return [jax.device_put(each.numpy(), cpu).copy() for each in bench.random(shapes, seed)]

    gradients, theirs = random(seed=2), random(seed=1)
    optimizer = pyrift.jax.AdamW(theirs)
    ours = optimizer.parameters
    chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, weight_decay=0.01))
    state = jax.device_put(chain.init(theirs), cpu)

    def update(parameters: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
        updates, state = chain.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step_ours() -> None:
        nonlocal ours
        ours, _ = optimizer.step(gradients)
        jax.block_until_ready(ours)

    def step_theirs() -> None:
        nonlocal theirs, state
        theirs, state = compiled(theirs, state, gradients)
        jax.block_until_ready(theirs)

    name, peer = "jax.AdamW", "optax clip + adamw, jitted and donated"
    times = race(bench, {name: Contender(step_ours), peer: Contender(step_theirs)})
    check_agreement(list(map(np.array, ours)), list(map(np.array, theirs)), 1e-3)
    yield Result(name, workload, times[name], peer, times[peer], target_for(workload, 2, 2, 2))
