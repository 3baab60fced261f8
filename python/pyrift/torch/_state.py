"""Optimizer state as ordinary tensors under torch's names, which callers may edit or replace."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyrift._native import ffi, lib
from pyrift.errors import InvalidArgumentError
from pyrift.torch._member import Member, check_matches
from pyrift.torch._settings import Rule, Setting
from pyrift.torch._tensors import check_memory, is_laid_out, local, row_of
from pyrift.torch._watch import Entry, State, Watch


class SlotMaker:
    """Makes an optimizer's slots. Nothing else decides their types, sizes and layouts.

    Each has its own memory, but all share the version counter of `witness`: one look at that tells
    whether anyone wrote to any of them.
    """

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.witness = torch.empty(0, device="cpu")

    def new(self, parameter: Tensor, source: Tensor | None = None) -> Tensor:
        """Zeros, or a copy of `source`."""
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        with torch.inference_mode(False), torch.no_grad():
            made = torch.zeros_like(parameter, dtype=dtype)
            if source is not None:
                local(made).copy_(local(source))
            if type(made) is not Tensor or made.is_meta:
                return made
            slot = self.witness.detach()
            slot.data = made
        return slot

    def fit(self, member: Member, name: str, present: Tensor | None) -> Tensor:
        """The slot that is present, if librift can take it as it is."""
        if present is not None:
            member.check_matches(present, name)
            own, value = local(present), member.value
            check_memory(own, f"the {name} of {member.name!r}")
            is_alike = (own.dtype, own.device) == (value.dtype, value.device)
            if is_alike and is_laid_out(own, member.strides) and not own.is_inference():
                return present
        return self.new(member.parameter, present)


def _check_complete(rule: Rule, entry: Entry, name: str) -> None:
    required = [slot for slot, key in rule.slots.items() if key is None]
    for key in ["step"] * rule.keeps_count + required:
        if entry.get(key) is None:
            raise InvalidArgumentError(f"the state of {name!r} lacks {key!r}")


def _count_in(entry: Entry, name: str) -> int:
    count = float(entry.get("step", 0))
    if not (count.is_integer() and 0 <= count < 2**63):
        raise InvalidArgumentError(f"the step of {name!r} is {count}; it must be a count")
    return int(count)


def has_slots(entry: Entry | None, setting: Setting) -> bool:
    return all(entry and entry.get(slot) is not None for slot in setting.slots)


def copy_for_loading(
    rule: Rule, maker: SlotMaker, parameter: Tensor, entry: Entry, name: str
) -> Entry:
    """Checks a saved entry, and copies it so that it shares nothing with its source."""
    if entry:
        _check_complete(rule, entry, name)
    copied = {}
    for key, item in entry.items():
        if key == "step" and rule.keeps_count:
            copied[key] = torch.tensor(_count_in(entry, name), dtype=torch.float32, device="cpu")
        elif key in rule.slots and item is not None:
            check_matches(parameter, item, f"the saved {key} of {name!r}")
            copied[key] = maker.new(parameter, item)
        else:
            copied[key] = copy.deepcopy(item)
    return copied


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
            entry, slots = state.get(member.parameter) or {}, settings[member.group].slots
            if any(entry.get(key) is not None for key in ("step", *rule.slots)):
                _check_complete(rule, entry, member.name)
            self._unpublished.append({s: maker.fit(member, s, entry.get(s)) for s in slots})
            # SGD only has to know whether its buffer is new.
            is_under_way = has_slots(entry, settings[member.group])
            counts.append(_count_in(entry, member.name) if rule.keeps_count else is_under_way)
        self._first_counts = np.array(counts, np.int64)
        # Each "step" is a window on this array, so that one addition advances them all.
        self._counts = self._first_counts.astype(np.float32)
        self._keeps_count = rule.keeps_count

    def rows(self, begin: int, end: int) -> dict[str, tuple[int, int, int]]:
        """The arguments of rt_adam_bind_state for some of the members."""
        assert self._unpublished is not None
        counts = ffi.from_buffer("int64_t[]", self._first_counts)
        rows = {}
        for index in range(begin, end):
            name = self._members[index].name
            rows[f"step.{name}"] = int(ffi.cast("uintptr_t", counts + index)), 1, lib.RT_INT64
            for slot, tensor in self._unpublished[index].items():
                rows[f"{slot}.{name}"] = row_of(local(tensor))
        return rows

    def is_current(self, state: State) -> bool:
        return (
            self._unpublished is None
            and self._watch.is_undisturbed(state)
            and self._seen_counts == self._counts.tobytes()
        )

    def record_step(self, state: State, stepped: np.ndarray) -> None:
        """`stepped` is 1 for each member that had a gradient."""
        if self._unpublished is not None:
            self._publish(state, self._unpublished)
        self._counts += stepped
        self._seen_counts = self._counts.tobytes()
        self._watch.announce_write()

    def _publish(self, state: State, entries: list[Entry]) -> None:
        counters = []
        for index, (member, entry) in enumerate(zip(self._members, entries, strict=True)):
            if self._keeps_count:
                counters.append(torch.from_numpy(self._counts[index, ...]))
                entry = {"step": counters[-1], **entry}
            if entry:
                state.setdefault(member.parameter, {}).update(entry)
        slots = [slot for entry in entries for slot in entry.values()]
        self._watch = Watch(state, slots, counters, self._maker.witness)
        self._unpublished = None
