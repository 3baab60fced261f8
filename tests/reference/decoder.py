"""The storage formats as docs/formats.md gives them, in NumPy. It takes nothing from pyrift."""

import numpy as np
from ml_dtypes import bfloat16

BLOCK = 64
TINY = 2.0**-126
LARGEST = {"bfloat16": (2 - 2**-7) * 2.0**127, "int8": 1.75 * 2.0**127}


def _float32(bits):
    return np.asarray(bits).astype(np.uint32).view(np.float32)


def _grids(scales, shape):
    """Each element's origin, and the bits that its grid drops from a float32."""
    scales = np.repeat(scales.view(np.uint16).astype(np.int64), BLOCK)[: np.prod(shape, dtype=int)]
    return (scales // 4).reshape(shape), (18 + scales % 4).reshape(shape)


def blocks(elements, scales):
    origin, dropped = _grids(scales, elements.shape)
    level = elements.astype(np.int64)
    return np.sign(level).astype(np.float32) * _float32((origin + np.abs(level)) << dropped)


def _spacing(half, upwards):
    """The gap to the next 16-bit magnitude above or below; beyond the largest, the one below."""
    code = half.view(np.uint16) & 0x7FFF
    largest = 0x7F7F if half.dtype == bfloat16 else 0x7BFF
    below = np.clip(code.astype(int) - np.logical_not(upwards), 0, largest - 1)
    ends = [np.asarray(below + i, np.uint16).view(half.dtype).astype(float) for i in (0, 1)]
    return ends[1] - ends[0]


def with_remainder(half, remainder):
    fraction = remainder / 2.0 ** (8 * remainder.itemsize)
    value, spacing = half.astype(float), _spacing(half, fraction >= 0)
    magnitude = np.maximum(np.abs(value) + fraction * spacing, 0)
    if half.dtype == np.float16:  # a normal one leaves float32 room for only 13 bits
        magnitude = magnitude - (magnitude >= 2**-14) * (fraction % 2**-13) * spacing
    return np.asarray(np.copysign(magnitude, value), np.float32)


def decode(values, state):
    """The float32 or float64 numbers, by "value.<name>" and by slot key."""
    numbers = {}
    for name, value in values.items():
        remainder = state.get(f"remainder.{name}")
        numbers[f"value.{name}"] = value if remainder is None else with_remainder(value, remainder)
    for key, entry in state.items():
        field, _, name = key.partition(".")
        if f"{field}_scale.{name}" in state:
            numbers[key] = blocks(entry, state[f"{field}_scale.{name}"])
        elif field not in ("step", "mode", "remainder") and not field.endswith("_scale"):
            numbers[key] = entry.astype(np.float32) if entry.dtype == bfloat16 else entry
    return numbers


def rounding(key, size, values, state):
    """The most that storing numbers of this size under `key` may have changed them."""
    field, _, name = key.partition(".")
    if field == "value":
        if f"remainder.{name}" not in state:
            return 0
        is_brain, is_byte = values[name].dtype == bfloat16, state[f"remainder.{name}"].itemsize == 1
        relative, least = (2**-15, 2.0**-141) if is_brain else (2**-18, 2.0**-32)
        return np.maximum(relative * size, least) if is_byte else least / 256
    if state[key].dtype == bfloat16:
        return 2**-7 * size + 2 * TINY
    if state[key].itemsize > 1:
        return 0
    origin, dropped = _grids(state[f"{field}_scale.{name}"], state[key].shape)
    lowest = _float32((origin + 1) << dropped).astype(float)
    on_grid = np.maximum(2.0 ** (dropped - 23) * size, size - LARGEST["int8"])
    # Only the coarsest grid may fail to reach a block's smallest elements.
    return np.maximum(on_grid, lowest * (dropped == 21)) + 2 * TINY
