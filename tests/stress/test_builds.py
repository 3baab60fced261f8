"""The C tests and the fuzz target under other compilers, sanitizers and processors.

Every build here makes errors of warnings.
"""

import functools
import platform
import sys
from pathlib import Path

import pytest

from tests.support import builds
from tests.support.c_tests import C_TESTS, SANITIZERS

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)

HERE = Path(__file__).parent
CLANG = "--native-file", HERE / "clang.ini"
ALL_PASSED = f"{len(C_TESTS)} passed on"


@functools.cache
def built(name, target, optimization, *options):
    directory = builds.ROOT / "build" / f"stress-{name}-O{optimization}"
    common = "-Dcuda=disabled", "-Dwerror=true", f"-Doptimization={optimization}"
    return builds.build(builds.configure(builds.ROOT, directory, *common, *options), target)


def test_threads_under_thread_sanitizer(size):
    """OpenMP is off, since the sanitizer cannot see how its runtime synchronises."""
    options = "-Db_sanitize=thread", "-Dopenmp=disabled", "-Ddebug=true", builds.BASELINE_ONLY
    program = built("threads", "tests/native/c/c_tests", 0, *options)
    names = [name for name in C_TESTS if "thread" in name or "fork" in name]
    environment = {"TSAN_OPTIONS": "halt_on_error=1", "STRESS_ROUNDS": size("20", "2000")}
    assert f"{len(names)} passed" in builds.run(program, *names, **environment)


def test_aarch64():
    builds.require("aarch64-linux-gnu-g++", "qemu-aarch64")
    program = built("aarch64", "tests/native/c/c_tests", 3, "--cross-file", HERE / "aarch64.ini")
    assert ALL_PASSED in builds.run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program)


def test_clang():
    builds.require("clang++")
    assert ALL_PASSED in builds.run(built("clang", "tests/native/c/c_tests", 3, *CLANG))


@pytest.mark.full
def test_optimised_gcc():
    assert ALL_PASSED in builds.run(built("gcc", "tests/native/c/c_tests", 3))


def test_the_fuzz_target_on_seeded_inputs(size):
    program = builds.build(builds.configured("sanitized"), "tests/stress/fuzz_seeded")
    assert "inputs passed" in builds.run(program, size(500, 10_000), **SANITIZERS)


@pytest.mark.full
@pytest.mark.parametrize("minute", range(10))
def test_a_minute_of_fuzzing(minute):
    """The corpus is kept in the build directory, and so is an input that fails."""
    builds.require("clang++")
    options = (
        "-Db_sanitize=address,undefined",
        "-Db_lundef=false",
        "-Dopenmp=disabled",
        "-Ddebug=true",
        builds.BEST_TOO,
        "-Dc_args=-fsanitize=fuzzer-no-link",
        "-Dcpp_args=-Wno-pass-failed",  # instrumented loops do not vectorise
    )
    program = built("fuzz", "tests/stress/fuzz", 1, *CLANG, *options)
    (program.parent / "corpus").mkdir(exist_ok=True)
    flags = "-max_total_time=60", "-max_len=512", "-len_control=0", "-print_funcs=0"
    output = builds.run("nice", program, "corpus", *flags, cwd=program.parent, **SANITIZERS)
    print(*(line for line in output.splitlines() if "\tDONE" in line))
    assert "\nDone " in output
