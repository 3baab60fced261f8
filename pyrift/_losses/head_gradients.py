"""Adds up a fused head's gradients over its chunks of rows, in float32 or float64."""

from collections.abc import Sequence
from typing import Any

from pyrift._losses.head_arrays import HeadArrays


class HeadGradients:
    """`wanted` is for the inputs, the weight and the bias.

    `factor` is None, or an array with no axes that multiplies the sums at the end. Each gradient
    has its array's type, except that `widens_float16` puts float32 in place of float16.
    """

    def __init__(
        self,
        head: HeadArrays,
        wanted: Sequence[bool],
        tiles: list[slice],
        chunk_count: int,
        factor: Any,
        widens_float16: bool,
    ) -> None:
        self._head, self._tiles, self._factor = head, tiles, factor
        self._types = ["float32" if widens_float16 and t == "float16" else t for t in head.types]
        self._is_empty = True
        products, precision = head.products, head.products.precision
        self._for_inputs = self._for_weight = self._for_bias = None
        if wanted[0]:
            self._for_inputs = products.empty((head.row_count, head.width), precision)
            if head.kept_rows is not None:
                self._for_inputs[...] = 0
        if wanted[2]:
            self._for_bias = products.full((1, head.class_count), precision, 0)
        # The sum for each tile of the weight, unless the products can go straight to its gradient.
        self._weight_sums: list[Any] | None = None
        if wanted[1]:
            self._for_weight = products.empty((head.class_count, head.width), self._types[1])
            is_one_product = (
                chunk_count == 1 and factor is None and self._types[1] == products.dtype
            )
            if self._types[1] != precision and not is_one_product:
                self._weight_sums = [self._place_sum(self._for_weight, tile) for tile in tiles]

    def _place_sum(self, gradient: Any, tile: slice) -> Any:
        """The memory of a 16-bit gradient holds the float32 sums for the first half of its rows."""
        head, products = self._head, self._head.products
        shape = tile.stop - tile.start, head.width
        halves = self._types[1].endswith("16") and products.precision == "float32"
        if not halves or 2 * tile.stop > head.class_count or not head.width:
            return products.empty(shape, products.precision)
        memory = gradient[2 * tile.start : 2 * tile.stop].reshape(-1)
        return memory.view(products.type_named("float32")).reshape(shape)

    def add(self, rows: Any, inputs: Any, slopes: Any) -> None:
        """`slopes` is the gradient of the logits that came from `inputs`, which are these rows."""
        head, products, count = self._head, self._head.products, inputs.shape[0]
        is_gathered, is_tiled = head.kept_rows is not None, len(self._tiles) > 1
        for_rows = ones = None
        if self._for_inputs is not None:
            shape, precision = (count, head.width), products.precision
            for_rows = products.empty(shape, precision) if is_gathered else self._for_inputs[rows]
        if self._for_bias is not None:
            ones = products.full((1, count), products.dtype, 1)
        for index, tile in enumerate(self._tiles):
            part = slopes[:, tile] if is_tiled else slopes
            if for_rows is not None:
                products.multiply(part, head.weight_tile(tile), for_rows, adds=index > 0)
            if self._for_weight is not None:
                out = self._weight_sums[index] if self._weight_sums else self._for_weight[tile]
                products.multiply(part.T, inputs, out, adds=not self._is_empty)
            if self._for_bias is not None:
                products.multiply(ones, part, self._for_bias[:, tile], adds=True)
        if self._for_inputs is not None and is_gathered:
            self._for_inputs[rows] = for_rows
        self._is_empty = False

    def finish(self) -> list[Any]:
        head, for_inputs, for_weight, for_bias = self._head, None, self._for_weight, None
        if self._for_inputs is not None:
            for_inputs = self._round(self._for_inputs, self._types[0]).reshape(head.input_shape)
        if self._for_bias is not None:
            for_bias = self._round(self._for_bias[0], self._types[2])
        if for_weight is not None and self._is_empty:
            for_weight[...] = 0
        elif for_weight is not None and self._weight_sums:
            # In this order, a tile only overwrites sums that have been rounded already.
            for tile, total in zip(self._tiles, self._weight_sums, strict=True):
                for_weight[tile] = self._round(total, self._types[1])
        elif for_weight is not None:
            for_weight = self._round(for_weight, self._types[1])
        return [for_inputs, for_weight, for_bias]

    def _round(self, total: Any, dtype: str) -> Any:
        if self._factor is not None:
            total *= self._factor
        return self._head.products.convert(total, dtype)
