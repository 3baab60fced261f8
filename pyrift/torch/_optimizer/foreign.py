"""Brings the gradients of an optimizer that is not pyrift's into a step's norm and verdict."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrift._arrays.reader import are_identical
from pyrift._arrays.torch import has_memory
from pyrift._arrays.torch_private import scale_each
from pyrift._ffi.native import ffi, lib
from pyrift._gradients.clipping import global_gradient_norm
from pyrift.torch._optimizer.handle import IDLE, Handle
from pyrift.torch._optimizer.keywords import Keywords
from pyrift.torch._optimizer.member import Member
from pyrift.torch._optimizer.names import parameters_in
from pyrift.torch._ranks.exchange import Exchange
from pyrift.torch._ranks.ranks import Placed, Ranks
from pyrift.torch._tensors import REAL_TYPES, local

_NO_PARAMETER = torch.empty(0, device="cpu")  # for empty groups, since a handle needs a member


class _HandleOfNorms(Handle):
    def reword(self, message: str) -> str:
        for name in self.names:
            gradient = f"of the gradient of '{name}'"
            message = message.replace(f"element 0 {gradient}", f"the norm {gradient}")
        return message


class Foreign:
    """librift steps one dummy number per parameter, whose gradient is the real gradient's norm.

    So any gradient that torch can measure takes part, and no other optimizer's value is touched.
    """

    exchange: Exchange | None = None

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        keywords: Keywords,
        ranks: Ranks,
        names: dict[int, str],
        placed: Placed,
        stepped: set[int],
    ) -> None:
        self.optimizer, self._stepped, self._placed = optimizer, stepped, placed
        parameters = self._parameters = self._listed()
        self._norms = np.zeros(len(parameters))
        with torch.inference_mode(False):
            dummies = torch.from_numpy(np.zeros((len(parameters), 1)))
        labels = [names.get(id(parameter), "-") for parameter in parameters]
        self._members = [Member(dummies[n], label, n, 0) for n, label in enumerate(labels)]
        replicas = list(map(ranks.is_replica, parameters, labels))
        plain = keywords | {"state_precision": "float32", "state_spill": None}
        handle = _HandleOfNorms(self._members, {0: IDLE}, plain, replicas)
        handle.parameters, handle.gradients = parameters, ffi.new("rt_array[]", len(parameters))
        handle.mark_stepped([id(parameter) in stepped for parameter in parameters])
        self.handles: list[Handle] = [handle]

    def _listed(self) -> list[Tensor]:
        return parameters_in(self.optimizer.param_groups) or [_NO_PARAMETER]

    def follow(self, placed: Placed) -> bool:
        self._placed = placed
        return are_identical(self._listed(), self._parameters)

    def prepare(self) -> None:
        gradients = [self._placed.get(id(each), each.grad) for each in self._parameters]
        self._rows = [row for row, gradient in enumerate(gradients) if gradient is not None]
        self._norms[self._rows] = _norms_of([each for each in gradients if each is not None])
        table, first = self.handles[0].gradients, self._norms.ctypes.data
        for row, gradient in enumerate(gradients):
            address = 0 if gradient is None else first + row * self._norms.itemsize
            table[row] = address, 1, lib.RT_FLOAT64

    def commit(self) -> None:
        self._stepped.update(id(self._parameters[row]) for row in self._rows)

    def release(self) -> None:
        self._placed = {}

    def step(self, clip_scale: float) -> None:
        """Hands the optimizer its gradients, clipped in place."""
        if clip_scale != 1:
            gradients = {id(p.grad): p.grad for p in self._parameters if p.grad is not None}
            scale_each(list(gradients.values()), clip_scale)
        self.optimizer.step()


def _norms_of(gradients: Sequence[Tensor]) -> list[float]:
    """Waits for a GPU once, and not per gradient."""
    norms: list[Any] = list(map(_norm_of, gradients))
    for device in {norm.device for norm in norms if isinstance(norm, Tensor)}:
        rows = [n for n, norm in enumerate(norms) if getattr(norm, "device", None) == device]
        for row, norm in zip(rows, torch.stack([norms[n] for n in rows]).tolist(), strict=True):
            norms[row] = norm
    return norms


def _norm_of(gradient: Tensor) -> float | Tensor:
    own = local(gradient).detach()
    if own.layout != torch.strided:
        own = (own.coalesce() if own.is_sparse else own).values()
    if own.is_cpu and own.dtype in REAL_TYPES and has_memory(own):
        return global_gradient_norm([own.resolve_neg()])
    wide = torch.complex128 if own.is_complex() else torch.float64  # so that no square overflows
    norm: Tensor = torch.linalg.vector_norm(own, dtype=wide)
    return norm
