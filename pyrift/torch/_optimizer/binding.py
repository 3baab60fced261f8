"""Ties an optimizer's groups and state, as they are now, to librift's handles.

Anything may change between two steps. Addresses, gradients and numbers are followed in place. For
every other change the binding is made anew, which costs one read of the state.
"""

import weakref
from collections.abc import Mapping, Sequence
from itertools import compress, count, repeat
from typing import Any

import torch
from torch.autograd.graph import increment_version

from pyrift._arrays.views import ABSENT
from pyrift._arrays.watch import Change, TensorWatch
from pyrift._ffi.native import ffi
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.assembly import Assembler
from pyrift.torch._optimizer.groups import Group, check_can_be_captured, rate_on_gpu
from pyrift.torch._optimizer.handle import Handle
from pyrift.torch._optimizer.member import Member
from pyrift.torch._ranks.exchange import Exchange
from pyrift.torch._ranks.ranks import Placed, Ranks
from pyrift.torch._settings import Rule
from pyrift.torch._state.slots import SlotMaker
from pyrift.torch._state.watch import catch_up, state_for_step
from pyrift.torch._tensors import is_capturing, local, row_of


class Binding:
    """One of pyrift's optimizers as a part of a `Plan`."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        rule: Rule,
        maker: SlotMaker,
        extras: Mapping[str, Any],
        ranks: Ranks,
        names: Mapping[int, str],
        placed: Placed,
        stepped: set[int],
    ) -> None:
        """`stepped` has the ids of the parameters that have had a step, and is kept up to date."""
        self._optimizer = weakref.ref(optimizer)  # a cycle would keep the state alive
        self._stepped = stepped
        self._noted: object = None  # the list of parameters that `stepped` last took in
        groups, state = optimizer.param_groups, state_for_step(optimizer)
        catch_up(state)
        self.is_queued = False  # once True, the GPU decides the steps and nothing here may wait
        self._groups = [Group(rule, each, n, optimizer.defaults) for n, each in enumerate(groups)]
        settings = [group.setting for group in self._groups]
        listed = [(each, index) for index, group in enumerate(groups) for each in group["params"]]
        assembler = Assembler(rule, maker, state, listed, settings, extras, ranks, stepped)
        self.handles, self._members, self._state, self._gradients = assembler.assemble(
            names, placed
        )
        self._on_gpus = [handle for handle in self.handles if handle.gpu is not None]
        members = self._gradients.members  # the empty ones too
        self._watch_values(members)
        self.exchange: Exchange | None = None
        self._followers = self.handles  # the handles that are told when a group's options change
        if rule.orthogonalizes and ranks.groups:
            self.exchange = Exchange(
                self.handles, members, assembler.parameters, settings, assembler.extras, ranks
            )
            self._followers = [*self.handles, *self.exchange.workers.values()]

    def _watch_values(self, members: Sequence[Member]) -> None:
        self._watched = [member.parameter for member in members]
        self._is_sharded = any(local(each) is not each for each in self._watched)
        self._with_stand_ins = [member for member in members if member.stand_in is not None]
        self._watch = TensorWatch(list(map(local, self._watched)))

    def follow(self, placed: Placed) -> bool:
        optimizer: Any = self._optimizer()
        groups = optimizer.param_groups
        if len(groups) != len(self._groups):
            return False
        if self.is_queued:
            groups = list(map(Group.without_rate_on_gpu, self._groups, groups))
        return (
            all(map(Group.follow, self._groups, groups, repeat(self._followers)))
            and self._follow_values()
            and self._state.is_current(state_for_step(optimizer), self.is_queued)
            and self._gradients.read(placed)
            and not (self.is_queued and self._latecomers() and is_capturing())
        )

    def _latecomers(self) -> list[int]:
        """The members that have just got their first gradient, and have no state yet."""
        if waiting := self._state.waiting:
            return sorted(waiting.intersection(compress(count(), self._gradients.statuses)))
        return []

    def _follow_values(self) -> bool:
        values = list(map(local, self._watched)) if self._is_sharded else self._watched
        change = self._watch.change_in(values)
        if not change:
            return True
        if change is Change.REFORMED or self._with_stand_ins or not self._rebind_values():
            return False
        self._watch = TensorWatch(values)
        return True

    def _rebind_values(self) -> bool:
        members = self._members
        for handle in self.handles:
            own, members = members[: handle.count], members[handle.count :]
            if not handle.rebind([member.value for member in own]):
                return False
        return True

    def prepare(self) -> None:
        if self._with_stand_ins:
            for member in self._with_stand_ins:
                member.fill_stand_in()
            if not self._rebind_values():
                raise InvalidArgumentError("the parameters' memory changed during the step")
        for handle in self._on_gpus:
            handle.follow_stream()
        if self._state.waiting:  # after the rebinding: new state may reuse a stand-in's old memory
            self._state.admit(self._latecomers())
        if self.exchange:
            self.exchange.prepare(self._gradients.statuses)
        self._state.begin_step()

    def commit(self) -> None:
        gradients = self._gradients
        self._state.record_step(vars(self._optimizer())["state"], gradients.stepped)
        self._note_writes()
        for handle in self._on_gpus:
            handle.finish()

    def _note_writes(self) -> None:
        gradients = self._gradients
        if self._with_stand_ins:
            for member in compress(self._members, gradients.statuses):
                member.write_stand_in_back()
        written = gradients.stepped_parameters
        increment_version(written)
        if self._is_sharded:
            increment_version(list(map(local, written)))
        if written is not self._noted:
            self._stepped.update(map(id, written))
            self._noted = written

    def _param_groups(self) -> list[dict[str, Any]]:
        optimizer: Any = self._optimizer()
        groups: list[dict[str, Any]] = optimizer.param_groups
        return groups

    def rates_for(self, handle: Handle) -> Any:
        """The `learning_rate_scales` of an rt_queued_step, valid until the next call."""
        groups = self._param_groups()
        rates = [rate_on_gpu(groups[index]) for index in handle.slot_of_group]
        rows = [ABSENT if rate is None else row_of(rate) for rate in rates]
        handle.rates = ffi.new("rt_array[]", rows) if rows.count(ABSENT) < len(rows) else ffi.NULL
        return handle.rates

    def rates_on_gpu(self) -> list[torch.Tensor | None]:
        return list(map(rate_on_gpu, self._param_groups()))

    def check_can_be_captured(self) -> None:
        for group in self._param_groups():
            check_can_be_captured(group)
        for member in self._with_stand_ins:
            raise InvalidArgumentError(
                f"{member.name!r} is stepped in a copy, which cannot be captured in a CUDA graph: "
                "make it a plain, dense tensor"
            )

    def check_graph_is_current(self) -> None:
        """Raises if a group has changed since the last call of `step`."""
        for own, group in zip(self._groups, self._param_groups(), strict=False):
            if key := own.changed_key(group):
                raise InvalidArgumentError(
                    f"{key} was changed after a step was captured in a CUDA graph, and any replay "
                    "since then has missed it. Only an lr that is a tensor on the GPU is read "
                    "anew: for any other change, call step()"
                )

    def start_queueing(self) -> None:
        self.is_queued = True
        self._state.start_queueing()

    def before_queueing(self) -> None:
        self._state.before_queueing()

    def commit_queued(self) -> None:
        """`commit`, for a step that may yet be skipped. Doing it again changes nothing."""
        self._state.record_queued_step(vars(self._optimizer())["state"], self._gradients.stepped)
        self._note_writes()

    def catch_up(self) -> None:
        catch_up(vars(self._optimizer())["state"])

    def release(self) -> None:
        self._gradients.held.clear()
        if self.exchange:
            self.exchange.release()
        for member in self._with_stand_ins:
            member.free_stand_in()
