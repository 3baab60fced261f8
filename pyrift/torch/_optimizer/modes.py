"""Moves the parameters between the point that a rule trains and the one that is evaluated."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.autograd.graph import increment_version

from pyrift._arrays.views import Row
from pyrift._ffi.interrupts import carry_through
from pyrift._ffi.native import check, lib
from pyrift.errors import RiftError
from pyrift.torch._optimizer.handle import Handle
from pyrift.torch._optimizer.member import Member
from pyrift.torch._optimizer.names import named_parameters
from pyrift.torch._ranks.copies import drop_gathered_copies, send_share_to_all
from pyrift.torch._settings import DEFAULT_EXTRAS
from pyrift.torch._state.fields import REMAINDER
from pyrift.torch._state.running import running_in, running_rows
from pyrift.torch._state.slots import has_slot, rows_of
from pyrift.torch._tensors import local

if TYPE_CHECKING:
    from pyrift.torch._optimizer.optimizer import Optimizer

TRAIN_MODE = "train_mode"  # a key of every group, so that it is saved with them


def set_mode(optimizer: "Optimizer", *, trains: bool) -> None:
    """Changes the mode, which must be the other one. If this is refused, the mode stays."""
    optimizer._history.check_average_is_out()
    parameters, zero = optimizer._parameters(), optimizer._zero()
    drop_gathered_copies(parameters, optimizer.model)
    parts = list(_parts_of(optimizer, trains=not trains))

    def change() -> None:
        try:
            for part in parts:
                part.enter(trains=trains)
        except RiftError:
            for part in parts:
                part.enter(trains=not trains)
            raise
        # At each step, ZeroRedundancyOptimizer copies its own groups' keys over ours.
        for group in optimizer.param_groups + (zero.param_groups if zero else []):
            group[TRAIN_MODE] = trains

    carry_through(change)
    if zero:
        send_share_to_all(zero, parameters)


def _code_of(*, trains: bool) -> int:
    return int(lib.RT_MODE_TRAIN if trains else lib.RT_MODE_EVAL)


def _parts_of(optimizer: "Optimizer", *, trains: bool) -> Iterator["_Part"]:
    state, maker, rule = optimizer.state, optimizer._slot_maker(), optimizer._rule
    members: dict[tuple[torch.device, str], list[Member]] = defaultdict(list)
    for position, (parameter, name, _) in enumerate(named_parameters(optimizer.param_groups)):
        entry = state.get(parameter) or {}
        if any(has_slot(entry, slot) for slot in rule.slots) and local(parameter).numel():
            member = Member(parameter, name, position, 0)
            members[member.device, maker.precision_of(parameter)].append(member)
    for (_, precision), own in members.items():
        yield _Part(optimizer, own, precision, trains=trains)


class _Part:
    """Changes the mode of the parameters that share a device and a state precision.

    It makes its own handle, since the optimizer has none before a step or after a load.
    """

    def __init__(
        self, optimizer: "Optimizer", members: list[Member], precision: str, *, trains: bool
    ) -> None:
        state, maker, rule = optimizer.state, optimizer._slot_maker(), optimizer._rule
        # The move depends on the state alone, and on no option.
        setting = rule.read(optimizer.defaults | {"ema_decay": 0})
        self._members, self._fields = members, []
        mode = np.array(_code_of(trains=trains), np.int64)
        rows: dict[str, Row] = {"mode": (mode.ctypes.data, 1, lib.RT_INT64)}
        running = np.array([running_in(rule, state[m.parameter], m.name) for m in members])
        for member, numbers in zip(members, running, strict=True):
            entry = state[member.parameter]
            fields = maker.fit(member.parameter, member.name, entry, setting, is_saved=False)
            if REMAINDER in fields:  # the one field that is written, so no copy will do
                entry[REMAINDER] = fields[REMAINDER]
            self._fields.append(fields)
            rows |= rows_of(fields, member.name) | running_rows(rule, numbers, member.name)
            if member.stand_in is not None:
                member.fill_stand_in()
        extras = DEFAULT_EXTRAS | {"state_precision": precision, "state_spill": maker.place}
        self._handle = Handle(members, {0: setting}, extras, [False] * len(members))
        self._handle.bind_state(rows)

    def enter(self, *, trains: bool) -> None:
        """Doing it again changes nothing."""
        check(lib.rt_adam_set_mode(self._handle.pointer, _code_of(trains=trains)))
        self._handle.finish()
        for member in self._members:
            member.write_stand_in_back()
        written = [member.parameter for member in self._members]
        increment_version(written + list(map(local, written)))
        torch.clear_autocast_cache()  # inside its block, autocast reuses its casts of the values
