"""Schedules against torch's and optax's, at their edges, and on bad arguments."""

import itertools
import math
import sys

import jax
import numpy as np
import optax
import pytest
import torch

import pyrift
from pyrift import schedules
from pyrift._ffi.native import ffi, lib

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

OPTAX = {
    schedules.linear_warmup: optax.warmup_constant_schedule(0, 0.3, 7),
    schedules.warmup_cosine: optax.warmup_cosine_decay_schedule(0, 0.3, 7, 40, 0.01),
    schedules.warmup_stable_decay: optax.join_schedules(
        [optax.linear_schedule(0, 0.3, 7), optax.linear_schedule(0.3, 0.01, 11)], [29]
    ),
    schedules.step_decay: optax.exponential_decay(0.3, 7, 0.5, staircase=True),
    schedules.exponential_decay: optax.exponential_decay(0.3, 7, 0.5),
}


def curve(schedule, steps, **arguments):
    return [schedule(step, **arguments) for step in range(steps)]


def torch_curve(scheduler_class, steps, **arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler = scheduler_class(optimizer, **arguments)
    rates = scheduler.get_last_lr()
    for _ in range(steps - 1):
        optimizer.step()
        scheduler.step()
        rates = rates + scheduler.get_last_lr()
    return rates


def assert_same_curve(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-16)


@pytest.mark.parametrize("schedule", OPTAX)
def test_matches_optax_also_past_the_end(schedule):
    with jax.enable_x64():
        expected = OPTAX[schedule](np.arange(60.0))
    assert_same_curve(curve(schedule, 60, **USUAL[schedule]), expected)


@pytest.mark.parametrize(
    ("schedule", "arguments", "scheduler", "torch_arguments"),
    [
        (
            schedules.warmup_cosine,
            {"peak": 0.3, "warmup_steps": 0, "total_steps": 40, "final": 0.01},
            "CosineAnnealingLR",
            {"T_max": 40, "eta_min": 0.01},
        ),
        (
            schedules.step_decay,
            {"initial": 0.3, "every": 7, "factor": 0.5},
            "StepLR",
            {"step_size": 7, "gamma": 0.5},
        ),
        (
            schedules.exponential_decay,
            {"initial": 0.3, "factor": 0.9},
            "ExponentialLR",
            {"gamma": 0.9},
        ),
        (
            schedules.one_cycle,
            USUAL[schedules.one_cycle]
            | {"warmup_fraction": 0.61, "initial_divisor": 3, "final_divisor": 7},
            "OneCycleLR",
            {
                "max_lr": 0.3,
                "total_steps": 40,
                "pct_start": 0.61,
                "div_factor": 3,
                "final_div_factor": 7,
            },
        ),
    ],
)
def test_matches_torch(schedule, arguments, scheduler, torch_arguments):
    expected = torch_curve(getattr(torch.optim.lr_scheduler, scheduler), 40, **torch_arguments)
    assert_same_curve(curve(schedule, 40, **arguments), expected)


@pytest.mark.parametrize("total", [1, 2, 3, 4, 10, 33, 1000])
def test_one_cycle_has_torchs_defaults_and_then_keeps_its_last_rate(total):
    scheduler = torch.optim.lr_scheduler.OneCycleLR
    expected = torch_curve(scheduler, total, max_lr=0.3, total_steps=total)
    actual = curve(schedules.one_cycle, total + 5, peak=0.3, total_steps=total)
    assert_same_curve(actual, expected + expected[-1:] * 5)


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
