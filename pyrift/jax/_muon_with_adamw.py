"""Muon for a pytree's hidden matrices, and AdamW for the rest."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyrift
from pyrift.jax._optimizer import Optimizer
from pyrift.jax._trees import Group


class _MuonWithAdamW(Optimizer):
    __slots__ = ()

    def _make_core(self, members: list[pyrift.Group], options: dict[str, Any]) -> Any:
        options.setdefault("outputs_last", True)
        return pyrift.muon_with_adamw(members, **options)

    def __repr__(self) -> str:
        return repr(self._core)


def muon_with_adamw(
    parameters: Any,
    *,
    groups: Sequence[Group] = (),
    also_adamw: str | Iterable[str] = (),
    stacks: str | Iterable[str] = (),
    **options: Any,
) -> Optimizer:
    """`pyrift.muon_with_adamw` over a pytree, whose kernels have their outputs last.

    That suits Flax and Haiku. For Equinox, pass `outputs_last=False`.

    >>> import jax.numpy as jnp
    >>> parameters = {"dense": {"kernel": jnp.ones((4, 6)), "bias": jnp.ones(6)}}
    >>> [each.parameter_names for each in muon_with_adamw(parameters).optimizers]
    [('dense.kernel',), ('dense.bias',)]
    """
    options |= {"also_adamw": also_adamw, "stacks": stacks}
    return _MuonWithAdamW(parameters, groups=groups, **options)
