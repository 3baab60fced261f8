"""The matrix products of a fused head and of Muon, which are left to the arrays' own library."""

import math
from typing import Any

import numpy as np

from pyrift._arrays.library import Library
from pyrift._arrays.torch import Torch
from pyrift._arrays.views import HOST, Device, numpy_type
from pyrift._ffi.memory import WORTH_HUGE_PAGES, advise_huge_pages
from pyrift._losses.call import find


class Products:
    """For NumPy and CuPy. Neither has quick 16-bit products, so those are taken in float32."""

    def __init__(self, library: Library, device: Device, dtype: str) -> None:
        self.library, self.device = library, device
        self.precision = "float64" if dtype == "float64" else "float32"  # of sums and of the loss
        self.dtype = self.precision  # of the factors, and so of the logits

    def type_named(self, dtype: str) -> Any:
        return numpy_type(dtype)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        array = self.library.allocate(list(shape), dtype, self.device)
        if self.device == HOST and math.prod(shape) >= WORTH_HUGE_PAGES:
            advise_huge_pages(array, find("a result", array)[1])
        return array

    def full(self, shape: tuple[int, ...], dtype: str, value: float) -> Any:
        array = self.empty(shape, dtype)
        array[...] = value
        return array

    def convert(self, array: Any, dtype: str) -> Any:
        """The array itself, if it already has the type."""
        return array.astype(numpy_type(dtype), copy=False)

    def where(self, condition: Any, array: Any) -> Any:
        """A copy of the array, with zeros where the condition is false."""
        return np.where(condition, array, 0)

    def to_host(self, array: Any) -> np.ndarray:
        return np.asarray(array if self.device == HOST else array.get())

    def index_of(self, rows: np.ndarray) -> Any:
        """What selects these rows of an array."""
        return rows

    def multiply(self, a: Any, b: Any, out: Any, *, adds: bool) -> None:
        """Stores a @ b in `out`, or adds it. `out` may have another type than the factors."""
        if adds:
            out += a @ b
        elif self.device == HOST:
            np.matmul(a, b, out=out)
        else:
            out[...] = a @ b


def products_for(library: Library, device: Device, dtype: str) -> Products:
    if not isinstance(library, Torch):
        return Products(library, device, dtype)
    from pyrift._losses.torch_products import TorchProducts  # which imports torch

    return TorchProducts(library, device, dtype)
