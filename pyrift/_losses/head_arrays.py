"""Checks the arrays of a fused head, and finds the rows that are not ignored."""

import math
from typing import Any

import numpy as np

from pyrift._arrays.libraries import library_of
from pyrift._arrays.torch import Torch
from pyrift._arrays.views import NATIVE_TYPES
from pyrift._losses.call import Found, Shape, find
from pyrift._losses.cross_entropy import are_classes
from pyrift._losses.products import Products
from pyrift.errors import InvalidArgumentError


class HeadArrays:
    """`inputs` and `targets` have their leading axes flattened into rows.

    `options` comes from `make_options`. `dtype` is the type to multiply in, by default the one
    that holds both the inputs and the weight.
    """

    def __init__(
        self,
        inputs: Any,
        weight: Any,
        bias: Any,
        targets: Any,
        class_weights: Any,
        options: Any,
        dtype: str | None = None,
    ) -> None:
        self._first = inputs, _, self.input_shape, _, device = find("inputs", inputs)
        found_weight = _, _, weight_shape, _, _ = find("weight", weight)
        if len(weight_shape) != 2 or not weight_shape[0] or not self.input_shape:
            raise InvalidArgumentError(
                f"inputs has shape {tuple(self.input_shape)} and weight {tuple(weight_shape)}; "
                "they must be (..., features) and (classes, features), with at least one class"
            )
        self.leading_shape, self.width = tuple(self.input_shape[:-1]), self.input_shape[-1]
        self.row_count, self.class_count = math.prod(self.leading_shape), weight_shape[0]
        self.options, self._library = options, library_of(inputs)

        self.weight = self._take("weight", found_weight, (self.class_count, self.width))
        self.bias = self.class_weights = None
        trained = {"inputs": self._first, "weight": found_weight}
        if bias is not None:
            trained["bias"] = find("bias", bias)
            self.bias = self._take("bias", trained["bias"], (self.class_count,))
        self.types = [_float_type(name, found) for name, found in trained.items()]
        self.products = self._products_kind()(self._library, device, dtype or self._common_type())
        self.inputs = self._as_rows(_detached(inputs), self.width)
        if class_weights is not None:
            found = find("class_weights", class_weights)
            self.class_weights = self._take("class_weights", found, (self.class_count,))

        found = find("targets", targets)
        self.kept_rows: np.ndarray | None = None  # None if no row is ignored
        self._kept_classes: np.ndarray | None = None  # None if the targets are probabilities
        if are_classes(found, self.leading_shape):
            self.targets = self._as_rows(self._take("targets", found, self.leading_shape))
            self._find_kept_rows()
        else:
            targets = self._take("targets", found, (*self.leading_shape, self.class_count))
            self.targets = self._as_rows(targets, self.class_count)

    def weight_tile(self, tile: slice) -> Any:
        """Some rows of the weight, as a factor."""
        is_whole = tile.stop - tile.start == self.class_count
        rows = self.weight if is_whole else self.weight[tile]
        return self.products.convert(rows, self.products.dtype)

    def per_row(self, name: str, array: Any) -> Any:
        return self._as_rows(self._take(name, find(name, array), self.leading_shape))

    def sum_of_weights(self) -> float:
        """What the mean divides by."""
        if self._kept_classes is None:
            return self.row_count
        if self.class_weights is None:
            return len(self._kept_classes)
        return float(self._weights_on_host()[self._kept_classes].sum())

    def largest_weight(self) -> float:
        return 1.0 if self.class_weights is None else float(abs(self._weights_on_host()).max()) or 1

    def _weights_on_host(self) -> np.ndarray:
        return self.products.to_host(self.products.convert(self.class_weights, "float64"))

    def _find_kept_rows(self) -> None:
        """Checks the classes here, where an error can give the position among all the rows."""
        classes = self.products.to_host(self.targets).astype(np.int64, copy=False)
        ignored = self.options.ignore_index
        is_kept = classes != ignored
        is_bad = is_kept & (classes.view(np.uint64) >= self.class_count)
        if np.count_nonzero(is_bad):
            row = is_bad.argmax()
            raise InvalidArgumentError(
                f"element {row} of targets is {classes[row]}; it must be in "
                f"[0, {self.class_count}) or be ignore_index, {ignored}"
            )
        if np.count_nonzero(is_kept) < self.row_count:
            self.kept_rows = np.flatnonzero(is_kept)
        self._kept_classes = classes if self.kept_rows is None else classes[self.kept_rows]

    def _as_rows(self, array: Any, *columns: int) -> Any:
        is_flat = len(self.leading_shape) == 1
        return array if is_flat else array.reshape((self.row_count, *columns))

    def _take(self, name: str, found: Found, shape: Shape) -> Any:
        array, _, own_shape, _, device = found
        first, _, _, _, first_device = self._first
        if device != first_device:
            raise InvalidArgumentError(f"{name} is on {device}, but inputs is on {first_device}")
        if library_of(array) is not self._library:
            raise InvalidArgumentError(
                f"{name} is a {type(array).__name__}, but inputs is a {type(first).__name__}"
            )
        if own_shape != shape:
            raise InvalidArgumentError(
                f"{name} has shape {tuple(own_shape)}, not {shape}: inputs has shape "
                f"{tuple(self.input_shape)}, and there are {self.class_count} classes"
            )
        return _detached(array)

    def _common_type(self) -> str:
        types = set(self.types[:2])
        return types.pop() if len(types) == 1 else "float64" if "float64" in types else "float32"

    def _products_kind(self) -> type[Products]:
        if not isinstance(self._library, Torch):
            return Products
        from pyrift._losses.torch_products import TorchProducts  # which imports torch

        return TorchProducts


def _detached(array: Any) -> Any:
    """Keeps the products of a torch tensor out of its autograd."""
    return array.detach() if getattr(array, "requires_grad", False) else array


def _float_type(name: str, found: Found) -> str:
    dtype = found[3]
    if dtype not in NATIVE_TYPES:
        raise InvalidArgumentError(f"{name} is {dtype}; it must be of a float type")
    return dtype
