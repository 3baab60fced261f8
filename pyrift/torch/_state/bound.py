"""Optimizer state as ordinary tensors under torch's names, which callers may edit or replace."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyrift._arrays.views import Row
from pyrift._ffi.native import lib
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.member import Member
from pyrift.torch._settings import Rule, Setting
from pyrift.torch._state.slots import SlotMaker, has_slot, rows_of
from pyrift.torch._state.watch import Entry, State, Watch


def _check_complete(rule: Rule, entry: Entry, name: str) -> None:
    required = [slot for slot, key in rule.slots.items() if key is None]
    for key in ["step"] * rule.keeps_count + required:
        if not has_slot(entry, key):
            raise InvalidArgumentError(f"the state of {name!r} lacks {key!r}")


def _count_in(entry: Entry, name: str) -> int:
    count = float(entry.get("step", 0))
    if not (count.is_integer() and 0 <= count < 2**63):
        raise InvalidArgumentError(f"the step of {name!r} is {count}; it must be a count")
    return int(count)


def _as_counter(count: int) -> Tensor:
    return torch.from_numpy(np.array(count, np.float32))


def has_slots(entry: Entry | None, setting: Setting) -> bool:
    return all(has_slot(entry or {}, slot) for slot in setting.slots)


def _first_count(rule: Rule, entry: Entry, setting: Setting, name: str) -> int:
    if rule.keeps_count:
        return _count_in(entry, name)
    # SGD takes a count of 0 to mean that its buffer is new.
    return max(_count_in(entry, name), 1) if has_slots(entry, setting) else 0


def copy_for_loading(
    rule: Rule, maker: SlotMaker, parameter: Tensor, entry: Entry, setting: Setting, name: str
) -> Entry:
    """Checks a saved entry, and copies it so that it shares nothing with its source."""
    if not entry:
        return {}
    _check_complete(rule, entry, name)
    copied = {
        key: _as_counter(_count_in(entry, name)) if key == "step" else copy.deepcopy(item)
        for key, item in entry.items()
        if key not in maker.keys
    }
    return copied | maker.fit(parameter, name, entry, setting, is_saved=True)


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
        self._members, self._maker = members, maker
        self._unpublished: list[Entry] | None = []
        counts = []
        for member in members:
            parameter, name, setting = member.parameter, member.name, settings[member.group]
            entry = state.get(parameter) or {}
            if entry and any(has_slot(entry, key) for key in ("step", *rule.slots)):
                _check_complete(rule, entry, name)
            self._unpublished.append(maker.fit(parameter, name, entry, setting, is_saved=False))
            counts.append(_first_count(rule, entry, setting, name))
        self._first_counts = np.array(counts, np.int64)
        # Each "step" is a window on this array, so that one addition advances them all.
        self._counts = self._first_counts.astype(np.float32)

    def rows(self, begin: int, end: int) -> dict[str, Row]:
        """The arguments of rt_adam_bind_state for some of the members."""
        assert self._unpublished is not None
        counts = self._first_counts
        first_count = counts.ctypes.data
        rows = {}
        for index in range(begin, end):
            name = self._members[index].name
            rows[f"step.{name}"] = first_count + index * counts.itemsize, 1, lib.RT_INT64
            rows |= rows_of(self._unpublished[index], name)
        return rows

    def is_current(self, state: State) -> bool:
        return (
            self._unpublished is None
            and self._watch.is_undisturbed(state)
            and self._seen_counts == self._counts.tobytes()
        )

    def begin_step(self) -> None:
        self._counts_before = self._counts.copy()

    def record_step(self, state: State, stepped: np.ndarray) -> None:
        """`stepped` is 1 for each member that had a gradient. Doing it again changes nothing."""
        if self._unpublished is not None:
            self._publish(state, self._unpublished)
        np.add(self._counts_before, stepped, self._counts)
        self._seen_counts = self._counts.tobytes()
        self._watch.announce_write()

    def _publish(self, state: State, entries: list[Entry]) -> None:
        counters, maker = [], self._maker
        for index, (member, fields) in enumerate(zip(self._members, entries, strict=True)):
            if maker.keeps_count:
                counters.append(torch.from_numpy(self._counts[index, ...]))
                fields = {"step": counters[-1], **fields}
            if fields or member.parameter in state:
                entry = state.setdefault(member.parameter, {})
                for key in entry.keys() & maker.keys - fields.keys():  # of an earlier format
                    del entry[key]
                entry.update(fields)
        slots = [slot for fields in entries for slot in fields.values()]
        self._watch = Watch(state, {"step", *maker.keys}, slots, counters, maker.witness)
        self._unpublished = None
