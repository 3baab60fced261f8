"""Makes librift's handles for an optimizer's parameters, and gives them their state."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch

from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.enlisting import Listed, enlist, enlist_latecomers
from pyrift.torch._optimizer.gradients import Gradients
from pyrift.torch._optimizer.handle import Handle, empty_handle
from pyrift.torch._optimizer.member import Member, check_stand_ins_apart
from pyrift.torch._ranks.ranks import Placed, Ranks
from pyrift.torch._settings import Rule, Setting
from pyrift.torch._state.bound import BoundState
from pyrift.torch._state.slots import SlotMaker
from pyrift.torch._state.watch import State
from pyrift.torch._tensors import is_on_gpu


class Assembly(NamedTuple):
    handles: list[Handle]  # at least one
    members: list[Member]  # those of the handles, in their order
    state: BoundState
    gradients: Gradients


class _HandleKey(NamedTuple):
    """Members that agree in this share a handle."""

    is_empty: bool
    ordinal: int
    rule: str
    precision: str


@dataclass
class Assembler:
    rule: Rule
    maker: SlotMaker
    state: State
    listed: Listed
    settings: Sequence[Setting]
    extras: Mapping[str, Any]
    ranks: Ranks
    stepped: Collection[int]  # the ids of the parameters that have had a step

    def __post_init__(self) -> None:
        self.parameters = [parameter for parameter, _ in self.listed]
        self._home = torch.device("cpu")  # of a handle that has no parameter
        if any(setting.is_capturable for setting in self.settings):
            self.extras = {**self.extras, "capturable": True}
            self._home = self.parameters[0].device if self.parameters else self._home

    def assemble(self, names: Mapping[int, str], placed: Placed) -> Assembly:
        """Makes handles for the parameters that have a gradient, or have had one.

        If one gets its first gradient after the first step, as an expert may, more are likely to.
        So those without one are then added too, which saves making new handles for each.
        """
        candidates = self.listed, self.settings, self.state, names
        members = list(enlist(*candidates, self.stepped))
        if self.stepped and not all(id(member.parameter) in self.stepped for member in members):
            keys = {self._key_of(member) for member in members if not member.is_empty}
            late = (m for m in enlist_latecomers(*candidates, members) if self._key_of(m) in keys)
            # librift may refuse one that would never be stepped, as when it overlaps another.
            with suppress(InvalidArgumentError):
                return self._assemble([*members, *late], placed)
        return self._assemble(members, placed)

    def _key_of(self, member: Member) -> _HandleKey:
        rule = self.settings[member.group].native.__name__
        precision = self.maker.precision_of(member.parameter)
        return _HandleKey(member.is_empty, member.ordinal, rule, precision)

    def _assemble(self, members: list[Member], placed: Placed) -> Assembly:
        keyed = sorted((self._key_of(member), member.position, member) for member in members)
        members, gpu_decides = [member for *_, member in keyed], is_on_gpu(self._home)
        state = BoundState(self.rule, self.maker, self.state, members, self.settings)
        gradients = Gradients(members, self.parameters, self.rule.takes_sparse, not gpu_decides)
        gradients.read(placed)
        # Numbers that librift keeps must advance in an empty shard too: a checkpoint takes any
        # rank's. If a GPU decides the steps, they include the counts.
        if not (state.has_running_numbers or gpu_decides):
            members = [member for member in members if not member.is_empty]
        handles, begin = [], 0
        for key, run in groupby(key for key, _, _ in keyed[: len(members)]):
            own = members[begin : begin + len(list(run))]
            handles.append(self._new_handle(own, key.precision, state, begin))
            handles[-1].gradients = gradients.table + begin
            begin += len(own)
        check_stand_ins_apart(members)
        if not handles:
            handles = [empty_handle([self.settings[0]], self.extras, self._home)]
        return Assembly(handles, members, state, gradients)

    def _new_handle(
        self, members: list[Member], precision: str, state: BoundState, begin: int
    ) -> Handle:
        """The members are those of `state` from `begin` on."""
        settings = {member.group: self.settings[member.group] for member in members}
        replicas = [self.ranks.is_replica(member.parameter, member.name) for member in members]
        handle = Handle(members, settings, {**self.extras, "state_precision": precision}, replicas)
        state.bind(handle, begin, begin + len(members))
        if not (self.maker.keeps_count or any(each.own_slots for each in settings.values())):
            handle.mark_stepped([id(member.parameter) in self.stepped for member in members])
        return handle
