"""Undoes what a bad batch's forward pass did to a model's buffers."""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from pyrift._arrays.torch import has_memory
from pyrift._arrays.torch_private import copy_each, remember_members
from pyrift._gradients.clipping import global_gradient_norm
from pyrift.torch._optimizer.buffer_copy import BufferCopy
from pyrift.torch._tensors import REAL_TYPES, local


class Buffers:
    """Keeps a copy of a model's buffers, as of the last good step or `load_state_dict`."""

    def __init__(self, model: Module) -> None:
        self.model = model
        self.jump_count = self._jumps_in_a_row = 0
        self._by_module: dict[Module, dict[str, BufferCopy]] = {}
        self._hooks: dict[int, Any] = {}  # by id, or the finalizer would keep the model alive
        weakref.finalize(self, _remove, self._hooks)
        self.retake(model.modules())
        self._list()

    def _list_own(self, module: Module) -> list[Tensor]:
        """Returns the module's buffers that cannot be copied, or not yet."""
        known, own, unusable = self._by_module.get(module, {}), {}, []
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if _is_usable(buffer):
                own[name] = known.get(name) or BufferCopy(module, name, buffer)
                own[name].follow(buffer)
            else:
                unusable.append(buffer)
        self._by_module[module] = own
        if (own or unusable) and id(module) not in self._hooks:
            # A scripted module refuses this method, but its load_state_dict runs the hooks.
            register: Callable[..., Any] = Module.register_load_state_dict_post_hook
            self._hooks[id(module)] = register(module, _AfterLoad(self))
        return unusable

    def _follow(self) -> None:
        """Takes in the modules and buffers that were added, removed, replaced or moved."""
        if not (
            self._is_listed
            and self._has_same_members()
            and self._addresses == list(map(Tensor.data_ptr, self._tensors))
            and not any(map(_is_usable, self._unusable))
        ):
            self._list()

    def _list(self) -> None:
        """Also sorts the buffers, so that `keep` has no Python to run for each statistic."""
        modules = dict.fromkeys(self.model.modules())
        for gone in self._by_module.keys() - modules.keys():
            del self._by_module[gone]
            if hook := self._hooks.pop(id(gone), None):
                hook.remove()
        self._unusable = [buffer for module in modules for buffer in self._list_own(module)]
        self._all = [each for own in self._by_module.values() for each in own.values()]
        self._has_same_members = remember_members(self.model)
        self._tensors = [local(each.buffer) for each in self._all]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._misfits = [each for each in self._all if not each.fits()]
        self._others = [each for each in self._all if not each.is_statistic]
        statistics = [each for each in self._all if each.is_statistic]
        self._statistics, self._their_copies = _tensors_of(statistics)
        self._measured = [each.detach() for each in self._statistics if each.dtype in REAL_TYPES]
        self._kept_norm = _norm([each for each in self._their_copies if each.dtype in REAL_TYPES])
        self._is_listed = True

    def retake(self, modules: Iterable[Module]) -> None:
        """What these modules' own buffers hold now is good, whatever they held before."""
        self._is_listed = False
        for module in modules:
            self._list_own(module)
            for each in self._by_module[module].values():
                each.retake()

    def keep(self, most_growth: float) -> bool:
        """After a good step. False if the buffers had to be put back all the same.

        A normalising layer hides the scale of its input from the gradients. Only its running
        statistics show a huge batch, by growing more than `most_growth` times. That allowance
        doubles while it is exceeded, so a lasting change of scale gets through.
        """
        self._follow()
        norm = _norm(self._measured)
        limit = most_growth * 2.0 ** min(self._jumps_in_a_row, 1000) * self._kept_norm
        if math.isfinite(self._kept_norm) and (norm > limit > 0 or not math.isfinite(norm)):
            self._jumps_in_a_row += 1
            self.jump_count += 1
            self.put_back()
            return False
        if self._misfits:
            for each in self._misfits:
                each.copy_anew()
            self._list()
        sources, copies = _tensors_of(filter(BufferCopy.note_good_step, self._others))
        copy_each(self._their_copies + copies, self._statistics + sources)
        self._kept_norm, self._jumps_in_a_row = norm, 0
        return True

    def find_changing(self, are_copies_fresh: bool) -> str | None:
        """The name of a buffer that forward passes seem to change, unlike a mask or a table.

        `are_copies_fresh` says that no step has been taken without a call of `keep`.
        """
        self._follow()
        for each in self._all:
            is_running = each.is_statistic and each.module.training
            if is_running or (are_copies_fresh and each.differs()):
                return each.name
        return None

    def put_back(self, *, is_routine: bool = False) -> None:
        """`is_routine` is for GradScaler's skips, most of which follow a good batch."""
        self._follow()
        self._is_listed = False
        for each in self._all:
            each.put_back(is_routine)


def _is_usable(buffer: Tensor) -> bool:
    is_dense = not (is_lazy(buffer) or buffer.is_nested) and buffer.layout == torch.strided
    return is_dense and not buffer.is_quantized and has_memory(local(buffer))


def _tensors_of(copies: Iterable[BufferCopy]) -> tuple[list[Tensor], list[Tensor]]:
    """The buffers that have a copy, and those copies."""
    pairs = [(local(each.buffer), each.copy) for each in copies if each.copy is not None]
    return [buffer for buffer, _ in pairs], [copy for _, copy in pairs]


def _norm(tensors: list[Tensor]) -> float:
    devices = set(map(Tensor.get_device, tensors))
    if len(devices) == 1:
        return global_gradient_norm(tensors)
    return math.hypot(*(_norm([t for t in tensors if t.get_device() == one]) for one in devices))


def _remove(hooks: dict[int, Any]) -> None:
    for hook in hooks.values():
        hook.remove()


class _AfterLoad:
    """A module's hook. It keeps no optimizer alive, and stays out of copies of the model."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = weakref.ref(buffers)

    def __call__(self, module: Module, _: object) -> None:
        if buffers := self._buffers():
            buffers.retake([module])

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        # sys.audit takes any arguments and does nothing, and a pickle of it does not need pyrift.
        return functools.partial, (sys.audit, "pyrift.unused_hook")
