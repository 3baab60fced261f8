"""Gives librift the matrix products of the arrays' own library, and the workspace for them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pyrift._arrays.libraries import library_of_class, view_of
from pyrift._arrays.library import Library
from pyrift._arrays.torch import Torch
from pyrift._arrays.views import HOST, ITEM_SIZES, NATIVE_TYPES, Device
from pyrift._ffi.native import check, ffi, keep_error, lib, name_of, new_struct
from pyrift._losses.products import Products, products_for

_MULTIPLY = ffi.typeof("int32_t(*)(void*, const rt_product*)")
_RESERVE = ffi.typeof("int32_t(*)(void*, uint64_t, void**)")
_MOST_PREPARED = 4096


class Multiplier:
    """Keep it alive for as long as a handle to which it is attached may step.

    `product_type` takes the place of the types that the library multiplies fast. `tuning` sets
    fields of the rt_products.
    """

    def __init__(
        self, library: Library, device: Device, product_type: str | None = None, **tuning: int
    ) -> None:
        self._workspace = workspace = _Workspace(library, device)
        types = {"float64", product_type} if product_type else workspace.quick_types()
        self._callbacks = {
            "multiply": ffi.callback(_MULTIPLY, workspace.multiply, 1, keep_error),
            "reserve": ffi.callback(_RESERVE, workspace.reserve, 1, keep_error),
        }
        mask = sum(1 << NATIVE_TYPES[name] for name in types)
        self._struct = new_struct("rt_products", types=mask, **self._callbacks, **tuning)

    def attach(self, handle: Any) -> None:
        check(lib.rt_adam_set_products(handle, self._struct))

    def release_workspace(self) -> None:
        """Between steps. The next one allocates it again."""
        self._workspace.release()


class _Workspace:
    def __init__(self, library: Library, device: Device) -> None:
        if device == HOST and not isinstance(library, Torch):
            library = library_of_class(np.ndarray)
        self._library, self._device = library, device
        self._products = {name: products_for(library, device, name) for name in NATIVE_TYPES}
        self.release()

    def quick_types(self) -> set[str]:
        return {products.dtype for products in self._products.values()}

    def release(self) -> None:
        # Every step asks for the same products, so their arrays are kept, by the struct's bytes.
        self._prepared: dict[bytes, tuple[Products, int, list[Any]]] = {}
        self._held: tuple[Any, int, int] = None, 0, 0  # the array, its address and its bytes

    def reserve(self, _context: Any, size: int, memory: Any) -> int:
        if size > self._held[2]:
            self.release()
            array = self._library.allocate_scratch(size, self._device)
            self._held = array, view_of(array, "the workspace").address, size
        memory[0] = ffi.cast("void*", self._held[1])
        return 0

    def multiply(self, _context: Any, product: Any) -> int:
        key = ffi.buffer(product)[:]
        products, stream, (a, b, out) = self._prepared.get(key) or self._prepare(key, product)
        with self._library.working_on(self._device, stream):
            _multiply(products, a, b, out)
        return 0

    def _prepare(self, key: bytes, product: Any) -> tuple[Products, int, list[Any]]:
        if len(self._prepared) >= _MOST_PREPARED:
            self._prepared.clear()
        dtype = name_of(product.dtype, NATIVE_TYPES)
        array, origin, _ = self._held

        def stack_at(matrices: Any, rows: int, columns: int) -> Any:
            offset = (matrices.data - origin) // ITEM_SIZES[dtype]
            steps = (1, matrices.leading) if matrices.is_transposed else (matrices.leading, 1)
            shape, strides = (product.count, rows, columns), (matrices.stride, *steps)
            leading = int(product.count == 1)  # a single matrix goes without its first axis
            return self._library.strided(array, dtype, offset, shape[leading:], strides[leading:])

        rows, columns, inner = product.rows, product.columns, product.inner
        stacks = [
            stack_at(product.a, rows, inner),
            stack_at(product.b, inner, columns),
            stack_at(product.c, rows, columns),
        ]
        stream = int(ffi.cast("uintptr_t", product.stream))
        prepared = self._prepared[key] = self._products[dtype], stream, stacks
        return prepared


def _multiply(products: Products, a: Any, b: Any, out: Any) -> None:
    if len(out.shape) == 2:
        products.multiply(a, b, out, adds=False)
    else:
        products.library.multiply_stacks(a, b, out)


def orthogonalize(handle: Any, directions: Iterable[tuple[Any, int]]) -> None:
    """rt_adam_orthogonalize, of dense bfloat16 or float64 arrays, each with its group."""
    views = [(view_of(array, "a direction"), group) for array, group in directions]
    rows = []
    for view, group in views:
        axes = [ffi.new("uint64_t[]", list(each)) for each in (view.shape, view.element_strides)]
        rows.append((view.row, group, len(view.shape), *axes))
    check(lib.rt_adam_orthogonalize(handle, ffi.new("rt_direction[]", rows), len(rows)))
