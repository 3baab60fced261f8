"""Optimizer state as ordinary tensors under torch's names, which callers may edit or replace."""

import copy
import weakref
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrift._arrays.views import Row
from pyrift._ffi.native import check, ffi, lib
from pyrift._optimizer.description import FACTORS
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.handle import Handle, state_arguments
from pyrift.torch._optimizer.member import Member
from pyrift.torch._settings import Rule, Setting
from pyrift.torch._state.counters import Counters, count_in, new_counter
from pyrift.torch._state.fields import AVERAGE, CODES
from pyrift.torch._state.portable import name_coded_slots
from pyrift.torch._state.running import RunningNumbers, running_in
from pyrift.torch._state.slots import SlotMaker, has_slot, rows_of
from pyrift.torch._state.watch import Entry, State, Watch, is_in_shared_memory
from pyrift.torch._state.zeroing import zero_state
from pyrift.torch._tensors import is_capturing, is_distributed, local


def _check_complete(rule: Rule, parameter: Tensor, entry: object, name: str) -> None:
    """An entry has all that the rule needs, or none of it."""
    if not isinstance(entry, dict):
        raise InvalidArgumentError(f"the state of {name!r} is a {type(entry).__name__}, not a dict")
    keys = "step", *rule.slots, *rule.factors
    if entry and any(has_slot(entry, key) for key in keys if key != AVERAGE):
        always = (slot for slot, key in rule.slots.items() if key is None)
        required = list(rule.stored_slots(always, parameter))
        for key in ["step"] * rule.keeps_count + required + list(rule.running[1:]):
            if not has_slot(entry, key):
                raise InvalidArgumentError(f"the state of {name!r} lacks {key!r}")


def has_slots(entry: Entry | None, setting: Setting) -> bool:
    """Whether the entry has the slots that the setting needs, or factors in their place."""
    entry = entry or {}
    return all(has_slot(entry, slot) for slot in setting.own_slots) or any(
        has_slot(entry, factor) for factor in FACTORS
    )


def _first_count(rule: Rule, entry: Entry, setting: Setting, name: str) -> int:
    if rule.keeps_count:
        return count_in(entry, name)
    # These rules ask only whether the count is 0: SGD then starts its buffer from the gradient.
    return max(count_in(entry, name), 1) if has_slots(entry, setting) else 0


def copy_for_loading(
    rule: Rule, maker: SlotMaker, parameter: Tensor, entry: Entry, setting: Setting, name: str
) -> Entry:
    """Checks a saved entry, and copies it so that it shares nothing with its source."""
    if not entry:
        return {}
    _check_complete(rule, parameter, entry, name)
    running_in(rule, entry, name)
    copied = {
        key: new_counter(count_in(entry, name)) if key == "step" else copy.deepcopy(item)
        for key, item in entry.items()
        if key not in maker.keys
    }
    copied |= maker.fit(parameter, name, entry, setting, is_saved=True)
    name_coded_slots(parameter, copied)
    return copied


def _is_alike(old: object, new: Tensor) -> bool:
    """Whether a slot differs from its copy only in layout."""
    return (
        isinstance(old, Tensor)
        and (old.dtype, old.device, old.shape) == (new.dtype, new.device, new.shape)
        and not (is_distributed(old) or old.is_inference() or old.requires_grad)
    )


def _is_part_of_more(tensor: Tensor) -> bool:
    return 0 not in tensor.stride() and tensor.untyped_storage().nbytes() > tensor.nbytes


class _Lent:
    """The arrays that a handle has been given for the members from `begin` to `end`."""

    def __init__(self, handle: Handle, begin: int, end: int) -> None:
        self.handle, self.begin, self.end = handle, begin, end
        self.rows: dict[str, Row] = {}
        self.arguments: tuple[Any, Any, int] | None = None  # for binding them all again


class BoundState:
    """The members' state as librift was given it.

    New and converted tensors reach the optimizer's `state` only with a successful step. From then
    on they are held weakly, so that a caller who offloads them gets the memory back.
    """

    def __init__(
        self,
        rule: Rule,
        maker: SlotMaker,
        state: State,
        members: Sequence[Member],
        settings: Sequence[Setting],
    ) -> None:
        self._members, self._maker, self._least_count = members, maker, int(not rule.keeps_count)
        self._settings = settings
        self.waiting = {index for index, member in enumerate(members) if member.is_waiting}
        self._unpublished: dict[int, Entry] = {}  # the fields of a member
        self._stand_ins: set[tuple[int, str]] = set()  # by member and key
        self._lent: list[_Lent] = []
        self._watch: Watch | None = None
        self._known_counts: list[float] | None = None  # the counters, from before the queued steps
        self._are_bounds_forgotten = False
        counts, steps, entries, unzeroed = [], [], [], list[Tensor]()
        for index, member in enumerate(members):
            parameter, name, setting = member.parameter, member.name, settings[member.group]
            if entry := state.get(parameter) or {}:
                _check_complete(rule, parameter, entry, name)
                fields = maker.fit(parameter, name, entry, setting, is_saved=False)
                self._unpublished[index] = fields
                self._stand_ins |= {(index, key) for key in self._to_copy_back(entry, fields, name)}
            elif not member.is_waiting:
                self._unpublished[index] = maker.new(parameter, name, setting, unzeroed)
            counts.append(_first_count(rule, entry, setting, name))
            steps.append(entry.get("step"))
            entries.append(entry)
        zero_state(unzeroed)
        has_running = (
            rule.running[1:]
            or any(AVERAGE in fields for fields in self._unpublished.values())
            or any(AVERAGE in settings[members[index].group].slots for index in self.waiting)
        )
        names = (member.name for member in members)
        running = list(map(running_in, repeat(rule), entries, names)) if has_running else []
        self._first_counts = counts
        self._running = RunningNumbers(rule, running) if has_running else None
        self._running_keys, self.has_running_numbers = rule.running, bool(has_running)
        self._counts = np.array(counts, np.int64)  # librift reads them from here
        self._first_address = self._counts.ctypes.data
        self._counters = Counters(steps, self._counts) if maker.keeps_count else None

    def _to_copy_back(self, entry: Entry, fields: Entry, name: str) -> list[str]:
        """The keys of fields that are copies of a shared tensor, or of a view into a larger one.

        Such a tensor has to stay in the state, so the copy is written back to it after each step.
        """
        keys, is_spilling = [], self._maker.place is not None
        for key, new in fields.items():
            old: Any = entry.get(key)
            if old is new:
                continue
            if is_in_shared_memory(entry.get(key.removesuffix(CODES), old)):
                if old is None or self._maker.place == "host":
                    raise InvalidArgumentError(
                        f"the state of {name!r} is in shared memory, and cannot stay there with "
                        "this state_precision or state_spill: clone it, or leave the option out"
                    )
                is_number = new.is_floating_point() or new.is_complex()
                if old.shape == new.shape and (is_number or old.dtype == new.dtype):
                    keys.append(key)
            elif not is_spilling and _is_alike(old, new) and _is_part_of_more(old):
                keys.append(key)
        return keys

    def bind(self, handle: Handle, begin: int, end: int) -> None:
        """Gives a new handle the state of its members."""
        lent, members = _Lent(handle, begin, end), range(begin, end)
        self._lent.append(lent)
        if self._running:
            lent.rows = self._running.follow(handle, begin, handle.names)
        lent.rows |= self._field_rows(members)
        has_counts = self._counts[begin:end].any()
        handle.bind_state(lent.rows | self._count_rows(members) if has_counts else lent.rows)

    def admit(self, indices: list[int]) -> None:
        """Makes the state of waiting members that have got a gradient, and binds only that."""
        if not indices:
            return
        unzeroed: list[Tensor] = []
        for index in indices:
            member = self._members[index]
            setting = self._settings[member.group]
            self._unpublished[index] = self._maker.new(
                member.parameter, member.name, setting, unzeroed
            )
            self._counts[index] = self._first_counts[index]
        zero_state(unzeroed)
        self.waiting.difference_update(indices)
        for lent in self._lent:
            if own := [index for index in indices if lent.begin <= index < lent.end]:
                rows, lent.arguments = self._field_rows(own), None
                lent.rows |= rows
                lent.handle.follow_stream()
                lent.handle.bind_state(rows | self._count_rows(own) if self._counters else rows)

    def _field_rows(self, indices: Iterable[int]) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        for index in indices:
            if fields := self._unpublished.get(index):
                rows |= rows_of(fields, self._members[index].name)
        return rows

    def _count_rows(self, indices: Iterable[int]) -> dict[str, Row]:
        first, size, members = self._first_address, self._counts.itemsize, self._members
        return {f"step.{members[n].name}": (first + n * size, 1, lib.RT_INT64) for n in indices}

    def is_current(self, state: State, is_queued: bool) -> bool:
        """False if the next step takes a new binding, which also says what is wrong."""
        watch, counters = self._watch, self._counters
        if not watch or self._unpublished or self._stand_ins or not watch.is_in_place(state):
            return False
        if self._running and not self._running.are_as_left():
            return False
        recounts = counters is not None and (counters.has_shared or not counters.are_as_left())
        if recounts and is_queued:
            self._catch_up(state)
            if is_capturing() or not watch.is_in_place(state):
                return False
        if recounts and not self._read_counts():
            return False
        if recounts and is_queued:
            self._known_counts = self._counts.tolist()
        if recounts or (watch.needs_check and not is_queued):
            if not self._check_again(recounts):
                return False
            watch.needs_check = watch.is_within_reach
        return True

    def _read_counts(self) -> bool:
        if not (self._counters and self._counters.read_into(self._counts)):
            return False
        np.maximum(self._counts, self._least_count, out=self._counts)
        return True

    def _check_again(self, with_counts: bool) -> bool:
        """Has librift check and measure the slots again, and take new counts if `with_counts`."""
        for lent in self._lent:
            if lent.arguments is None:
                counts = self._count_rows(range(lent.begin, lent.end))
                lent.arguments = state_arguments(lent.rows | counts)
            keys, arrays, count = lent.arguments
            lent.handle.follow_stream()
            given = count if with_counts else len(lent.rows)
            if lib.rt_adam_bind_state(lent.handle.pointer, keys, arrays, given):
                return False
        return True

    def begin_step(self) -> None:
        if self._counters:
            self._counters.begin_step()

    def record_step(self, state: State, stepped: np.ndarray) -> None:
        """`stepped` is 1 for each member that had a gradient. Doing it again changes nothing."""
        watch = self._watch
        if not watch or self._unpublished:
            watch = self._publish(state, stepped)
        if self._running:
            self._running.read()
        if self._counters:
            self._counters.advance(stepped)
        watch.announce_write()

    def before_queueing(self) -> None:
        """Checking the state would wait. So if it may have changed, the step measures it anew."""
        if self._known_counts is None:
            self._known_counts = self._counters.values() if self._counters else []
        if self._watch and self._watch.needs_check:
            self._forget_bounds()

    def record_queued_step(self, state: State, stepped: np.ndarray) -> None:
        watch = self._watch
        if not watch or self._unpublished:
            watch = self._publish(state, stepped)
        watch.catch_up = watch.catch_up or weakref.WeakMethod(self._catch_up)
        watch.announce_write()
        self._are_bounds_forgotten, watch.needs_check = False, watch.is_within_reach
        if watch.needs_check:  # now, or a capture of the next step would do it at every replay
            self._forget_bounds()

    def start_queueing(self) -> None:
        self._forget_bounds()

    def _forget_bounds(self) -> None:
        """Has the next step measure the state. A graph does not capture a needless repeat."""
        if not (self._are_bounds_forgotten and is_capturing()):
            for lent in self._lent:
                check(lib.rt_adam_note_state_written(lent.handle.pointer))
            self._are_bounds_forgotten = True

    def _catch_up(self, state: State) -> None:
        """The caller is about to read the state, and may write it before the next replay."""
        if is_capturing() or self._known_counts is None or not self._watch:
            return
        for lent in self._lent:
            lent.handle.follow_stream()
            counts = ffi.from_buffer("int64_t[]", self._counts[lent.begin : lent.end])
            check(lib.rt_adam_step_counts(lent.handle.pointer, counts, len(counts)))
        if self._running and self._running.are_as_left():
            self._running.read()
        if self._counters:
            are_in_place = self._watch.is_in_place(state)
            self._counters.overwrite(self._known_counts, self._counts, are_in_place=are_in_place)
            self._known_counts = self._counts.tolist()
        self._forget_bounds()

    def _publish(self, state: State, stepped: np.ndarray) -> Watch:
        maker = self._maker
        slots: dict[int, Tensor] = {}  # by id
        counters = self._counters.tensors if self._counters else []
        numbers, entries = [], {}
        for index, fields in self._unpublished.items():
            member = self._members[index]
            if not (fields or counters or member.parameter in state):
                continue
            entry = state.setdefault(member.parameter, {})
            if self._watch:
                entries[member.parameter] = entry
            if counters:
                entry["step"] = counters[index]
                numbers.append(counters[index])
            if self._running:
                running = self._running.tensors_of(index, keeps_average=AVERAGE in fields)
                entry.update(running)
                numbers += running.values()
            if maker.keys.isdisjoint(entry):
                entry.update(fields)
                slots.update(zip(map(id, fields.values()), fields.values(), strict=True))
                name_coded_slots(member.parameter, entry)
                continue
            for key in entry.keys() & maker.keys - fields.keys():  # of an earlier format
                del entry[key]
            for key, new in fields.items():
                old: Any = entry.get(key, new)
                if (index, key) in self._stand_ins:
                    if stepped[index]:
                        with torch.inference_mode():  # which may write to any tensor
                            local(old).copy_(local(new))
                elif not (old is new or id(old) in slots or maker.place) and _is_alike(old, new):
                    old.data = new  # the caller may have kept the tensor
                else:
                    entry[key] = new
                slots[id(entry[key])] = entry[key]
            name_coded_slots(member.parameter, entry)
        watch = self._watch or self._new_watch(state)
        watch.add(entries if self._watch else state, [*slots.values()], numbers)
        self._watch, self._unpublished = watch, {}
        return watch

    def _new_watch(self, state: State) -> Watch:
        return Watch(
            state,
            {"step", *self._maker.keys, *self._running_keys},
            self._maker.witness,
            has_float16=any(member.parameter.dtype is torch.float16 for member in self._members),
            has_shared_counter=bool(self._counters and self._counters.has_shared),
        )
