"""The weighted mean of gradients over micro-batches."""

import threading
from collections.abc import Iterable, Mapping
from itertools import compress, count, repeat
from operator import is_not
from typing import Any, NoReturn

from pyrift._arrays.libraries import library_of
from pyrift._arrays.tables import GradientTable, Layouts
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
        self._lock = threading.RLock()
        watch_lock_of(self)
        self._no_means = self._table_of({})
        self._start_afresh()

    def add(self, gradients: Mapping[str, Any] | Iterable[Any], weight: float = 1.0) -> None:
        """Takes in one micro-batch, whose gradients are only read. A missing one counts as zero."""
        layouts, weight = self._layouts, number("weight", weight)
        names, listed = layouts.names, layouts.in_order(gradients)
        passed = GradientTable(names, listed, layouts.device, layouts, written=False)
        with self._lock:
            new: set[int] = set()
            if len(self._given) < len(listed):
                new = set(compress(count(), map(is_not, listed, repeat(None)))) - self._given
                if lacking := new - self._means.keys():
                    self._start_means(lacking)
            call_on_gradients(
                lib.rt_accumulate_gradients,
                names,
                self._table.table,
                layouts.device,
                dict.fromkeys([self._libraries[0], *self._table.libraries, *passed.libraries]),
                passed.table,
                weight,
                self._total_weight,
            )
            if weight > 0:
                self._given |= new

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

    def __reduce__(self) -> NoReturn:
        raise TypeError("an accumulator cannot be copied or pickled; make another")

    def _start_afresh(self) -> None:
        self._means: dict[int, Any] = {}
        self._given: set[int] = set()
        self._total_weight = ffi.new("double*")
        self._table = self._no_means

    def _start_means(self, indices: set[int]) -> None:
        means = self._means.copy()
        for index in indices:
            library, value = self._libraries[index], self._layouts.views[index]
            means[index] = library.empty(value, "float64" if value.item_size > 4 else "float32")
            if self._total_weight[0] > 0:
                library.assign(means[index], 0)
        self._means, self._table = means, self._table_of(means)

    def _table_of(self, means: dict[int, Any]) -> GradientTable:
        names, device = self._layouts.names, self._layouts.device
        listed = list(map(means.get, range(len(names))))
        return GradientTable(names, listed, device, None, written=True)
