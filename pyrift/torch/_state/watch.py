"""Notices when the caller replaces, moves or writes to state that librift has checked."""

import weakref
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from operator import attrgetter, call
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from pyrift.torch._tensors import local

Entry = dict[str, Any]  # the state of one parameter
State = dict[Tensor, Entry]

_version_of = attrgetter("_version")


def _contents_of(state: State) -> tuple[list[int], list[str]]:
    """What is in the dicts, by identity, and under which keys."""
    items = chain.from_iterable(map(dict.values, state.values()))
    return list(map(id, chain(state, items))), list(chain.from_iterable(state.values()))


def _places_of(state: State, keys: Collection[str]) -> list[tuple[int, str, int]]:
    return [
        (id(parameter), key, id(item))
        for parameter, entry in state.items()
        for key, item in entry.items()
        if key in keys
    ]


class Watch:
    """Holds no tensor of the state, so that a caller who offloads it gets the memory back.

    A step leaves none of these objects in the cache, and so each look at one counts.
    """

    def __init__(
        self,
        state: State,
        keys: Collection[str],
        slots: Sequence[Tensor],
        counters: Sequence[Tensor],
        witness: Tensor,
    ) -> None:
        """`keys` are those of an entry that a step may read."""
        self._keys, self._places = keys, _places_of(state, keys)
        self._contents = _contents_of(state)
        self._is_sharded = any(local(slot) is not slot for slot in slots)
        # An id stands for its object only as long as that lives.
        self._dead: list[object] = []
        self._tensors = [weakref.ref(each, self._dead.append) for each in chain(slots, counters)]
        self._pack = Struct(f"{len(self._tensors)}P").pack
        self._addresses = self._read_addresses()

        parts = [*slots, *map(local, slots)] if self._is_sharded else slots
        before = list(map(_version_of, parts))
        torch.autograd.graph.increment_version(witness)
        independent = (
            part for part, old in zip(parts, before, strict=True) if part._version == old
        )
        self._witnesses = [weakref.ref(each, self._dead.append) for each in (witness, *independent)]

    def _read_addresses(self) -> bytes:
        tensors: Iterable[Any] = map(call, self._tensors)
        parts = map(local, tensors) if self._is_sharded else tensors
        return self._pack(*map(Tensor.data_ptr, parts))

    def _are_in_place(self, state: State) -> bool:
        contents = _contents_of(state)
        if contents == self._contents:
            return True
        self._contents = contents  # the caller may only have updated keys of its own
        return _places_of(state, self._keys) == self._places

    def is_undisturbed(self, state: State) -> bool:
        """Since the last `announce_write`."""
        return (
            not self._dead
            and self._are_in_place(state)
            and self._addresses == self._read_addresses()
            and self._versions == list(map(_version_of, map(call, self._witnesses)))
        )

    def announce_write(self) -> None:
        witnesses: list[Any] = list(map(call, self._witnesses))
        torch.autograd.graph.increment_version(witnesses)
        self._versions = list(map(_version_of, witnesses))
