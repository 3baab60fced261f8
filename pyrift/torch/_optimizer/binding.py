"""Ties an optimizer's groups and state, as they are now, to librift's handles.

Anything may change between two steps. Addresses, gradients and numbers are followed in place. For
every other change the binding is made anew, which costs one read of the state. Once a parameter has
got its first gradient late, the new binding is made ready for the others to do the same.
"""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from itertools import compress, count, groupby, repeat
from typing import Any

import torch
from torch.autograd.graph import increment_version

from pyrift._arrays.views import ABSENT
from pyrift._arrays.watch import Change, TensorWatch
from pyrift._ffi.native import ffi
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.enlisting import enlist, enlist_latecomers
from pyrift.torch._optimizer.gradients import Gradients
from pyrift.torch._optimizer.groups import Group, check_can_be_captured, rate_on_gpu
from pyrift.torch._optimizer.handle import Handle, placeholder
from pyrift.torch._optimizer.member import Member, check_stand_ins_apart
from pyrift.torch._ranks.exchange import Exchange
from pyrift.torch._ranks.ranks import Placed, Ranks
from pyrift.torch._settings import Rule
from pyrift.torch._state.bound import BoundState
from pyrift.torch._state.slots import SlotMaker
from pyrift.torch._state.watch import catch_up, state_for_step
from pyrift.torch._tensors import is_capturing, is_on_gpu, local, row_of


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
        self.is_queued = False  # its steps are, so that nothing here may wait for the GPU
        self._groups = [Group(rule, each, n, optimizer.defaults) for n, each in enumerate(groups)]
        settings = [group.setting for group in self._groups]

        listed = [(each, index) for index, group in enumerate(groups) for each in group["params"]]
        home = torch.device("cpu")  # of a handle that has no parameter
        if any(setting.is_capturable for setting in settings):
            extras = {**extras, "capturable": True}
            home = listed[0][0].device if listed else home

        def handle_key(member: Member) -> tuple[bool, int, str, str]:
            native, precision = settings[member.group].native, maker.precision_of(member.parameter)
            return member.is_empty, member.ordinal, native.__name__, precision

        def bind(members: list[Member]) -> None:
            keyed = sorted((handle_key(each), each.position, each) for each in members)
            members = [member for *_, member in keyed]
            self._state = BoundState(rule, maker, state, members, settings)
            self._gradients = Gradients(
                members, [each for each, _ in listed], rule.takes_sparse, not is_on_gpu(home)
            )
            self._gradients.read(placed)
            # Numbers that librift keeps must advance in an empty shard too: a checkpoint takes any
            # rank's. If a GPU decides the steps, they include the counts.
            has_numbers = self._state.has_running_numbers or is_on_gpu(home)
            self._members = [each for each in members if has_numbers or not each.is_empty]
            self.handles: list[Handle] = []
            begin = 0
            for (*_, precision), run in groupby(key for key, _, _ in keyed[: len(self._members)]):
                own = members[begin : begin + len(list(run))]
                add_handle(own, begin, {**extras, "state_precision": precision})
                begin += len(own)
            self._watch_values(members)

        def add_handle(own: list[Member], begin: int, options: Mapping[str, Any]) -> None:
            replicas = [ranks.is_replica(member.parameter, member.name) for member in own]
            handle = Handle(own, {m.group: settings[m.group] for m in own}, options, replicas)
            self._state.bind(handle, begin, begin + len(own))
            if not (maker.keeps_count or any(settings[m.group].own_slots for m in own)):
                handle.mark_stepped([id(member.parameter) in stepped for member in own])
            handle.gradients = self._gradients.table + begin
            self.handles.append(handle)

        members = list(enlist(listed, settings, state, names, stepped))
        is_bound = False
        if stepped and not all(id(member.parameter) in stepped for member in members):
            keys = {handle_key(member) for member in members if not member.is_empty}
            late = enlist_latecomers(listed, settings, state, names, members)
            # librift may refuse one that would never be stepped, as when it overlaps another.
            with suppress(InvalidArgumentError):
                bind(members + [member for member in late if handle_key(member) in keys])
                is_bound = True
        if not is_bound:
            bind(members)
        if not self.handles:
            self.handles.append(Handle([placeholder(home)], {0: settings[0]}, extras, [False]))
        self.exchange: Exchange | None = None
        self._followers = self.handles  # of the groups' options
        if rule.orthogonalizes and ranks.groups:
            parameters = [each for each, _ in listed]
            self.exchange = Exchange(
                self.handles, self._gradients.members, parameters, settings, extras, ranks
            )
            self._followers = [*self.handles, *self.exchange.workers.values()]
        self._on_gpus = [handle for handle in self.handles if handle.gpu is not None]

    def _watch_values(self, members: list[Member]) -> None:
        self._watched = [member.parameter for member in members]
        self._is_sharded = any(local(each) is not each for each in self._watched)
        self._with_stand_ins = [member for member in members if member.stand_in is not None]
        if self._with_stand_ins:
            check_stand_ins_apart(self._members)
        self._watch = TensorWatch(list(map(local, self._watched)))

    def follow(self, placed: Placed) -> bool:
        optimizer: Any = self._optimizer()
        groups = optimizer.param_groups
        if len(groups) != len(self._groups):
            return False
        if self.is_queued:
            groups = list(map(Group.without_rate_on_gpu, self._groups, groups))
        is_current = (
            all(map(Group.follow, self._groups, groups, repeat(self._followers)))
            and self._follow_values()
            and self._state.is_current(state_for_step(optimizer), self.is_queued)
            and self._gradients.read(placed)
        )
        if is_current and (waiting := self._state.waiting):
            present = compress(count(), self._gradients.statuses)
            if late := sorted(waiting.intersection(present)):
                if self.is_queued and is_capturing():
                    return False
                self._state.admit(late)
        return is_current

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

    def check_can_be_captured(self) -> None:
        for group in self._param_groups():
            check_can_be_captured(group)
        for member in self._with_stand_ins:
            raise InvalidArgumentError(
                f"{member.name!r} is stepped in a copy, which cannot be captured in a CUDA graph: "
                "make it a plain, dense tensor"
            )

    def check_graph_is_current(self) -> None:
        """Tells librift of numbers that were changed behind a graph's back, and raises if any."""
        for own, group in zip(self._groups, self._param_groups(), strict=False):
            if key := own.changed_key(group):
                own.follow(own.without_rate_on_gpu(group), self._followers)
                raise InvalidArgumentError(
                    f"{key} was changed after a step was captured in a CUDA graph, and any replay "
                    "since then has missed it. Only an lr that is a tensor on the GPU is read anew"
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
