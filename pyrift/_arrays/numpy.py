"""NumPy's arrays."""

from typing import Any

import numpy as np

from pyrift._arrays.library import Library, Way
from pyrift._arrays.views import HOST, Device, View, view_of_numpy


class NumPy(Library):
    def view(self, array: Any) -> View:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("its mask would be ignored")
        return view_of_numpy(array)

    def device(self, array: Any) -> Device:
        return HOST

    def way_of(self, kind: type) -> Way | None:
        return Way() if kind is np.ndarray else None
