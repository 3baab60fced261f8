"""Copies of a changing array, for JAX to keep for as long as it likes."""

import gc
import weakref
from typing import NamedTuple

import numpy as np

from pyrift._arrays.views import HOST
from pyrift._ffi.native import check, ffi, lib

_ALIGNMENT = 64  # at which JAX's CPU platform uses host memory as it is, instead of copying it


class Loan(NamedTuple):
    memory: memoryview
    borrower: weakref.ref[np.ndarray]


class Snapshots:
    """Reuses memory, because the page faults of fresh memory cost more than the copy does.

    That happens only where it would otherwise have been freed: when the snapshot in it has gone,
    and so every view of that, every JAX array over it and every transfer from it.
    """

    __slots__ = ("_loans", "_source")

    def __init__(self, source: np.ndarray) -> None:
        self._source = source
        self._loans: list[Loan] = []

    def take(self) -> np.ndarray:
        source, memory = self._source, self._reclaim()
        if memory is None:
            gc.collect(0)  # JAX puts off dropping its references until there is a collection
            memory = self._reclaim() or _allocate(source.nbytes)
        # The weak reference below needs every view of `flat` to keep `flat` itself alive. NumPy
        # would point them at the array that owns the memory, but it stops at a memoryview.
        flat = np.frombuffer(memory, source.dtype)
        # A training loop holds one snapshot while it asks for the next, so two are enough.
        self._loans = [*self._loans[-1:], Loan(memory, weakref.ref(flat))]
        to = ffi.from_buffer(memory)
        check(lib.rt_copy(HOST, ffi.NULL, to, ffi.from_buffer(source), source.nbytes))
        return flat.reshape(source.shape)

    def _reclaim(self) -> memoryview | None:
        for index, loan in enumerate(self._loans):
            if loan.borrower() is None:
                return self._loans.pop(index).memory
        return None


def _allocate(size: int) -> memoryview:
    padded = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages where they help
    start = -padded.ctypes.data % _ALIGNMENT
    return padded[start : start + size].data
