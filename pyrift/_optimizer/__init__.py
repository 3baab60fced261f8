"""The core optimizer: its parameters, options, state and rules."""

from pyrift._optimizer.stats import StepStats

__all__ = ["StepStats"]  # pickles from version 0.1 look for it here
