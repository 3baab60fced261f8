"""Notices when torch tensors are given other memory or another layout in place."""

import enum
import weakref
from operator import add, call
from typing import Any

from pyrift._arrays.reader import describe, have_headers, indices_left, record_headers


class Change(enum.IntEnum):
    NONE = 0
    MOVED = 1  # only addresses differ, and every element is still in memory
    REFORMED = 2  # anything else: a type, device, shape, stride or lazy sign


class TensorWatch:
    """Remembers the memory and layout of some tensors, without keeping them alive.

    The quick test compares the bytes of torch's C++ objects ("headers") with a copy. Only if those
    differ are the tensors' types, shapes, strides and addresses compared.
    """

    __slots__ = ("_addresses", "_forms", "_headers")

    def __init__(self, tensors: list[Any]) -> None:
        self._forms, self._addresses = _look_at(tensors)
        self._headers = record_headers(tensors)

    def extend(self, tensors: list[Any]) -> None:
        """Watches these too. From now on they come last in the list given to `change_in`."""
        forms, addresses = _look_at(tensors)
        old, new = self._headers, record_headers(tensors)
        self._headers = None if old is None or new is None else old + new
        self._forms, self._addresses = (
            tuple(map(add, self._forms, forms)),
            self._addresses + addresses,
        )

    def change_in(self, tensors: list[Any]) -> Change:
        """How the tensors have changed since the watch began."""
        if self._headers is not None and have_headers(tensors, self._headers, False):
            return Change.NONE
        forms, addresses = _look_at(tensors)
        if forms != self._forms:
            return Change.REFORMED
        if addresses != self._addresses:
            return Change.MOVED
        self._headers = record_headers(tensors)
        return Change.NONE

    def change_behind(self, references: list[weakref.ref[Any]]) -> Change:
        """`change_in` for weak references."""
        if self._headers is not None and have_headers(references, self._headers, True):
            return Change.NONE
        tensors = list(map(call, references))
        is_whole = all(tensor is not None for tensor in tensors)
        return self.change_in(tensors) if is_whole else Change.REFORMED


def _look_at(tensors: list[Any]) -> tuple[tuple[Any, ...], bytes]:
    """Their forms, and their addresses."""
    statuses, forms, addresses = describe(tensors)
    others = [_form_of(tensors[index]) for index in indices_left(statuses)]
    return (statuses, forms, others), addresses


def _form_of(tensor: Any) -> tuple[object, ...]:
    """For a tensor that the reader cannot vouch for, so its memory counts as part of its form."""
    try:
        memory = tensor.data_ptr(), tensor.untyped_storage().nbytes(), tensor.shape, tensor.stride()
    except RuntimeError:  # it is sparse, or has no storage
        memory = None
    return type(tensor), tensor.dtype, tensor.device, tensor.is_neg(), tensor.is_conj(), memory
