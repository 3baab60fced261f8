"""The rules, each with the options of its namesake in `pyrift`."""

from collections.abc import Sequence
from typing import Any, Unpack

import pyrift
from pyrift._optimizer.rules import AdamOptions, RMSPropOptions, SGDOptions
from pyrift.jax._optimizer import Optimizer
from pyrift.jax._trees import Group


class Adam(Optimizer):
    """`pyrift.Adam` over a pytree. See `Optimizer`.

    >>> import jax.numpy as jnp
    >>> optimizer = Adam({"w": jnp.ones(2)}, learning_rate=0.01)
    >>> parameters, stats = optimizer.step({"w": jnp.array([3.0, -4.0])})
    >>> parameters, stats.gradient_norm
    ({'w': Array([0.99, 1.01], dtype=float32)}, 5.0)
    """

    __slots__ = ()
    _rule = pyrift.Adam

    def __init__(
        self, parameters: Any, *, groups: Sequence[Group] = (), **options: Unpack[AdamOptions]
    ) -> None:
        super().__init__(parameters, groups=groups, **options)


class AdamW(Adam):
    """`pyrift.AdamW` over a pytree. See `Optimizer`."""

    __slots__ = ()
    _rule = pyrift.AdamW


class SGD(Optimizer):
    """`pyrift.SGD` over a pytree. See `Optimizer`."""

    __slots__ = ()
    _rule = pyrift.SGD

    def __init__(
        self, parameters: Any, *, groups: Sequence[Group] = (), **options: Unpack[SGDOptions]
    ) -> None:
        super().__init__(parameters, groups=groups, **options)


class RMSProp(Optimizer):
    """`pyrift.RMSProp` over a pytree. See `Optimizer`."""

    __slots__ = ()
    _rule = pyrift.RMSProp

    def __init__(
        self, parameters: Any, *, groups: Sequence[Group] = (), **options: Unpack[RMSPropOptions]
    ) -> None:
        super().__init__(parameters, groups=groups, **options)
