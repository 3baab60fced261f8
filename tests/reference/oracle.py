"""The rules in plain float64, with the accuracy that a step promises against them.

This is the one deliberate second copy of the formulas. It takes nothing from pyrift.
"""

import math
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from ml_dtypes import finfo

_COMMON = {"weight_decay": 0.0, "maximize": False, "maximum_gradient_norm": None, "ema_decay": 0.0}
_ADAM = _COMMON | {"learning_rate": 1e-3, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
_ADAM |= {"amsgrad": False, "maximum_gradient_norm": 1.0}
DEFAULTS = {
    "Adam": _ADAM,
    "AdamW": _ADAM | {"weight_decay": 0.01},
    "SGD": _COMMON | {"learning_rate": 1e-3, "momentum": 0.0, "dampening": 0.0, "nesterov": False},
    "RMSProp": _COMMON
    | {"learning_rate": 1e-2, "alpha": 0.99, "epsilon": 1e-8, "momentum": 0.0, "centered": False},
    "Lion": _COMMON | {"learning_rate": 1e-4, "beta1": 0.9, "beta2": 0.99},
    "Adagrad": _COMMON
    | {"learning_rate": 1e-2, "learning_rate_decay": 0.0, "epsilon": 1e-10}
    | {"initial_accumulator_value": 0.0},
    "AdamWScheduleFree": _COMMON
    | {"learning_rate": 2.5e-3, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
    | {"warmup_steps": 0.0, "r": 0.0, "weight_lr_power": 2.0},
}
SECOND_MOMENTS = {"exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum"}
DECOUPLED_DECAY = {"AdamW", "Lion"}


def slots(rule, options):
    o = DEFAULTS[rule] | options
    needed = {
        "exp_avg": rule in ("Adam", "AdamW", "Lion"),
        "z_offset": rule == "AdamWScheduleFree",
        "exp_avg_sq": "Adam" in rule,
        "max_exp_avg_sq": o.get("amsgrad"),
        "square_avg": rule == "RMSProp",
        "momentum_buffer": o.get("momentum"),
        "grad_avg": o.get("centered"),
        "sum": rule == "Adagrad",
        "ema": o["ema_decay"],
    }
    return [slot for slot in needed if needed[slot]]


def running_numbers(rule, options):
    """The state that is one number per parameter."""
    own = ["weight_sum", "lr_max", "x_share"] if rule == "AdamWScheduleFree" else []
    return ["ema_count"] * bool(options.get("ema_decay")) + own


def initial_state(rule, options, shape):
    start = options.get("initial_accumulator_value", 0.0)
    arrays = {s: np.full(shape, start * (s == "sum"), float) for s in slots(rule, options)}
    return arrays | {name: np.zeros(()) for name in running_numbers(rule, options)}


def norm(gradients, scale=1.0):
    flat = np.concatenate([[0.0], *(np.ravel(gradient).astype(float) for gradient in gradients)])
    largest = float(np.abs(flat).max())
    if not 0 < largest < math.inf:
        return largest
    with np.errstate(under="ignore"):
        return largest * scale * math.sqrt(np.sum((flat / largest) ** 2))


def clip_scale(norm, maximum):
    return maximum / norm if maximum is not None and norm > maximum else 1.0


class Expected(NamedTuple):
    """A result, and how far from it a step may be; infinitely far if float64 itself overflowed."""

    exact: np.ndarray
    tolerance: np.ndarray

    def admits(self, actual):
        with np.errstate(all="ignore"):
            close = np.abs(actual - self.exact) <= self.tolerance
        return np.isfinite(actual) & (close | np.isinf(self.tolerance))

    def surely_fits(self, dtype):
        with np.errstate(all="ignore"):
            return bool(np.all(np.abs(self.exact) + self.tolerance <= float(finfo(dtype).max)))


class Sum(NamedTuple):
    """A number, and what it would be with each of its terms taken in absolute value."""

    exact: np.ndarray
    size: np.ndarray

    def plus(self, other):
        return Sum(self.exact + other.exact, self.size + other.size)

    def times(self, factor):
        return Sum(self.exact * factor, self.size * np.abs(factor))

    def squared(self):
        return Sum(self.exact**2, self.size**2)


def _term(array):
    array = np.asarray(array, np.float64)
    return Sum(array, np.abs(array))


def _average(old, new, keep):
    return old.times(keep).plus(new.times(1 - keep))


def _bias(beta, count):
    return -math.expm1(count * math.log(beta)) if beta else 1.0


def _divide(numerator, square, epsilon, relative):
    """Where the square cancels, the quotient may be anything that epsilon allows."""
    root = np.sqrt(np.maximum(square.exact, 0)) + epsilon
    cancels = square.exact < square.size / 16
    size = np.where(cancels, 2 * numerator.size / epsilon / relative, numerator.size / root)
    return Sum(numerator.exact / root, np.where(np.isfinite(square.size), size, np.inf))


def _adam(o, g, state, count, relative):
    m = state["exp_avg"] = _average(state["exp_avg"], g, o.beta1)
    v = state["exp_avg_sq"] = _average(state["exp_avg_sq"], g.squared(), o.beta2)
    if o.amsgrad:
        v = state["max_exp_avg_sq"] = Sum(*map(np.maximum, v, state["max_exp_avg_sq"]))
    m, v = m.times(1 / _bias(o.beta1, count)), v.times(1 / _bias(o.beta2, count))
    return _divide(m, v, o.epsilon, relative)


def _sgd(o, g, state, count, relative):
    if not o.momentum:
        return g
    b = g
    if count > 1:
        b = state["momentum_buffer"].times(o.momentum).plus(g.times(1 - o.dampening))
    state["momentum_buffer"] = b
    return g.plus(b.times(o.momentum)) if o.nesterov else b


def _rmsprop(o, g, state, count, relative):
    v = state["square_avg"] = _average(state["square_avg"], g.squared(), o.alpha)
    if o.centered:
        a = state["grad_avg"] = _average(state["grad_avg"], g, o.alpha)
        v = v.plus(a.squared().times(-1))
    b = _divide(g, v, o.epsilon, relative)
    if o.momentum:
        b = state["momentum_buffer"] = state["momentum_buffer"].times(o.momentum).plus(b)
    return b


def _lion(o, g, state, count, relative):
    """Where rounding or underflow could change the sign, the direction may be any of the three."""
    trend = _average(state["exp_avg"], g, o.beta1)
    state["exp_avg"] = _average(state["exp_avg"], g, o.beta2)
    is_sure = (np.abs(trend.exact) > relative * trend.size + o.lost) | (trend.size == 0)
    return Sum(np.sign(trend.exact), np.where(is_sure, 1, 2 / relative))


def _adagrad(o, g, state, count, relative):
    v = state["sum"] = state["sum"].plus(g.squared())
    return _divide(g, v, o.epsilon, relative).times(1 / (1 + (count - 1) * o.learning_rate_decay))


def _schedule_free(o, g, p, state, count, relative):
    """The whole change of y = beta1 * x + (1 - beta1) * z. The state has z - y."""
    rate = o.learning_rate * (count / o.warmup_steps if count - 1 < o.warmup_steps else 1)
    largest_rate = np.maximum(state["lr_max"].exact, rate)
    weight = np.float64(count) ** o.r * largest_rate**o.weight_lr_power
    total = state["weight_sum"].exact + weight
    share = weight / total if weight else 0.0
    state["lr_max"], state["weight_sum"] = _term(largest_rate), _term(total)
    state["x_share"] = _term(1 / o.beta1).plus(_term(-1))

    v = state["exp_avg_sq"] = _average(state["exp_avg_sq"], g.squared(), o.beta2)
    u = _divide(g, v.times(1 / _bias(o.beta2, count)), o.epsilon, relative)
    u = u.plus(p.times(o.weight_decay))
    change = u.times(rate * (1 - o.beta1 * (1 - share))).plus(state["z_offset"].times(-share))
    state["z_offset"] = state["z_offset"].plus(u.times(-rate)).plus(change)
    return change


def _advance_average(o, state, value):
    """`value` is the step's Expected, whose error the average inherits."""
    count = state["ema_count"].exact
    keep = o.ema_decay if count else 0
    exact, size = _average(state["ema"], _term(value.exact), keep)
    return {"ema": (exact, value.tolerance + 2 * o.spacing * size), "ema_count": (count + 1, 0.0)}


_DIRECTIONS = {"Adam": _adam, "AdamW": _adam, "SGD": _sgd, "RMSProp": _rmsprop}
_DIRECTIONS |= {"Lion": _lion, "Adagrad": _adagrad}


@np.errstate(all="ignore")
def update(rule, options, value, gradient, scale, state, count):
    """What step number `count` of one parameter gives, under "value" and under each slot.

    `scale` is the caller's times the clip's; `state` maps slots to their stored contents.
    """
    o = SimpleNamespace(**DEFAULTS[rule] | options)
    spacing, relative = (2**-23, 1e-5) if value.dtype == np.float32 else (2**-52, 1e-12)
    # The narrower of the two types says which inputs are subnormal, and so may be read as zero.
    all_double = value.dtype == gradient.dtype == np.float64
    tiny, absolute = (2.0**-1022, 1e-12) if all_double else (2.0**-126, 1e-9)
    o.spacing = spacing
    o.lost = 2**22 * tiny  # a constant may magnify what was read as zero

    p, g = _term(value), _term(gradient).times(-scale if o.maximize else scale)
    state = dict.fromkeys(running_numbers(rule, options), 0) | state
    state = {slot: _term(array) for slot, array in state.items()}
    if rule == "AdamWScheduleFree":
        change = _schedule_free(o, g, p, state, count, relative)
    elif rule in DECOUPLED_DECAY:
        change = _DIRECTIONS[rule](o, g, state, count, relative).times(o.learning_rate)
        change = change.plus(p.times(o.learning_rate * o.weight_decay))
    else:
        g = g.plus(p.times(o.weight_decay))
        change = _DIRECTIONS[rule](o, g, state, count, relative).times(o.learning_rate)

    new = p.exact - change.exact
    rounding = spacing * np.maximum(p.size, np.abs(new))
    slack = absolute * o.learning_rate + 4 * tiny
    results = {"value": (new, rounding + relative * change.size + slack)}
    for slot, (exact, size) in state.items():
        slack = 4 * tiny if slot in SECOND_MOMENTS else o.lost
        if (rule, slot) == ("RMSProp", "momentum_buffer"):
            slack = absolute  # it is the update over the learning rate
        if slot == "z_offset":
            slack += absolute * o.learning_rate
        results[slot] = exact, relative * size + slack
    if o.ema_decay:
        results |= _advance_average(o, state, Expected(*results["value"]))
    return {
        key: Expected(exact, np.where(np.isnan(tolerance), np.inf, tolerance))
        for key, (exact, tolerance) in results.items()
    }
