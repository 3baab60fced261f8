"""Muon in float64, one matrix and one step of the iteration at a time."""

import math

import numpy as np

DEFAULTS = {
    "learning_rate": 1e-3,
    "weight_decay": 0.1,
    "maximize": False,
    "momentum": 0.95,
    "nesterov": True,
    "epsilon": 1e-7,
    "match_rms_adamw": False,
    "stacked": False,
    "outputs_last": False,
    "iterations": 5,
    "polar_express": False,
    "coefficient_a": 3.4445,
    "coefficient_b": -4.775,
    "coefficient_c": 2.0315,
}
# Amsel, Persson, Musco and Gower (2025), algorithm 1.
POLAR_EXPRESS = [
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
]


def orthogonalized(matrix, options):
    """The iteration acts on each singular value alone, so this needs none of its products."""
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    s = s / max(math.hypot(*s), options["epsilon"]) / (1.01 if options["polar_express"] else 1)
    for step in range(int(options["iterations"])):
        a, b, c = (options[f"coefficient_{letter}"] for letter in "abc")
        if options["polar_express"]:
            is_listed = step < len(POLAR_EXPRESS)
            a, b, c = POLAR_EXPRESS[step] if is_listed else (1.875, -1.25, 0.375)
            s = s / 1.01 if is_listed else s
        s = a * s + b * s**3 + c * s**5
    return u * s @ vt


def direction(ahead, options):
    """What the learning rate multiplies."""
    options = DEFAULTS | options
    if options["outputs_last"]:
        first = -2 if options["stacked"] else 0
        moved = direction(np.moveaxis(ahead, -1, first), options | {"outputs_last": False})
        return np.moveaxis(moved, first, -1)
    if ahead.size == 0:
        return ahead
    rows = ahead.shape[-2 if options["stacked"] else 0]
    columns = ahead.shape[-1] if options["stacked"] else ahead.size // rows
    factor = math.sqrt(max(1, rows / columns))
    if options["match_rms_adamw"]:
        factor = 0.2 * math.sqrt(max(rows, columns))
    matrices = [orthogonalized(each, options) for each in ahead.reshape(-1, rows, columns)]
    return factor * np.reshape(matrices, ahead.shape)


def update(value, buffer, gradient, options):
    """The value and the momentum after a step on a gradient that is already clipped."""
    options = DEFAULTS | options
    value, buffer, gradient = (np.asarray(each, np.float64) for each in (value, buffer, gradient))
    gradient = -gradient if options["maximize"] else gradient
    momentum, rate = options["momentum"], options["learning_rate"]
    buffer = momentum * buffer + (1 - momentum) * gradient
    ahead = momentum * buffer + (1 - momentum) * gradient if options["nesterov"] else buffer
    return value - rate * (options["weight_decay"] * value + direction(ahead, options)), buffer
