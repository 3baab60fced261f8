"""The weighted mean of gradients over micro-batches."""

import threading
from collections.abc import Iterable, Mapping
from itertools import compress, count
from typing import Any, NoReturn

import numpy as np

from pyrift._arrays.libraries import library_of
from pyrift._arrays.library import Library
from pyrift._arrays.reader import are_writable_as
from pyrift._arrays.references import are_held
from pyrift._arrays.tables import GradientTable, Layouts
from pyrift._arrays.views import HOST
from pyrift._ffi.forks import watch_lock_of
from pyrift._ffi.native import ffi, lib, number
from pyrift._gradients.clipping import call_on_gradients
from pyrift._optimizer.parameters import Parameters, collect, value_of, view_of_value
from pyrift.errors import InvalidArgumentError


class GradientAccumulator:
    """Averages gradients. Weighted by row count, the mean is the gradient of the whole batch.

    >>> import numpy as np
    >>> accumulator = GradientAccumulator({"w": np.zeros(1)})
    >>> accumulator.add({"w": np.array([8.0])}, weight=1)
    >>> accumulator.add({"w": np.array([4.0])}, weight=3)
    >>> accumulator.mean()
    {'w': array([5.])}
    """

    def __init__(self, parameters: Parameters) -> None:
        names, items, _, _ = collect(parameters)
        if not names:
            raise InvalidArgumentError("an accumulator needs at least one parameter")
        values = list(map(value_of, items))
        self._layouts = Layouts(names, list(map(view_of_value, values, names)))
        if len(self._layouts.index_of) < len(names):
            raise InvalidArgumentError("two parameters have the same name")
        self._libraries = [library_of(value) for value in values]
        self._makers = [
            library.maker(value, view, view.wide_type)
            for library, value, view in zip(
                self._libraries, values, self._layouts.views, strict=True
            )
        ]
        # Faulting in new NumPy arrays costs as much as the arithmetic, so the last mean's are
        # used again once the caller has dropped them. Other libraries pool their memory themselves.
        self._reuses = all(type(value) is np.ndarray for value in values)
        self._handed_over: list[Any] = []
        self._given = 0  # a byte per parameter, which is 0 until it has had a gradient
        self._lock = threading.RLock()
        watch_lock_of(self)
        self._no_means: GradientTable = self._table_of([None] * len(names))
        self._start_afresh()

    def add(self, gradients: Mapping[str, Any] | Iterable[Any], weight: float = 1.0) -> None:
        """Takes in one micro-batch, whose gradients are only read. A missing one counts as zero."""
        layouts, weight = self._layouts, number("weight", weight)
        names, listed = layouts.names, layouts.in_order(gradients)
        passed = GradientTable(names, listed, layouts.device, layouts, written=False)
        with self._lock:
            given = self._given | int.from_bytes(passed.statuses)
            if given != self._given:
                self._start_means(passed.statuses)
            call_on_gradients(
                lib.rt_accumulate_gradients,
                names,
                self._table.table,
                layouts.device,
                () if layouts.device is HOST else self._libraries_beside(passed),
                passed.table,
                weight,
                self._total_weight,
            )
            if weight > 0:
                self._given = given

    def mean(self) -> dict[str, Any]:
        """Hands over the mean, ready for `step()`, and starts afresh.

        A parameter that was given no gradient is left out, so that the step leaves it alone.
        """
        with self._lock:
            if self._total_weight[0] == 0:
                raise InvalidArgumentError("nothing has been added since the last mean")
            names, arrays = self._layouts.names, self._table.gradients
            means = dict(
                compress(zip(names, arrays, strict=True), self._given.to_bytes(len(names)))
            )
            self._handed_over = arrays if self._reuses else []
            self._start_afresh()
            return means

    def __reduce__(self) -> NoReturn:
        raise TypeError("an accumulator cannot be copied or pickled; make another")

    def _libraries_beside(self, passed: GradientTable) -> Iterable[Library]:
        return dict.fromkeys([self._libraries[0], *self._table.libraries, *passed.libraries])

    def _start_afresh(self) -> None:
        self._given = 0
        self._total_weight: Any = ffi.new("double*")
        self._table: GradientTable = self._no_means

    def _start_means(self, are_present: bytes) -> None:
        """The first micro-batch overwrites every mean. One that starts later has to be zeroed."""
        old = self._table.gradients
        means = self._take_back(are_present) or old.copy()
        starting = [index for index in compress(count(), are_present) if old[index] is None]
        for index in starting:
            if means[index] is None:
                means[index] = self._makers[index]()
            if self._total_weight[0] > 0:
                self._libraries[index].assign(means[index], 0)
        self._table = self._table_of(means)

    def _take_back(self, are_present: bytes) -> list[Any]:
        """The arrays of the last `mean()`, with None for each that is held, changed or unneeded."""
        if not self._handed_over:
            return []
        means, self._handed_over = self._handed_over, []
        held, intact = list(are_held(means)), are_writable_as(means, self._layouts.packed)
        return [
            mean if is_present and is_intact and not is_held else None
            for mean, is_present, is_intact, is_held in zip(
                means, are_present, intact, held, strict=True
            )
        ]

    def _table_of(self, means: list[Any]) -> GradientTable:
        layouts = self._layouts
        return GradientTable(layouts.names, means, layouts.device, layouts, written=True)
