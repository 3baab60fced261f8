"""MLX's arrays."""

import importlib
from contextlib import nullcontext
from typing import Any

import numpy as np

from pyrift._arrays.library import Library
from pyrift._arrays.views import Device, numpy_type


class Mlx(Library):
    # Two arrays can have one buffer: after `copy.deepcopy`, or through work not yet evaluated.
    shares_memory_unseen = True

    def __init__(self) -> None:
        self._mlx = importlib.import_module("mlx.core")

    def unshare(self, arrays: list[Any]) -> None:
        mlx = self._mlx
        for array in arrays:
            # On a Mac the default stream is the GPU's, which has no float64.
            with mlx.stream(mlx.cpu) if array.dtype == mlx.float64 else nullcontext():
                array[...] = mlx.array(array)  # which keeps a dense layout
        mlx.eval(arrays)

    def synchronize(self) -> None:
        self._mlx.synchronize()

    def allocate(self, shape: list[int], dtype: str, device: Device) -> Any:
        return self._mlx.zeros(shape, getattr(self._mlx, dtype), stream=self._mlx.cpu)

    def assign(self, target: Any, source: Any) -> None:
        self.synchronize()
        is_own = isinstance(source, self._mlx.array)
        super().assign(self._elements(target), self._elements(source) if is_own else source)

    def _elements(self, array: Any) -> np.ndarray:
        view = self.view(array)
        return np.asarray(view).view(numpy_type("bool" if view.dtype == "bool8" else view.dtype))
