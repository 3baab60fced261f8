"""Adafactor in plain float64, from the equations in torch's documentation."""

import numpy as np
from ml_dtypes import finfo

DEFAULTS = {
    "learning_rate": 1e-2,
    "beta2_decay": -0.8,
    "epsilon1": None,
    "epsilon2": 1e-3,
    "update_threshold": 1.0,
    "weight_decay": 0.0,
    "maximize": False,
}


def root_mean_square(array):
    return np.sqrt(np.mean(array**2))


def step(options, dtype, value, gradient, state, count):
    """The value and the state after step number `count`. `gradient` is already clipped."""
    o = DEFAULTS | options
    epsilon = float(finfo(dtype).eps) if o["epsilon1"] is None else o["epsilon1"]
    value, gradient = np.asarray(value, float), np.asarray(gradient, float)
    gradient = -gradient if o["maximize"] else gradient

    def advanced(slot, fresh):
        gain = count ** o["beta2_decay"]
        return (1 - gain) * np.asarray(state.get(slot, 0), float) + gain * fresh

    if value.ndim >= 2:
        rows = advanced("row_var", np.mean(gradient**2, axis=-1, keepdims=True))
        columns = advanced("col_var", np.mean(gradient**2, axis=-2, keepdims=True))
        variance = rows * columns / np.maximum(rows.mean(axis=-2, keepdims=True), epsilon)
        state = {"row_var": rows, "col_var": columns}
    else:
        variance = advanced("variance", gradient**2)
        state = {"variance": variance}

    direction = gradient / np.maximum(np.sqrt(variance), epsilon)
    direction = direction / max(1, root_mean_square(direction) / o["update_threshold"])
    rate = min(o["learning_rate"], count**-0.5) * max(root_mean_square(value), o["epsilon2"])
    return value * (1 - o["learning_rate"] * o["weight_decay"]) - rate * direction, state
