"""What a step reports."""

from typing import Any, NamedTuple


class StepStats(NamedTuple):
    step: int
    """The number of successful steps so far."""
    gradient_norm: float
    """The global norm before clipping; not finite after a bad gradient, or if not measured."""
    clip_scale: float
    """What clipping multiplied the gradients by; exactly 1 if it did not act."""
    skipped: bool


def stats_of(stats: Any) -> StepStats:
    """From an rt_step_stats. The constructor of a NamedTuple is Python code, and twice as slow."""
    fields = stats.step, stats.gradient_norm, stats.clip_scale, stats.skipped != 0
    return tuple.__new__(StepStats, fields)
