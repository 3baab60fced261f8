"""The "step" tensors of the state, which are advanced in place as torch's are."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrift._ffi.native import ffi
from pyrift.errors import InvalidArgumentError
from pyrift.torch._state.watch import Entry, is_in_shared_memory

_FLOAT32_LIMIT = 2**24


def count_in(entry: Entry, name: str) -> int:
    step = entry.get("step")
    try:
        count = 0.0 if step is None else float(step)
    except (TypeError, ValueError, RuntimeError):
        count = float("nan")
    if not (count.is_integer() and 0 <= count < 2**63):
        raise InvalidArgumentError(f"the step of {name!r} is {step}; it must be a count")
    return int(count)


def new_counter(count: int) -> Tensor:
    """float32, as torch's are, for as long as that can count on."""
    dtype = torch.float32 if count < _FLOAT32_LIMIT else torch.float64
    return torch.tensor(count, dtype=dtype, device="cpu")


@functools.cache
def _limit_of(dtype: torch.dtype) -> int:
    """The type holds every count up to this one."""
    return int(2 / torch.finfo(dtype).eps) if dtype.is_floating_point else torch.iinfo(dtype).max


def _can_go_on(step: object, count: int) -> bool:
    """Whether the caller's "step" can be kept. One on a GPU would cost a wait at every step."""
    return (
        isinstance(step, Tensor)
        and step.is_cpu
        and not (step.is_complex() or step.dtype == torch.bool)
        and step.item() == count < _limit_of(step.dtype)
    )


class Counters:
    """One counter for each member: the one that its state has, or else a new one.

    A torch operation on each would take longer than a small step. So the float32 ones are read and
    written all at once, as elements of one array that spans the memory between them. That array is
    valid only while they stay at their addresses, which `Watch` checks.
    """

    def __init__(self, steps: Sequence[object], counts: np.ndarray) -> None:
        self._own_cells = counts.astype(np.float32)
        addresses = self._own_cells.ctypes.data + 4 * np.arange(len(counts))
        self.tensors: list[Tensor] = []
        self.has_shared = False
        self._others: dict[int, Tensor] = {}  # by member; their own cells count for nothing
        for index, (step, count) in enumerate(zip(steps, counts.tolist(), strict=True)):
            if _can_go_on(step, count):
                assert isinstance(step, Tensor)
                self.has_shared |= is_in_shared_memory(step)
            elif count < _FLOAT32_LIMIT:
                self.tensors.append(torch.from_numpy(self._own_cells[index, ...]))
                continue
            else:
                step = new_counter(count)
            self.tensors.append(step)
            if step.dtype == torch.float32 and not step.data_ptr() % 4:
                addresses[index] = step.data_ptr()
            else:
                self._others[index] = step
        self._limits = np.array([_limit_of(each.dtype) for each in self.tensors], np.float64)
        self._cells, self._places = _array_over(addresses)
        self._note(counts)

    def _note(self, counts: np.ndarray) -> None:
        self._steps_left = int((self._limits - counts).min(initial=_FLOAT32_LIMIT))
        self._seen = self._contents()

    def _contents(self) -> object:
        cells = self._cells[self._places].tobytes()
        return (cells, list(map(Tensor.item, self._others.values()))) if self._others else cells

    def are_as_left(self) -> bool:
        """Whether nobody else has changed one, and each can take another step."""
        return self._steps_left > 0 and self._seen == self._contents()

    def read_into(self, counts: np.ndarray) -> bool:
        """False if one holds no count, or has reached the last that its type can hold."""
        found = self._cells[self._places].astype(np.float64)
        found[list(self._others)] = list(map(Tensor.item, self._others.values()))
        if not ((found >= 0) & (found < self._limits) & (found == np.floor(found))).all():
            return False
        counts[:] = found
        self._note(counts)
        return True

    def values(self) -> list[float]:
        return list(map(Tensor.item, self.tensors))

    def overwrite(self, known: list[float], counts: np.ndarray, *, are_in_place: bool) -> None:
        """Sets those that still have their `known` values: the caller has written the others."""
        is_as_left = are_in_place
        with torch.inference_mode():  # which may write to any tensor
            for tensor, old, count in zip(self.tensors, known, counts.tolist(), strict=True):
                if tensor.item() != old:
                    is_as_left = False
                elif count < _limit_of(tensor.dtype):
                    tensor.fill_(count)
                else:
                    with torch.inference_mode(False):
                        tensor.data, is_as_left = new_counter(count), False
        if is_as_left:
            self._note(counts)

    def begin_step(self) -> None:
        self._next: tuple[np.ndarray, dict[int, Any]] | None = None
        self._steps_left -= 1

    def advance(self, stepped: np.ndarray) -> None:
        """Adds `stepped`, once however often it is called after `begin_step`.

        The counts are read only now, so that a step which another process took meanwhile is kept.
        """
        if self._next is None:
            others = {i: each.item() for i, each in self._others.items()} if self._others else {}
            self._next = self._cells[self._places] + stepped, others
        cells, others = self._next
        self._cells[self._places] = cells
        for index, count in others.items():
            with torch.inference_mode():  # which may write to any tensor
                self._others[index].fill_(count + int(stepped[index]))
        self._seen = self._contents() if others else cells.tobytes()


def _array_over(addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
    """An array that covers the float32s at these addresses, and their places in it."""
    if not len(addresses):
        return np.empty(0, np.float32), slice(None)
    first = int(addresses.min())
    memory = ffi.buffer(ffi.cast("char*", first), int(addresses.max()) + 4 - first)
    places = (addresses - first) // 4
    are_in_order = np.array_equal(places, np.arange(len(places)))
    return np.frombuffer(memory, np.float32), slice(None) if are_in_order else places
