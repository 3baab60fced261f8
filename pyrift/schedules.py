"""Learning rates as pure functions of a zero-based step.

They keep no state, so a resumed run needs only its step count:

    optimizer.learning_rate = warmup_cosine(
        optimizer.step_count, peak=1e-3, warmup_steps=100, total_steps=1000
    )

A linear warm-up starts at 0, so its first step updates the state and moves no value. Past
`total_steps` the rate stays at its final value. An empty phase is passed over: with no warm-up,
step 0 has the peak rate, and with one as long as the run, the rate drops to `final` at the end.

>>> warmup_cosine(0, peak=0.1, warmup_steps=0, total_steps=100)
0.1
>>> warmup_cosine(5000, peak=0.1, warmup_steps=10, total_steps=100, final=0.01)
0.01

An argument outside its range raises an `InvalidArgumentError` that names it:

    step, total_steps               integers, at least 0
    warmup_steps, decay_steps       integers, at least 0, and together at most total_steps
    every                           an integer, at least 1
    peak, initial, final            finite, at least 0
    factor, warmup_fraction         in [0, 1]
    initial_divisor, final_divisor  finite, at least 1
"""

from typing import Any

from pyrift._ffi.native import integer, lib, number, query

__all__ = [
    "exponential_decay",
    "linear_warmup",
    "one_cycle",
    "step_decay",
    "warmup_cosine",
    "warmup_stable_decay",
]


def linear_warmup(step: int, *, peak: float, warmup_steps: int) -> float:
    """peak * step / warmup_steps, then `peak`, as optax's `warmup_constant_schedule`."""
    return _rate(
        lib.rt_schedule_linear_warmup,
        step,
        number("peak", peak),
        _count("warmup_steps", warmup_steps),
    )


def warmup_cosine(
    step: int, *, peak: float, warmup_steps: int, total_steps: int, final: float = 0
) -> float:
    """A linear warm-up, then half a cosine that reaches `final` at `total_steps`.

    It follows optax's `warmup_cosine_decay_schedule` and torch's `CosineAnnealingLR`.
    """
    return _rate(
        lib.rt_schedule_warmup_cosine,
        step,
        number("peak", peak),
        _count("warmup_steps", warmup_steps),
        _count("total_steps", total_steps),
        number("final", final),
    )


def warmup_stable_decay(
    step: int,
    *,
    peak: float,
    warmup_steps: int,
    decay_steps: int,
    total_steps: int,
    final: float = 0,
) -> float:
    """A linear warm-up, `peak`, then a line over the last `decay_steps` that ends at `final`."""
    return _rate(
        lib.rt_schedule_warmup_stable_decay,
        step,
        number("peak", peak),
        _count("warmup_steps", warmup_steps),
        _count("decay_steps", decay_steps),
        _count("total_steps", total_steps),
        number("final", final),
    )


def one_cycle(
    step: int,
    *,
    peak: float,
    total_steps: int,
    warmup_fraction: float = 0.3,
    initial_divisor: float = 25,
    final_divisor: float = 1e4,
) -> float:
    """The rate of torch's OneCycleLR: half a cosine up to `peak`, and another down.

    It starts at peak / initial_divisor, and ends at that over `final_divisor` on the last step,
    `total_steps` - 1. torch's scheduler also cycles the momentum by default.
    """
    return _rate(
        lib.rt_schedule_one_cycle,
        step,
        number("peak", peak),
        _count("total_steps", total_steps),
        number("warmup_fraction", warmup_fraction),
        number("initial_divisor", initial_divisor),
        number("final_divisor", final_divisor),
    )


def step_decay(step: int, *, initial: float, every: int, factor: float) -> float:
    """initial * factor ** (step // every), as torch's `StepLR`."""
    return _rate(
        lib.rt_schedule_step_decay,
        step,
        number("initial", initial),
        _count("every", every),
        number("factor", factor),
    )


def exponential_decay(step: int, *, initial: float, factor: float, every: int = 1) -> float:
    """initial * factor ** (step / every), as optax's `exponential_decay` and `ExponentialLR`."""
    return _rate(
        lib.rt_schedule_exponential_decay,
        step,
        number("initial", initial),
        _count("every", every),
        number("factor", factor),
    )


def _count(name: str, value: int) -> int:
    return integer(name, value, "int64_t")


def _rate(schedule: Any, step: int, *arguments: float) -> float:
    return float(query("double", schedule, _count("step", step), *arguments))
