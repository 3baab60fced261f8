"""What a step reports."""

from typing import NamedTuple


class StepStats(NamedTuple):
    step: int
    """The number of successful steps so far."""
    gradient_norm: float
    """The global norm before clipping; not finite after a bad gradient, or if not measured."""
    clip_scale: float
    """What clipping multiplied the gradients by; exactly 1 if it did not act."""
    skipped: bool
