"""Optimizer state as ordinary tensors under torch's names, which callers may edit or replace."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrift._arrays.views import Row
from pyrift._ffi.native import check, encode, ffi, lib
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.handle import Handle
from pyrift.torch._optimizer.member import Member
from pyrift.torch._settings import Rule, Setting
from pyrift.torch._state.counters import Counters, count_in, new_counter
from pyrift.torch._state.fields import AVERAGE, CODES
from pyrift.torch._state.portable import name_coded_slots
from pyrift.torch._state.running import RunningNumbers, running_in
from pyrift.torch._state.slots import SlotMaker, has_slot, rows_of
from pyrift.torch._state.watch import Entry, State, Watch, is_in_shared_memory
from pyrift.torch._tensors import is_distributed, local


def _check_complete(rule: Rule, entry: object, name: str) -> None:
    """An entry has all that the rule needs, or none of it."""
    if not isinstance(entry, dict):
        raise InvalidArgumentError(f"the state of {name!r} is a {type(entry).__name__}, not a dict")
    if entry and any(has_slot(entry, key) for key in ("step", *rule.slots) if key != AVERAGE):
        required = [slot for slot, key in rule.slots.items() if key is None]
        for key in ["step"] * rule.keeps_count + required + list(rule.running[1:]):
            if not has_slot(entry, key):
                raise InvalidArgumentError(f"the state of {name!r} lacks {key!r}")


def has_slots(entry: Entry | None, setting: Setting) -> bool:
    return all(has_slot(entry or {}, slot) for slot in setting.own_slots)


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
    _check_complete(rule, entry, name)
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
        self._unpublished: list[Entry] | None = []
        self._stand_ins: set[tuple[int, str]] = set()  # by member and key
        self._bindings: list[tuple[Handle, list[Any], Any]] = []
        counts, steps, running = [], [], []
        for index, member in enumerate(members):
            parameter, name, setting = member.parameter, member.name, settings[member.group]
            entry = state.get(parameter) or {}
            _check_complete(rule, entry, name)
            fields = maker.fit(parameter, name, entry, setting, is_saved=False)
            self._unpublished.append(fields)
            if entry:
                self._stand_ins |= {(index, key) for key in self._to_copy_back(entry, fields, name)}
            counts.append(_first_count(rule, entry, setting, name))
            steps.append(entry.get("step"))
            running.append(running_in(rule, entry, name))
        has_running = rule.running[1:] or any(AVERAGE in fields for fields in self._unpublished)
        self._running = RunningNumbers(rule, running) if has_running else None
        self._running_keys, self.has_running_numbers = rule.running, bool(has_running)
        self._counts = np.array(counts, np.int64)  # librift reads them from here
        self._counters = Counters(steps, self._counts) if maker.keeps_count else None

    def _to_copy_back(self, entry: Entry, fields: Entry, name: str) -> list[str]:
        """The fields that stand in for a tensor whose memory others see, and so has to stay."""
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
        """Gives a handle the state of its members."""
        assert self._unpublished is not None
        counts = self._counts
        first_count = counts.ctypes.data
        count_rows: dict[str, Row] = {}
        rows: dict[str, Row] = {}
        for index in range(begin, end):
            name = self._members[index].name
            count_rows[f"step.{name}"] = first_count + index * counts.itemsize, 1, lib.RT_INT64
            rows |= rows_of(self._unpublished[index], name)
        if self._running:
            rows |= self._running.follow(handle, begin, handle.names)
        keys = [encode(key, "a parameter's name") for key in (*rows, *count_rows)]
        arrays = ffi.new("rt_array[]", [*rows.values(), *count_rows.values()])
        check(lib.rt_adam_bind_state(handle.pointer, keys, arrays, len(keys)))
        # Without counters, only librift goes on counting.
        self._bindings.append((handle, keys if self._counters else keys[: len(rows)], arrays))

    def is_current(self, state: State) -> bool:
        """False if the next step takes a new binding, which also says what is wrong."""
        if self._unpublished is not None or self._stand_ins or not self._watch.is_in_place(state):
            return False
        if self._running and not self._running.are_as_left():
            return False
        counters = self._counters
        if self._watch.needs_check or (counters and not counters.are_as_left()):
            return self._check_again()
        return True

    def _check_again(self) -> bool:
        """Has librift read the counts, check the slots' numbers and forget its bounds on them."""
        if self._counters and not self._counters.read_into(self._counts):
            return False
        np.maximum(self._counts, self._least_count, out=self._counts)
        for handle, keys, arrays in self._bindings:
            handle.follow_stream()
            if keys and lib.rt_adam_bind_state(handle.pointer, keys, arrays, len(keys)):
                return False
        self._watch.needs_check = self._watch.is_within_reach
        return True

    def begin_step(self) -> None:
        if self._counters:
            self._counters.begin_step()

    def record_step(self, state: State, stepped: np.ndarray) -> None:
        """`stepped` is 1 for each member that had a gradient. Doing it again changes nothing."""
        if self._unpublished is not None:
            self._publish(state, self._unpublished, stepped)
        if self._running:
            self._running.read()
        if self._counters:
            self._counters.advance(stepped)
        self._watch.announce_write()

    def _publish(self, state: State, entries: list[Entry], stepped: np.ndarray) -> None:
        maker = self._maker
        slots: dict[int, Tensor] = {}  # by id
        counters = self._counters.tensors if self._counters else []
        numbers = list(counters)
        for index, (member, fields) in enumerate(zip(self._members, entries, strict=True)):
            if not (fields or counters or member.parameter in state):
                continue
            entry = state.setdefault(member.parameter, {})
            if counters:
                entry["step"] = counters[index]
            if self._running:
                running = self._running.tensors_of(index, has_average=AVERAGE in fields)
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
        has_float16 = any(member.parameter.dtype == torch.float16 for member in self._members)
        keys = {"step", *maker.keys, *self._running_keys}
        self._watch = Watch(
            state,
            keys,
            [*slots.values()],
            numbers,
            maker.witness,
            has_float16=has_float16,
            has_shared_counter=bool(self._counters and self._counters.has_shared),
        )
        self._unpublished = None
