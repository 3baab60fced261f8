"""Which drivers and cards the backend accepts, and which of them it takes memory on.

The emulated build is of CUDA 13.2, with machine code for sm_75, 80 and 90.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyrift
from tests.backends.emulation.arrays import to_device
from tests.backends.emulation.control import emulator

ONES = np.ones(4, np.float32)


@pytest.fixture
def set_machine():
    yield emulator.emulator_set_machine
    emulator.emulator_set_machine(13020, 90, 90)


def train_on(ordinal):
    value = to_device(ONES, ordinal)
    with pyrift.Adam([value], learning_rate=0.5) as optimizer:
        optimizer.step([to_device(ONES, ordinal)])
    np.testing.assert_allclose(value.get(), 0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("driver", "architecture"),
    [(13000, 75), (13000, 80), (13000, 89), (13000, 90), (13020, 120), (14000, 130)],
)
def test_a_card_runs_machine_code_of_its_family_or_ptx(set_machine, driver, architecture):
    set_machine(driver, architecture, architecture)
    assert pyrift.backend_available("cuda")
    train_on(0)


@pytest.mark.parametrize(
    ("driver", "architecture", "reason"),
    [
        (0, 90, "no NVIDIA driver of version 580 or later"),
        (12080, 90, "no NVIDIA driver of version 580 or later"),
        (13020, 70, "is sm_70, and librift needs sm_75 or later"),
        (13000, 120, r"-Dgpu_architectures=120, or install a driver for CUDA 13\.2 or later"),
    ],
)
def test_a_machine_that_cannot_run_the_kernels_is_told_why(
    set_machine, driver, architecture, reason
):
    set_machine(driver, architecture, architecture)
    assert not pyrift.backend_available("cuda")
    with pytest.raises(pyrift.BackendUnavailableError, match=reason):
        train_on(0)


@pytest.mark.parametrize(("old", "new"), [(0, 1), (1, 0)])
def test_an_old_card_beside_a_new_one_is_refused_alone(set_machine, old, new):
    set_machine(13020, *(61 if ordinal == old else 90 for ordinal in (0, 1)))
    assert pyrift.backend_available("cuda")
    train_on(new)
    with pytest.raises(pyrift.BackendUnavailableError, match=f"GPU {old} is sm_61"):
        train_on(old)


def test_only_the_device_of_the_arrays_gets_a_context():
    def in_a_new_thread():
        emulator.emulator_take_contexts()
        assert pyrift.backend_available("cuda")
        assert emulator.emulator_take_contexts() == 0
        train_on(1)
        assert emulator.emulator_take_contexts() == 0b10
        assert emulator.emulator_current_device() == -1

    with ThreadPoolExecutor() as pool:
        pool.submit(in_a_new_thread).result()
