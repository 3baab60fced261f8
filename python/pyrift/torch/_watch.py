"""Notices when the caller replaces, moves or writes to state that librift has checked."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter, call
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from pyrift.torch._tensors import local

State = Mapping[Tensor, dict[str, Any]]

_version_of = attrgetter("_version")


def _items_of(state: State) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, state.values()))


class Watch:
    """Holds no tensor of the state, so that a caller who offloads it gets the memory back.

    A step leaves none of these objects in the cache, and so each look at one counts.
    """

    def __init__(
        self, state: State, slots: Sequence[Tensor], counters: Sequence[Tensor], witness: Tensor
    ) -> None:
        watched = set(map(id, chain(slots, counters)))
        self._is_watched = [id(item) in watched for item in _items_of(state)]
        tensors = list(compress(_items_of(state), self._is_watched))
        self._is_sharded = any(local(slot) is not slot for slot in slots)
        # An id stands for its object only as long as that lives.
        self._dead: list[object] = []
        self._lives = [weakref.ref(tensor, self._dead.append) for tensor in tensors]
        self._id_count = len(state) + len(tensors)
        self._pack_ids = Struct(f"{self._id_count}P").pack
        self._pack_addresses = Struct(f"{len(tensors)}P").pack
        self._ids, self._addresses = self._ids_of(state, tensors), self._addresses_of(tensors)

        parts = [*slots, *map(local, slots)] if self._is_sharded else slots
        before = list(map(_version_of, parts))
        torch.autograd.graph.increment_version(witness)
        independent = (
            part for part, old in zip(parts, before, strict=True) if part._version == old
        )
        self._witnesses = [weakref.ref(each, self._dead.append) for each in (witness, *independent)]

    def _ids_of(self, state: State, tensors: list[Tensor]) -> bytes:
        return self._pack_ids(*map(id, state), *map(id, tensors))

    def _addresses_of(self, tensors: list[Tensor]) -> bytes:
        parts: Iterable[Tensor] = map(local, tensors) if self._is_sharded else tensors
        return self._pack_addresses(*map(Tensor.data_ptr, parts))

    def is_undisturbed(self, state: State) -> bool:
        """Since the last `announce_write`."""
        tensors = list(compress(_items_of(state), self._is_watched))
        return (
            not self._dead
            and len(state) + len(tensors) == self._id_count
            and self._ids == self._ids_of(state, tensors)
            and self._addresses == self._addresses_of(tensors)
            and self._versions == list(map(_version_of, map(call, self._witnesses)))
        )

    def announce_write(self) -> None:
        witnesses: list[Any] = list(map(call, self._witnesses))
        torch.autograd.graph.increment_version(witnesses)
        self._versions = list(map(_version_of, witnesses))
