"""Undoes what a bad batch's forward pass did to a model's buffers."""

import functools
import math
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from pyrift._arrays.torch_private import copy_each, version_of
from pyrift._gradients.clipping import global_gradient_norm
from pyrift.torch._tensors import local

# A buffer up to this size is copied after every step, since BatchNorm writes to its statistics
# without torch's version counter noticing. A larger one is only copied once it is seen to change.
_SMALL = 1 << 14
_SAMPLE_SIZE = 1 << 8


@dataclass
class _Kept:
    module: Module
    name: str
    buffer: Tensor | None  # None while the module has no memory for it
    copy: Tensor = torch.empty(0, device="cpu")  # noqa: RUF009
    is_changing: bool = True
    version: int = 0

    def __post_init__(self) -> None:
        if self.buffer is not None:
            with torch.inference_mode(False):
                self.copy = local(self.buffer).detach().clone()
            self.is_changing = self.copy.numel() <= _SMALL
            self.version = _version(self.buffer)

    def fits(self, buffer: Tensor) -> bool:
        own, copy = local(buffer), self.copy
        return (own.shape, own.dtype, own.device) == (copy.shape, copy.dtype, copy.device)

    def seems_unchanged(self, buffer: Tensor) -> bool:
        """A sample shows the writes through `.data`, which leave the version as it was."""
        return _version(buffer) == self.version and _sample(local(buffer)).equal(_sample(self.copy))


def _version(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else version_of(buffer)


def _sample(tensor: Tensor) -> Tensor:
    return tensor.take(_sample_places(tensor.numel(), tensor.device))


@functools.lru_cache(maxsize=64)
def _sample_places(size: int, device: torch.device) -> Tensor:
    """Scattered by the golden ratio, so that they follow no row or column."""
    steps = torch.arange(_SAMPLE_SIZE, dtype=torch.float64, device="cpu") * (5**0.5 - 1) / 2
    return (steps.frac() * size).long().to(device)


def _usable(buffer: Any) -> Tensor | None:
    is_dense = isinstance(buffer, Tensor) and not is_lazy(buffer) and buffer.layout == torch.strided
    return buffer if is_dense and not buffer.is_meta else None


class Buffers:
    """Keeps a copy of a model's buffers, as of the last good step or `load_state_dict`."""

    def __init__(self, model: Module) -> None:
        self.model = model
        self._hooks: list[Any] = []
        weakref.finalize(self, _remove, self._hooks)
        self._jumps_in_a_row = 0
        self._keep_afresh()

    def _keep_afresh(self) -> None:
        self._kept = [
            _Kept(module, name, _usable(buffer))
            for module in self.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        _remove(self._hooks)
        by_module: dict[Any, list[_Kept]] = {}
        for kept in self._kept:
            by_module.setdefault(kept.module, []).append(kept)
        for module, own in by_module.items():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                self._hooks.append(module.register_load_state_dict_post_hook(_AfterLoad(self, own)))
        self._modules, self._names = [k.module for k in self._kept], [k.name for k in self._kept]
        self._sort()

    def _sort(self) -> None:
        """Lists what `keep` needs, so that it has no Python to run per small buffer."""
        self._buffers = [kept.buffer for kept in self._kept]
        present = [(kept, kept.buffer) for kept in self._kept if kept.buffer is not None]
        self._constant = [(kept, buffer) for kept, buffer in present if not kept.is_changing]
        self._sources = [local(buffer) for kept, buffer in present if kept.is_changing]
        self._copies = [kept.copy for kept, _ in present if kept.is_changing]
        self._addresses = list(map(Tensor.data_ptr, self._sources))
        statistics = [
            (local(buffer), kept.copy)
            for kept, buffer in present
            if kept.name in ("running_mean", "running_var")
        ]
        self._statistics = [buffer for buffer, _ in statistics]
        self._kept_norm = _norm([copy for _, copy in statistics])

    def _follow(self) -> None:
        """Takes in the buffers that were replaced or moved, without copying them if they fit."""
        found = list(map(getattr, self._modules, self._names, [None] * len(self._names)))
        addresses = list(map(Tensor.data_ptr, self._sources))
        if all(map(is_, found, self._buffers)) and addresses == self._addresses:
            return
        for kept, buffer in zip(self._kept, map(_usable, found), strict=True):
            was_replaced = buffer is not kept.buffer
            if buffer is None or kept.buffer is None or not kept.fits(buffer):
                kept.buffer = buffer
                kept.__post_init__()
            elif was_replaced:
                kept.buffer, kept.is_changing = buffer, True
        self._sort()

    def retake(self, own: list[_Kept] | None = None) -> None:
        """What these buffers, or all, hold now is good, whatever they held before."""
        if own is None:
            self._keep_afresh()
            return
        for kept in own:
            kept.buffer = _usable(getattr(kept.module, kept.name, None))
            kept.__post_init__()
        self._addresses = [-1]  # so that the lists are made again at the next step

    def keep(self, most_growth: float) -> bool:
        """After a good step. False if the buffers had to be put back all the same.

        A normalising layer hides the scale of its input from the gradients. Only its running
        statistics show a huge batch, by growing more than `most_growth` times. That allowance
        doubles while it is exceeded, so a lasting change of scale gets through.
        """
        self._follow()
        norm = _norm(self._statistics)
        limit = most_growth * 2.0 ** min(self._jumps_in_a_row, 1000) * self._kept_norm
        if math.isfinite(self._kept_norm) and (norm > limit > 0 or not math.isfinite(norm)):
            self._jumps_in_a_row += 1
            self.put_back()
            return False
        changed = [kept for kept, buffer in self._constant if not kept.seems_unchanged(buffer)]
        for kept in changed:
            kept.is_changing = True
        if changed:
            self._sort()
        with torch.no_grad():
            copy_each(self._copies, self._sources)
        self._kept_norm, self._jumps_in_a_row = norm, 0
        return True

    @torch.no_grad()
    def put_back(self) -> None:
        for kept in self._kept:
            buffer = _usable(getattr(kept.module, kept.name, None))
            if buffer is None:
                continue
            if kept.buffer is None:  # a lazy module made it in this very batch
                getattr(kept.module, "reset_running_stats", lambda: None)()
            elif local(buffer).shape == kept.copy.shape:
                if (
                    buffer is not kept.buffer
                ):  # the forward pass may have put a caller's tensor here
                    setattr(kept.module, kept.name, buffer := buffer.detach().clone())
                if not buffer.is_inference():
                    local(buffer).copy_(kept.copy)
                    kept.version = _version(buffer)


def _norm(tensors: list[Tensor]) -> float:
    devices = set(map(Tensor.get_device, tensors))
    if len(devices) == 1:
        return global_gradient_norm(tensors)
    return math.hypot(*(_norm([t for t in tensors if t.get_device() == one]) for one in devices))


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


class _AfterLoad:
    """A module's hook. It keeps no optimizer alive, and stays out of copies of the model."""

    def __init__(self, buffers: Buffers, own: list[_Kept]) -> None:
        self._buffers, self._own = weakref.ref(buffers), list(map(weakref.ref, own))

    def __call__(self, *_: object) -> None:
        if buffers := self._buffers():
            buffers.retake([kept for reference in self._own if (kept := reference())])

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        # sys.audit takes any arguments and does nothing, and a pickle of it does not need pyrift.
        return functools.partial, (sys.audit, "pyrift.unused_hook")
