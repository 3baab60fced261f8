"""pyrift's schedules against torch's schedulers."""

import pytest
import torch

from pyrift import schedules
from tests.support.schedules import USUAL, assert_same_curve, curve


def torch_curve(scheduler_class, steps, **arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler = scheduler_class(optimizer, **arguments)
    rates = scheduler.get_last_lr()
    for _ in range(steps - 1):
        optimizer.step()
        scheduler.step()
        rates = rates + scheduler.get_last_lr()
    return rates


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
