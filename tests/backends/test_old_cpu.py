"""The package on an emulated x86-64 CPU."""

import platform
import shutil

import pytest

from tests.support.programs import python


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_a_cpu_without_avx():
    script = """
        import numpy, pyrift
        value = numpy.ones(1000, numpy.float32)
        for rule in (pyrift.Adam, pyrift.SGD, pyrift.RMSProp):
            rule([value], learning_rate=0.01).step([numpy.ones_like(value)])
        print(pyrift.instruction_set(), f"{value.min():.4f} {value.max():.4f}")
    """
    old_cpu = ["qemu-x86_64", "-cpu", "Nehalem"]
    printed = python("-c", script, under=old_cpu, OPENBLAS_CORETYPE="Nehalem")  # NumPy's BLAS
    assert printed == "baseline 0.8800 0.8800\n"
