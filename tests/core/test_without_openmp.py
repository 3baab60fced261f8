"""A system with no libgomp, such as a slim container."""

import os
import re
import sys

import pytest

from tests.support.programs import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="macOS never uses libgomp")

TRAIN = """if True:
    import time, zlib, numpy as np, pyrift
    weight = np.random.default_rng(0).standard_normal(2**22, np.float32)
    optimizer = pyrift.AdamW([weight])
    pyrift.set_thread_count(5)
    others = time.thread_time() - time.process_time()
    for _ in range(20):
        optimizer.step([weight * weight])
    others += time.process_time() - time.thread_time()
    print(zlib.crc32(weight), "shared" if others > 1e-3 else "alone")
"""


@pytest.fixture
def no_openmp(tmp_path):
    """The loader gives up at the first file of that name, as it does when it finds none."""
    (tmp_path / "libgomp.so.1").touch()
    return {"LD_LIBRARY_PATH": str(tmp_path), "OPENBLAS_NUM_THREADS": "1"}


def test_steps_use_threads_and_give_the_same_bits(no_openmp):
    output = python("-c", TRAIN, **no_openmp)
    assert output == python("-c", TRAIN)
    assert "shared" in output


@pytest.mark.parametrize("setting", ["3", "3,2", "", "-1"])
def test_info_names_the_threads_and_counts_as_openmp_does(no_openmp, setting):
    count = 3 if "3" in setting else len(os.sched_getaffinity(0))
    output = python("-m", "pyrift", "info", OMP_NUM_THREADS=setting, **no_openmp)
    assert f"threads: {count}\nthreads from: pthreads\n" in output


def test_a_step_goes_on_when_no_thread_can_start(no_openmp):
    """A thread's stack is as large as the limit on the main one, here more than may be mapped."""
    start = f"""if True:
        import os, resource, sys
        resource.setrlimit(resource.RLIMIT_STACK, (2**36, resource.RLIM_INFINITY))
        resource.setrlimit(resource.RLIMIT_AS, (2**35, 2**35))
        os.execv(sys.executable, [sys.executable, "-c", {TRAIN!r}])
    """
    checksum, _ = python("-c", TRAIN).split()
    assert python("-c", start, **no_openmp).split() == [checksum, "alone"]


def test_a_runtime_that_is_loaded_later_is_shared(no_openmp):
    """As torch's is, which comes in its wheel."""
    find = "import pyrift; pyrift.thread_count(); print(open('/proc/self/maps').read())"
    paths = re.findall(r"/\S*/libgomp\S*", python("-c", find))
    if not paths:
        pytest.skip("needs libgomp")
    program = f"""
        import ctypes, pyrift
        print(pyrift.thread_count())
        ctypes.CDLL({paths[0]!r}, ctypes.RTLD_GLOBAL).omp_set_num_threads(7)
        print(pyrift.thread_count())
    """
    assert python("-c", program, OMP_NUM_THREADS="3", **no_openmp).split() == ["3", "7"]
