"""The rules. Each has the equations and options of its namesake in `pyrift`.

The fields only tell type checkers the options' names.
"""

from types import MappingProxyType
from typing import Any

from pyrift._optimizer.signatures import OPTION
from pyrift.jax._optimizer import Optimizer, rule

__all__ = [
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Lion",
    "Muon",
    "RMSProp",
]


@rule
class Adam(Optimizer):
    """`pyrift.Adam` over a pytree.

    >>> import jax.numpy as jnp
    >>> parameters = {"w": jnp.ones(2)}
    >>> optimizer = Adam(parameters, learning_rate=0.01)
    >>> parameters, stats = optimizer.step({"w": jnp.array([3.0, -4.0])}, parameters)
    >>> parameters, stats.gradient_norm
    ({'w': Array([0.99, 1.01], dtype=float32)}, 5.0)
    """

    __slots__ = ()
    beta1: float = OPTION
    beta2: float = OPTION
    epsilon: float = OPTION
    amsgrad: bool = OPTION


@rule
class AdamW(Adam):
    """`pyrift.AdamW` over a pytree."""

    __slots__ = ()


@rule
class AdamWScheduleFree(Optimizer):
    """`pyrift.AdamWScheduleFree` over a pytree."""

    __slots__ = ()
    beta1: float = OPTION
    beta2: float = OPTION
    epsilon: float = OPTION
    warmup_steps: float = OPTION
    r: float = OPTION
    weight_lr_power: float = OPTION

    def train(self) -> Any:
        """Enters train mode, and returns the parameters to take gradients at."""
        return self._moved_by("train")

    def eval(self) -> Any:
        """Enters eval mode, and returns the parameters to evaluate or export."""
        return self._moved_by("eval")

    def _moved_by(self, method: str) -> Any:
        with self._lock:
            mirror = self._open()
            if self.training != (method == "train"):
                mirror.forget_published()
                getattr(self._core, method)()
            return mirror.publish()


@rule
class SGD(Optimizer):
    """`pyrift.SGD` over a pytree."""

    __slots__ = ()
    momentum: float = OPTION
    dampening: float = OPTION
    nesterov: bool = OPTION


@rule
class RMSProp(Optimizer):
    """`pyrift.RMSProp` over a pytree."""

    __slots__ = ()
    alpha: float = OPTION
    epsilon: float = OPTION
    momentum: float = OPTION
    centered: bool = OPTION


@rule
class Lion(Optimizer):
    """`pyrift.Lion` over a pytree."""

    __slots__ = ()
    beta1: float = OPTION
    beta2: float = OPTION


@rule
class Adagrad(Optimizer):
    """`pyrift.Adagrad` over a pytree."""

    __slots__ = ()
    learning_rate_decay: float = OPTION
    initial_accumulator_value: float = OPTION
    epsilon: float = OPTION


@rule
class Muon(Optimizer):
    """`pyrift.Muon` over a pytree. `outputs_last` is on, to suit the kernels of Flax and Haiku."""

    __slots__ = ()
    _own_defaults = MappingProxyType({"outputs_last": True})
    momentum: float = OPTION
    nesterov: bool = OPTION
    epsilon: float = OPTION
    match_rms_adamw: bool = OPTION
    stacked: bool = OPTION
    outputs_last: bool = OPTION
    iterations: float = OPTION
    polar_express: bool = OPTION
    coefficient_a: float = OPTION
    coefficient_b: float = OPTION
    coefficient_c: float = OPTION


@rule
class Adafactor(Optimizer):
    """`pyrift.Adafactor` over a pytree. It has torch's equations, which are not optax's."""

    __slots__ = ()
    beta2_decay: float = OPTION
    epsilon1: float | None = OPTION
    epsilon2: float = OPTION
    update_threshold: float = OPTION
