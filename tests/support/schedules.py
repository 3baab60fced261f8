"""Valid arguments for each schedule, and the comparison of curves."""

import numpy as np

from pyrift import schedules

USUAL = {
    schedules.linear_warmup: {"peak": 0.3, "warmup_steps": 7},
    schedules.warmup_cosine: {"peak": 0.3, "warmup_steps": 7, "total_steps": 40, "final": 0.01},
    schedules.warmup_stable_decay: {
        "peak": 0.3,
        "warmup_steps": 7,
        "decay_steps": 11,
        "total_steps": 40,
        "final": 0.01,
    },
    schedules.one_cycle: {
        "peak": 0.3,
        "total_steps": 40,
        "warmup_fraction": 0.3,
        "initial_divisor": 25.0,
        "final_divisor": 1e4,
    },
    schedules.step_decay: {"initial": 0.3, "every": 7, "factor": 0.5},
    schedules.exponential_decay: {"initial": 0.3, "every": 7, "factor": 0.5},
}


def curve(schedule, steps, **arguments):
    return [schedule(step, **arguments) for step in range(steps)]


def assert_same_curve(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-16)
