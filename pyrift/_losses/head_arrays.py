"""Checks the arrays of a fused head, and finds the rows that are not ignored."""

import math
from typing import Any

import numpy as np

from pyrift._arrays.libraries import library_of
from pyrift._arrays.views import HOST, NATIVE_TYPES
from pyrift._losses.call import Found, Shape, find
from pyrift._losses.cross_entropy import are_classes, write_divisor
from pyrift._losses.products import products_for
from pyrift.errors import InvalidArgumentError


class HeadArrays:
    """`inputs` and `targets` have their leading axes flattened into rows.

    `options` comes from `make_options`. `dtype` is the type to multiply in, by default the one
    that holds both the inputs and the weight. Without `wait` no class is checked, and on a GPU the
    host does not learn which rows are ignored.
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
        *,
        wait: bool = True,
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
        self.products = products_for(self._library, device, dtype or self._common_type())
        if device != HOST and self.products.dtype.endswith("16"):
            # Converting each tile as it is used would read the weight twice for each chunk.
            self.weight = self.products.convert(self.weight, self.products.dtype)
        self.inputs = self._as_rows(_detached(inputs), self.width)
        if class_weights is not None:
            found = find("class_weights", class_weights)
            class_weights = self._take("class_weights", found, (self.class_count,))
            self.class_weights = self.products.convert(class_weights, self.products.precision)

        found = find("targets", targets)
        self.kept_rows: np.ndarray | None = None  # None if every row goes through the products
        self._is_kept = None  # a column of flags, if ignored rows go through them too
        self.has_classes = are_classes(found, self.leading_shape)
        if self.has_classes:
            classes = self._as_rows(self._take("targets", found, self.leading_shape))
            self.targets = self.products.convert(classes, "int64")
            if wait or device == HOST:
                self._find_kept_rows(checks=wait)
            else:
                self._is_kept = (self.targets != options.ignore_index)[:, None]
        else:
            targets = self._take("targets", found, (*self.leading_shape, self.class_count))
            self.targets = self._as_rows(targets, self.class_count)

    def input_rows(self, rows: Any) -> Any:
        """In the products' type. Ignored rows are zeroed, or a NaN would spoil the gradients."""
        inputs = self.products.convert(self.inputs[rows], self.products.dtype)
        return inputs if self._is_kept is None else self.products.where(self._is_kept[rows], inputs)

    def weight_tile(self, tile: slice) -> Any:
        """Some rows of the weight, in the products' type."""
        is_whole = tile.stop - tile.start == self.class_count
        rows = self.weight if is_whole else self.weight[tile]
        return self.products.convert(rows, self.products.dtype)

    def per_row(self, name: str, array: Any) -> Any:
        return self._as_rows(self._take(name, find(name, array), self.leading_shape))

    def sum_of_weights(self) -> Any:
        """What the mean divides by, as a float64 array with no axes."""
        if not self.has_classes:
            return self.products.full((), "float64", self.row_count)
        divisor, ignored = self.products.empty((), "float64"), self.options.ignore_index
        write_divisor(divisor, self.targets, self.class_count, self.class_weights, ignored)
        return divisor

    def largest_weight(self) -> Any:
        """The largest magnitude of a class's weight, or 1 for 0, as the same kind of array."""
        if self.class_weights is None:
            return self.products.full((), "float64", 1)
        largest = self.products.convert(abs(self.class_weights).max(), "float64")
        return largest + (largest == 0)

    def _find_kept_rows(self, *, checks: bool) -> None:
        """Checks the classes here, where an error can give the position among all the rows."""
        classes, ignored = self.products.to_host(self.targets), self.options.ignore_index
        is_kept = classes != ignored
        is_bad = is_kept & (classes.view(np.uint64) >= self.class_count)
        if checks and np.count_nonzero(is_bad):
            row = is_bad.argmax()
            raise InvalidArgumentError(
                f"element {row} of targets is {classes[row]}; it must be in "
                f"[0, {self.class_count}) or be ignore_index, {ignored}"
            )
        if np.count_nonzero(is_kept) < self.row_count:
            self.kept_rows = np.flatnonzero(is_kept)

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


def _detached(array: Any) -> Any:
    """Keeps the products of a torch tensor out of its autograd."""
    return array.detach() if getattr(array, "requires_grad", False) else array


def _float_type(name: str, found: Found) -> str:
    dtype = found[3]
    if dtype not in NATIVE_TYPES:
        raise InvalidArgumentError(f"{name} is {dtype}; it must be of a float type")
    return dtype
