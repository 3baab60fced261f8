"""Which of an optimizer's parameters librift is told of."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress

from torch import Tensor

from pyrift._arrays.reader import are_writable_as, pack_any_layout
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.member import Member
from pyrift.torch._settings import Setting
from pyrift.torch._state.bound import has_slots
from pyrift.torch._state.watch import State
from pyrift.torch._tensors import native_device

Listed = Sequence[tuple[Tensor, int]]  # every parameter, with the index of its group


def enlist(
    listed: Listed,
    settings: Sequence[Setting],
    state: State,
    names: Mapping[int, str],
    stepped: Collection[int],
) -> Iterator[Member]:
    """Those that have a gradient, and those that had one before and are ready for another."""
    for position, (parameter, group) in enumerate(listed):
        if parameter.grad is not None:
            yield Member(parameter, names[id(parameter)], position, group)
        elif id(parameter) in stepped and has_slots(state.get(parameter), settings[group]):
            with suppress(InvalidArgumentError):
                yield Member(parameter, names[id(parameter)], position, group)


def enlist_latecomers(
    listed: Listed,
    settings: Sequence[Setting],
    state: State,
    names: Mapping[int, str],
    members: Sequence[Member],
) -> Iterator[Member]:
    """The plain parameters beside `members`, which may yet get a gradient, as experts do.

    One that has no state waits: it is given none until then.
    """
    taken = {member.position for member in members}
    others = [position for position in range(len(listed)) if position not in taken]
    values = [listed[position][0] for position in others]
    for device in {native_device(member.device) for member in members}:
        for position in compress(others, are_writable_as(values, pack_any_layout(device))):
            parameter, group = listed[position]
            entry = state.get(parameter)
            if not entry or has_slots(entry, settings[group]):
                member = Member(parameter, names[id(parameter)], position, group)
                member.is_waiting = not entry
                yield member
