"""A rule's running numbers, such as `ema_count`, as float64 scalars in each parameter's state."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrift._arrays.views import Row
from pyrift._ffi.native import check, ffi, lib
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.handle import Handle
from pyrift.torch._settings import Rule
from pyrift.torch._state.fields import AVERAGE, AVERAGE_COUNT
from pyrift.torch._state.watch import Entry


def running_in(rule: Rule, entry: Entry, name: str) -> list[float]:
    """The entry's numbers, in librift's order. A missing `ema_count` is 1 if there is an `ema`."""
    numbers = []
    for key in rule.running:
        item: Any = entry.get(key, 0)
        if key == AVERAGE_COUNT:
            item = 0 if entry.get(AVERAGE) is None else entry.get(key, 1)
        try:
            numbers.append(float(item))
        except (TypeError, ValueError, RuntimeError):
            numbers.append(math.nan)
        if not 0 <= numbers[-1] < math.inf:
            raise InvalidArgumentError(
                f"the {key} of {name!r} is {item}; it must be finite and at least 0"
            )
    return numbers


def has_average(entry: Entry) -> bool:
    return entry.get(AVERAGE) is not None and bool(entry.get(AVERAGE_COUNT, 1) > 0)


def discard_averages(entries: Iterable[Entry]) -> None:
    """Each starts afresh at its parameter's next step."""
    for entry in entries:
        if AVERAGE_COUNT in entry:
            entry[AVERAGE_COUNT].zero_()


def running_rows(rule: Rule, numbers: np.ndarray, name: str) -> dict[str, Row]:
    """One parameter's numbers under librift's keys."""
    first = numbers.ctypes.data
    return {
        f"{key}.{name}": (first + place * numbers.itemsize, 1, lib.RT_FLOAT64)
        for place, key in enumerate(rule.running)
    }


class RunningNumbers:
    """The numbers of all members in one array, which librift fills in after each step.

    The tensors in the state are views of it, so a step has no work to do for each of them.
    """

    def __init__(self, rule: Rule, numbers: Sequence[list[float]]) -> None:
        self._rule = rule
        self._cells = np.array(numbers, np.float64).reshape(len(numbers), len(rule.running))
        self._seen = self._cells.tobytes()
        self._readers: list[tuple[Handle, Any, int]] = []

    def follow(self, handle: Handle, begin: int, names: Sequence[str]) -> dict[str, Row]:
        """Gives what to bind to the handle whose members start at `begin`."""
        cells = self._cells[begin : begin + len(names)]
        self._readers.append((handle, ffi.from_buffer("double[]", cells), cells.size))
        each = (running_rows(self._rule, *pair) for pair in zip(cells, names, strict=True))
        return {key: row for rows in each for key, row in rows.items()}

    def are_as_left(self) -> bool:
        return self._cells.tobytes() == self._seen

    def read(self) -> None:
        for handle, cells, count in self._readers:
            check(lib.rt_adam_running_numbers(handle.pointer, cells, count))
        self._seen = self._cells.tobytes()

    def tensors_of(self, member: int, *, keeps_average: bool) -> dict[str, Tensor]:
        with torch.inference_mode(False):
            return {
                key: torch.from_numpy(self._cells[member, place, ...])
                for place, key in enumerate(self._rule.running)
                if keeps_average or key != AVERAGE_COUNT
            }
