"""pyrift's schedules against optax's."""

import jax
import numpy as np
import optax
import pytest

from pyrift import schedules
from tests.support.schedules import USUAL, assert_same_curve, curve

OPTAX = {
    schedules.linear_warmup: optax.warmup_constant_schedule(0, 0.3, 7),
    schedules.warmup_cosine: optax.warmup_cosine_decay_schedule(0, 0.3, 7, 40, 0.01),
    schedules.warmup_stable_decay: optax.join_schedules(
        [optax.linear_schedule(0, 0.3, 7), optax.linear_schedule(0.3, 0.01, 11)], [29]
    ),
    schedules.step_decay: optax.exponential_decay(0.3, 7, 0.5, staircase=True),
    schedules.exponential_decay: optax.exponential_decay(0.3, 7, 0.5),
}


@pytest.mark.parametrize("schedule", OPTAX)
def test_matches_optax_also_past_the_end(schedule):
    with jax.enable_x64():
        expected = OPTAX[schedule](np.arange(60.0))
    assert_same_curve(curve(schedule, 60, **USUAL[schedule]), expected)
