"""Schedules at their edges and on bad arguments."""

import itertools
import math
import sys

import numpy as np
import pytest

import pyrift
from pyrift import schedules
from pyrift._ffi.native import ffi, lib
from tests.support.schedules import USUAL, assert_same_curve, curve


@pytest.mark.parametrize(
    ("schedule", "phases", "expected"),
    [
        (schedules.linear_warmup, {"warmup_steps": 0}, [4, 4, 4, 4]),
        (schedules.warmup_cosine, {"warmup_steps": 0, "total_steps": 2}, [4, 2, 0, 0]),
        (schedules.warmup_cosine, {"warmup_steps": 2, "total_steps": 2}, [0, 2, 0, 0]),
        (schedules.warmup_cosine, {"warmup_steps": 0, "total_steps": 0}, [0, 0, 0, 0]),
        (
            schedules.warmup_stable_decay,
            {"warmup_steps": 0, "decay_steps": 0, "total_steps": 2},
            [4, 4, 0, 0],
        ),
        (
            schedules.warmup_stable_decay,
            {"warmup_steps": 1, "decay_steps": 2, "total_steps": 3},
            [0, 4, 2, 0],
        ),
    ],
)
def test_empty_phases(schedule, phases, expected):
    assert_same_curve(curve(schedule, 4, peak=4, **phases), expected)


@pytest.mark.parametrize("peak", [0, 5e-324, 0.1, sys.float_info.max])
def test_rates_stay_between_zero_and_the_peak(peak):
    counts = [0, 1, 2, 3, 10, 2**53 + 1, 2**63 - 1]
    for step, part, total in itertools.product(counts, repeat=3):
        if part > total:
            continue
        phases = {"peak": peak, "warmup_steps": part, "total_steps": total}
        fraction = part / max(total, 1)
        decay = {"initial": peak, "every": max(total, 1), "factor": fraction}
        rates = [
            schedules.linear_warmup(step, peak=peak, warmup_steps=part),
            schedules.warmup_cosine(step, **phases),
            schedules.warmup_stable_decay(step, decay_steps=total - part, **phases),
            schedules.one_cycle(step, peak=peak, total_steps=total, warmup_fraction=fraction),
            schedules.step_decay(step, **decay),
            schedules.exponential_decay(step, **decay),
        ]
        assert all(0 <= rate <= peak for rate in rates), (step, part, total, rates)


@pytest.mark.parametrize("schedule", USUAL)
def test_every_bad_argument_is_named(schedule):
    usual = {"step": 3} | USUAL[schedule]
    for name, value in usual.items():
        also = [1.5, 2**63] if isinstance(value, int) else []
        for bad in [-1, math.nan, math.inf, None, "1", True, *also]:
            with pytest.raises(pyrift.InvalidArgumentError, match=f"^{name} "):
                schedule(**usual | {name: bad})


@pytest.mark.parametrize(
    ("schedule", "name", "bad"),
    [
        (schedules.warmup_cosine, "warmup_steps", 41),
        (schedules.warmup_stable_decay, "decay_steps", 34),
        (schedules.one_cycle, "warmup_fraction", 1.5),
        (schedules.one_cycle, "initial_divisor", 0.04),
        (schedules.one_cycle, "final_divisor", 0),
        (schedules.step_decay, "every", 0),
        (schedules.exponential_decay, "factor", 1.5),
    ],
)
def test_ranges(schedule, name, bad):
    with pytest.raises(pyrift.InvalidArgumentError, match=f"^{name} is {bad}; it must be"):
        schedule(0, **USUAL[schedule] | {name: bad})


def test_takes_numpy_numbers():
    assert schedules.linear_warmup(np.array(1), peak=np.float32(2), warmup_steps=np.uint8(4)) == 0.5


def test_a_null_result_is_an_error():
    assert lib.rt_schedule_linear_warmup(0, 1, 1, ffi.NULL) == lib.RT_ERROR_INVALID_ARGUMENT
