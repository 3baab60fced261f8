"""The weighted mean of gradients over micro-batches."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

from pyrift._gradients import call_on_gradients
from pyrift._libraries import library_of, view_of
from pyrift._native import ffi, lib, number
from pyrift._parameters import Parameters, collect, value_of, view_of_value
from pyrift._tables import GradientTable, Layouts
from pyrift._views import Row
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
        self._lock = threading.Lock()
        self._start_afresh()

    def add(self, gradients: Mapping[str, Any] | Iterable[Any], weight: float = 1.0) -> None:
        """Takes in one micro-batch, whose gradients are only read. A missing one counts as zero."""
        layouts, weight = self._layouts, number("weight", weight)
        names, listed = layouts.names, layouts.in_order(gradients)
        passed = GradientTable(names, listed, layouts.device, layouts, written=False)
        with self._lock:
            for index, gradient in enumerate(listed):
                if gradient is not None and self._means[index] is None:
                    self._table[index] = self._start_mean(index)
            call_on_gradients(
                lib.rt_accumulate_gradients,
                names,
                self._table,
                layouts.device,
                dict.fromkeys(self._libraries + passed.libraries),
                passed.table,
                weight,
                self._total_weight,
            )
            if weight > 0:
                self._given.update(i for i, gradient in enumerate(listed) if gradient is not None)

    def mean(self) -> dict[str, Any]:
        """Hands over the mean, ready for `step()`, and starts afresh.

        A parameter that was given no gradient is left out, so that the step leaves it alone.
        """
        with self._lock:
            if self._total_weight[0] == 0:
                raise InvalidArgumentError("nothing has been added since the last mean")
            means = {self._layouts.names[i]: self._means[i] for i in sorted(self._given)}
            self._start_afresh()
            return means

    def _start_afresh(self) -> None:
        self._means: list[Any] = [None] * len(self._libraries)
        self._given: set[int] = set()
        self._table = ffi.new("rt_array[]", len(self._means))
        self._total_weight = ffi.new("double*")

    def _start_mean(self, index: int) -> Row:
        library, value = self._libraries[index], self._layouts.views[index]
        mean = self._means[index] = library.empty(value, value.dtype)
        if self._total_weight[0] > 0:
            library.assign(mean, 0)
        return library.plain_row(mean, value.device) or view_of(mean, "a mean").row
