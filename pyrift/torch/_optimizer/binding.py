"""Ties an optimizer's groups and state, as they are now, to librift's handles.

Anything may change between two steps. Addresses, gradients and numbers are followed in place. For
every other change the binding is made anew, which costs one read of the state.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from pyrift._ffi.native import check, ffi, lib, new_struct
from pyrift._optimizer.stats import StepStats
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.gradients import Gradients
from pyrift.torch._optimizer.handle import Handle, placeholder
from pyrift.torch._optimizer.member import Member, check_stand_ins_apart
from pyrift.torch._ranks.phases import step_together
from pyrift.torch._ranks.ranks import Ranks
from pyrift.torch._settings import ParamGroup, Rule, Setting
from pyrift.torch._state.bound import BoundState, has_slots
from pyrift.torch._state.slots import SlotMaker
from pyrift.torch._state.watch import State
from pyrift.torch._tensors import local, look_sound, remember_forms

_gradient_of = attrgetter("grad")
_MOST_NAME_LENGTH = lib.RT_MOST_NAME_BYTES // 4  # a character takes up to 4 bytes


def named_parameters(groups: Sequence[ParamGroup]) -> Iterator[tuple[Tensor, str, int]]:
    """Each parameter with a name for messages and its group. Refuses one that is listed twice."""
    names: dict[int, str] = {}
    taken: set[str] = set()
    for index, group in enumerate(groups):
        given = group.get("param_names", ())
        for place, parameter in enumerate(group["params"]):
            name = given[place] if len(given) == len(group["params"]) else ""
            if not name or name in taken or len(name) > _MOST_NAME_LENGTH:
                name = f"param_groups[{index}][{place}]"
            if id(parameter) in names:
                raise InvalidArgumentError(
                    f"one parameter is listed twice, as {names[id(parameter)]!r} and {name!r}"
                )
            names[id(parameter)] = name
            taken.add(name)
            yield parameter, name, index


def _enlist(
    groups: Sequence[ParamGroup], settings: list[Setting], state: State, former: Collection[int]
) -> Iterator[Member]:
    """Those that have a gradient, and those that had one before and are ready for another."""
    for position, (parameter, name, group) in enumerate(named_parameters(groups)):
        if parameter.grad is not None:
            yield Member(parameter, name, position, group)
        elif id(parameter) in former and has_slots(state.get(parameter), settings[group]):
            with suppress(InvalidArgumentError):
                yield Member(parameter, name, position, group)


class Binding:
    def __init__(
        self,
        rule: Rule,
        maker: SlotMaker,
        groups: Sequence[ParamGroup],
        state: State,
        extras: Mapping[str, Any],
        ranks: Ranks,
        *,
        step_count: int,
        former: Collection[int],
    ) -> None:
        """`former` is the `member_ids` of the last binding."""
        self._rule, self.ranks = rule, ranks
        self._listed = [list(group["params"]) for group in groups]
        self._parameters = [parameter for listed in self._listed for parameter in listed]
        settings = self._settings = list(map(rule.read, groups))

        def handle_key(member: Member) -> tuple[bool, str, str, str]:
            native, precision = settings[member.group].native, maker.precision_of(member.parameter)
            return member.is_empty, str(member.device), native.__name__, precision

        members = sorted(_enlist(groups, settings, state, former), key=handle_key)
        self.member_ids = {id(member.parameter) for member in members}
        self._state = BoundState(rule, maker, state, members, settings)
        self._gradients = Gradients(members, rule.takes_sparse)
        self._gradients.read(list(map(_gradient_of, self._parameters)))
        self._stats = new_struct("rt_step_stats")

        self._members = [member for member in members if not member.is_empty]
        self._handles: list[Handle] = []
        begin = 0
        for (*_, precision), run in groupby(self._members, handle_key):
            own, options = list(run), {**extras, "state_precision": precision}
            replicas = [ranks.is_replica(member.parameter, member.name) for member in own]
            handle = Handle(own, {m.group: settings[m.group] for m in own}, options, replicas)
            self._state.bind(handle, begin, begin + len(own))
            handle.gradients = self._gradients.table + begin
            self._handles.append(handle)
            begin += len(own)
        if not self._handles:
            self._handles.append(Handle([placeholder()], {0: settings[0]}, extras, [False]))
        count = ffi.new("int64_t*", step_count)
        for handle in self._handles:
            handle.bind_state({"step": (int(ffi.cast("uintptr_t", count)), 1, lib.RT_INT64)})

        self._watched = [member.parameter for member in members]
        self._is_sharded = any(local(each) is not each for each in self._watched)
        self._has_stand_ins = any(member.stand_in is not None for member in members)
        if self._has_stand_ins:
            check_stand_ins_apart(self._members)
        values = list(map(local, self._watched))
        self._have_same_forms = remember_forms(values)
        self._addresses = list(map(Tensor.data_ptr, values))

    def follow(self, groups: Sequence[ParamGroup], state: State) -> bool:
        """Makes ready for the next step. False if that takes a new binding."""
        return (
            len(groups) == len(self._listed)
            and all(map(self._follow_group, range(len(groups)), groups))
            and self._follow_values()
            and self._state.is_current(state)
            and self._gradients.read(list(map(_gradient_of, self._parameters)))
        )

    def _follow_group(self, index: int, group: ParamGroup) -> bool:
        parameters, listed = group["params"], self._listed[index]
        if len(parameters) != len(listed) or not all(map(is_, parameters, listed)):
            return False
        old, new = self._settings[index], self._rule.read(group)
        if new == old:
            return True
        self._settings[index] = new
        return new._replace(numbers=old.numbers) == old and all(
            handle.set_number(index, name, value)
            for name, value in new.numbers.items() - old.numbers.items()
            for handle in self._handles
        )

    def _follow_values(self) -> bool:
        values = list(map(local, self._watched)) if self._is_sharded else self._watched
        if not self._have_same_forms(*values):
            return False
        addresses = list(map(Tensor.data_ptr, values))
        if addresses == self._addresses:
            return True
        self._addresses, count = addresses, len(self._members)
        if self._has_stand_ins or not (count and look_sound(values, addresses[:count])):
            return False
        for handle in self._handles:
            own, values = values[: handle.count], values[handle.count :]
            if not handle.rebind(own):
                return False
        return True

    def prepare(self) -> None:
        """The last of what can fail on this rank alone."""
        if self._has_stand_ins:
            for value, stand_in in self._stand_ins():
                stand_in.copy_(value)
        for handle in self._handles:
            handle.follow_stream()

    def step(self, state: State, report: Callable[[StepStats], None]) -> None:
        """Ctrl-C cannot part librift's step from its record, so `report` may be told twice."""
        stats = self._stats
        stats.step = -1  # until the step has been taken
        self._state.begin_step()
        try:
            if self.ranks.groups or len(self._handles) > 1:
                step_together(self._handles, self.ranks, stats)
            else:
                (only,) = self._handles
                check(lib.rt_adam_step_with(only.pointer, only.gradients, only.count, 1, stats))
            self._record(state, report)
        except BaseException:
            if stats.step >= 0:
                self._record(state, report)
            raise
        finally:
            self._gradients.held.clear()

    def _record(self, state: State, report: Callable[[StepStats], None]) -> None:
        stats = self._stats
        if not stats.skipped:
            self._state.record_step(state, self._gradients.stepped)
            self._announce_values()
            for handle in self._handles:
                handle.finish()
        report(StepStats(stats.step, stats.gradient_norm, stats.clip_scale, stats.skipped != 0))

    def _announce_values(self) -> None:
        if self._has_stand_ins:
            for value, stand_in in self._stand_ins():
                value.copy_(stand_in)
        written = self._gradients.stepped_parameters
        torch.autograd.graph.increment_version(written)
        if self._is_sharded:
            torch.autograd.graph.increment_version(list(map(local, written)))

    def _stand_ins(self) -> Iterator[tuple[Tensor, Tensor]]:
        for member in self._gradients.stepped_members:
            if member.stand_in is not None:
                yield local(member.parameter).detach(), member.stand_in
