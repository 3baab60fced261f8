"""Sums over rows, columns and tensors on the CPU: their threads, and their memory."""

import subprocess
import sys

import numpy as np
import pytest

import pyrift
from tests.support.model import bits, random_arrays

# Tensors whose tiles the threads share, and small ones that they take whole.
SHAPES = {"blocks": (600, 1100), "kernels": (200, 150, 3, 3), "tall": (90_000, 3)}
SHAPES |= {"vector": (300_000,)} | {f"small {i}": (100, 200 + i) for i in range(8)}


def trained(threads):
    values = random_arrays(0, np.float64, SHAPES)  # in which a change of order would show
    pyrift.set_thread_count(threads)
    try:
        with pyrift.Adafactor(values) as optimizer:
            for seed in (1, 2):
                optimizer.step(random_arrays(seed, np.float64, SHAPES))
            return bits(values | optimizer.state())
    finally:
        pyrift.set_thread_count(0)


def test_results_do_not_depend_on_the_threads():
    assert trained(1) == trained(2) == trained(5)


PEAK = """
import numpy as np, pyrift

def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if "VmHWM" in line)

value, gradient = np.ones((2, 4000, 4000), np.float32)
before = peak()
pyrift.Adafactor([value], maximum_gradient_norm=1).step([gradient])
print((peak() - before) / value.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_step_takes_no_memory_the_size_of_a_parameter():
    assert float(subprocess.check_output([sys.executable, "-c", PEAK])) < 0.1
