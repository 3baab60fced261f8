"""However long a run is, its memory stays as it was and its steps stay on the fast path."""

import ctypes
import gc
import sys

import numpy as np
import pytest

import pyrift
from pyrift._ffi.native import lib, query
from tests.stress.trainers import EVALUATING, SPECIAL, Torch, TorchInPhases, trained
from tests.support.muon import MUON
from tests.support.variants import FORMATS, RMSPROP, RULES, VARIANTS, Variant

ADAFACTOR = Variant("Adafactor", {})
SHAPE = 10, 10

needs_glibc = pytest.mark.skipif(sys.platform != "linux", reason="asks glibc about its heap")


class HeapCounts(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def memory_in_use():
    """malloc's bytes, and the least that Python's own small blocks can take."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapCounts
    counts = mallinfo()
    return counts.mapped + counts.used + 16 * sys.getallocatedblocks()


def assert_no_growth(step, steps):
    """Losing one block in each of 500 steps would be too much."""
    warm_up = 1000
    for count in range(warm_up):
        step(count)
    before = memory_in_use()
    for count in range(warm_up, warm_up + steps):
        step(count)
    growth = memory_in_use() - before
    print(f"{steps} steps grew by {growth} bytes")
    assert growth < 8000


def batches(dtype):
    """Each element has its own magnitude, and some batches are quiet or all zeros."""
    rng = np.random.default_rng(0)
    sizes = np.logspace(-7, 1, 100) * (np.arange(100) % 7 > 0)
    draws = rng.standard_normal((251, 100)) * sizes * rng.choice([0, 0.01, 1], (251, 1))
    return list((draws - draws.mean(0)).astype(dtype).reshape(-1, *SHAPE))


def rate(step, steps):
    return pyrift.schedules.warmup_cosine(step, peak=1e-3, warmup_steps=100, total_steps=steps)


@needs_glibc
@pytest.mark.parametrize("rule", [*RULES, RMSPROP.using(centered=True), ADAFACTOR], ids=str)
def test_a_million_steps(rule, size):
    steps, gradients = size(10_000, 1_000_000), batches(np.float32)
    parameter = pyrift.Parameter(np.ones(SHAPE, np.float32))
    optimizer = rule([parameter])

    def step(count):
        optimizer.learning_rate = rate(count, steps)
        gradient = gradients[count % len(gradients)]
        if count % 2:
            optimizer.step([gradient])
        else:
            parameter.gradient[...] = gradient
            optimizer.step()

    assert_no_growth(step, steps)
    assert optimizer.step_count > steps and optimizer.slow_step_count == 0
    assert np.isfinite(parameter.value).all()


@needs_glibc
@pytest.mark.parametrize("kind", [Torch, TorchInPhases])
def test_a_long_run_through_torch(kind, size):
    steps, trainer = size(5000, 1_000_000 if kind is Torch else 100_000), kind(max_grad_norm=1)
    optimizer = trainer.optimizer

    def step(count):
        optimizer.param_groups[0]["lr"] = rate(count, steps)
        trainer.fill(count % 5 - 2)
        optimizer.step()
        optimizer.zero_grad()

    step(0)
    handles = optimizer._plan.handles
    assert_no_growth(step, steps)
    assert optimizer._plan.handles is handles
    assert not any(query("int64_t", lib.rt_adam_slow_step_count, h.pointer) for h in handles)
    assert [float(entry["step"]) for entry in optimizer.state.values()] == [steps + 1001] * 2


@needs_glibc
@pytest.mark.filterwarnings("ignore:skipped a step", "ignore:.*spike")
@pytest.mark.parametrize("kind", SPECIAL)
def test_a_long_run_with_bad_batches_and_evaluations(kind, size):
    steps, trainer = size(2000, 30_000), trained(kind, 0, on_nonfinite="skip")

    def step(count):
        trainer.fill(np.inf if count % 10 == 9 else 1e4 if count % 500 == 100 else count % 5 - 2)
        trainer.step()
        if kind in EVALUATING and count % 4 == 0:
            trainer.change_modes()
            trainer.visit_average()

    assert_no_growth(step, steps)
    assert trainer.counts() == ((steps + 1000) * 9 // 10, (steps + 1000) // 10)
    assert trainer.optimizer.spike_count > 0


@pytest.mark.full
@pytest.mark.parametrize("variant", [*VARIANTS, ADAFACTOR, MUON], ids=str)
def test_every_format_stays_on_the_fast_path(variant):
    """tests/contract has the quick form."""
    slow_steps = {}
    for format in FORMATS:
        if variant is ADAFACTOR and format.precision != "float32":  # which it refuses
            continue
        gradients, value = batches(format.dtype), np.ones(SHAPE, format.dtype)
        optimizer = variant([value], state_precision=format.precision)
        for count in range(3000 if variant is MUON else 30_000):
            optimizer.step([gradients[count % len(gradients)]])
        if optimizer.slow_step_count:
            slow_steps[str(format)] = optimizer.slow_step_count
    assert slow_steps == {}
