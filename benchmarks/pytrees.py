"""pyrift.jax against optax, on JAX's CPU platform."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax
from torch import Tensor

import pyrift.jax
from harness import Bench, Contender, Result, check_agreement, race, target_for
from workloads import WORKLOADS


def leaves_of(tensors: Sequence[Tensor]) -> list[jax.Array]:
    cpu = jax.devices("cpu")[0]
    return [jax.device_put(each.numpy(), cpu).copy() for each in tensors]


class OurSteps(Contender):
    """Goes from JAX gradients to JAX parameters that are ready, as `OptaxSteps` does."""

    def __init__(self, optimizer: pyrift.jax.Optimizer, gradients: list[jax.Array]) -> None:
        self.parameters = optimizer.parameters

        def step() -> None:
            self.parameters, _ = optimizer.step(gradients)
            jax.block_until_ready(self.parameters)

        super().__init__(step)


class OptaxSteps(Contender):
    """Clips and steps in one jitted function, to which the parameters and the state are donated."""

    def __init__(self, rule: Any, parameters: list[jax.Array], gradients: list[jax.Array]) -> None:
        chain = optax.chain(optax.clip_by_global_norm(1.0), rule)
        self.parameters = parameters
        # Copies, for a rule's first state may be the parameters themselves, and both are donated.
        state = jax.tree.map(np.array, chain.init(parameters))
        state = jax.device_put(state, jax.devices("cpu")[0])

        def update(parameters: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
            updates, state = chain.update(gradients, state, parameters)
            return optax.apply_updates(parameters, updates), state

        compiled = jax.jit(update, donate_argnums=(0, 1))

        def step() -> None:
            nonlocal state
            self.parameters, state = compiled(self.parameters, state, gradients)
            jax.block_until_ready(self.parameters)

        super().__init__(step)


def jax_adamw(bench: Bench, workload: str) -> Iterator[Result]:
    shapes = WORKLOADS[workload]()
    start, gradients = (leaves_of(bench.random(shapes, seed)) for seed in (1, 2))
    ours = OurSteps(pyrift.jax.AdamW(start), gradients)
    theirs = OptaxSteps(optax.adamw(1e-3, weight_decay=0.01), start, gradients)
    name, peer = "jax.AdamW", "optax clip + adamw, jitted and donated"
    times = race(bench, {name: ours, peer: theirs})
    own, other = (list(map(np.array, each.parameters)) for each in (ours, theirs))
    check_agreement(own, other, 1e-3)
    yield Result(name, workload, times[name], peer, times[peer], target_for(workload, 2, 2, 2))
