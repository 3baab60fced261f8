"""Runs the CUDA backend's own source on the CPU, in processes that load the emulated library.

This shows nothing about speed, or about how a GPU orders streams and memory.
"""

import re
import shutil
import sys

import pytest

from tests.support import builds
from tests.support.programs import PYTEST

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")

LIBRARY = "tests/backends/emulation/librift_emulated.so"
CHECKS = sorted(
    path.name for path in (builds.ROOT / "tests" / "backends" / "emulation").glob("check_*.py")
)


@pytest.fixture(scope="module")
def library():
    return str(builds.build(builds.configured("release"), LIBRARY))


def test_the_contract_holds(library, size):
    # The device's low effort is for the long runs; this leaves 100 cases per property test.
    options = "--device=emulated", "--cases=1000", f"--every={size(3, 1)}"
    builds.run(*PYTEST, "tests/contract", *options, RIFT_LIBRARY=library)


def test_the_contract_holds_when_the_device_decides(library):
    """Every step is queued where a wait or an allocation fails, or is replayed from a graph."""
    no_step = "--ignore-glob=*/test_loss*", "--ignore-glob=*/test_capturable.py"
    options = "--device=emulated", "--device-decides", *no_step
    builds.run(*PYTEST, "tests/contract", *options, RIFT_LIBRARY=library)


def test_the_drop_in_is_capturable(library):
    tests = "tests/torch/test_capturable.py", "-k", "not whole_training_step"
    builds.run(*PYTEST, *tests, "--device=emulated", RIFT_LIBRARY=library)


@pytest.mark.parametrize("name", CHECKS)
def test_checks(library, name):
    builds.run(*PYTEST, f"tests/backends/emulation/{name}", RIFT_LIBRARY=library)


# A pattern in kernels/cuda, what replaces it, and how the failure shows.
FAULTS = {
    "missing barrier": (r"__syncthreads\(\);", ";", r"FAILED .*test_norm_matches_numpy"),
    "overrun": (
        r"(for \([^;]*threadIdx\.x[^;]*; \w+) < ([^;]*;)",
        r"\1 <= \2",
        r"was overrun|Segmentation fault",
    ),
}


@pytest.fixture(scope="module")
def copied_build(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("capi", "kernels", "tests"):
        shutil.copytree(builds.ROOT / name, source / name)
    for path in builds.ROOT.glob("meson.*"):
        shutil.copy(path, source)
    options = "-Dcuda=disabled", "-Doptimization=0", builds.BASELINE_ONLY
    return builds.configure(source, source / "build", *options)


def check_kernels_with(copied_build, pattern, replacement):
    planted = 0
    for original in (builds.ROOT / "kernels" / "cuda").iterdir():
        text, count = re.subn(pattern, replacement, original.read_text())
        (copied_build.parent / original.relative_to(builds.ROOT)).write_text(text)
        planted += count
    assert planted, f"kernels/cuda no longer has {pattern!r}; give this fault a new pattern"
    library = str(builds.build(copied_build, LIBRARY))
    return builds.attempt(
        *PYTEST, "-x", "tests/backends/emulation/check_kernels.py", RIFT_LIBRARY=library
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(copied_build, fault):
    pattern, replacement, symptom = FAULTS[fault]
    result = check_kernels_with(copied_build, pattern, replacement)
    assert result.returncode != 0
    assert re.search(symptom, result.stdout), result.stdout
