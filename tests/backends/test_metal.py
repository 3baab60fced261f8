"""All that can be checked of the Metal backend without a Mac.

Emulation runs its real shader text and host code on the CPU, in processes that load the emulated
library. None of this shows what Apple's compiler and GPUs do: scripts/check_metal.sh does.
"""

import re
import sys

import pytest

from tests.backends.metal import language, metal_cpp
from tests.support import builds
from tests.support.programs import PYTEST

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")

MESSAGES = builds.ROOT / "kernels" / "metal" / "messages.h"


@pytest.fixture(scope="module")
def library():
    target = "tests/backends/emulation/librift_emulated_metal.so"
    return str(builds.build(builds.configured("release"), target))


def test_the_contract_holds(library):
    builds.run(*PYTEST, "tests/contract", "--device=metal", RIFT_LIBRARY=library)


def test_checks(library):
    checks = "tests/backends/metal/check_backend.py", "tests/backends/metal/check_emulated.py"
    builds.run(*PYTEST, *checks, RIFT_LIBRARY=library)


@pytest.mark.parametrize(
    ("mac", "status"),
    [
        ("on macOS 14", "built, usable"),
        ("on macOS 12", "needs macOS 13"),
        ("not a Mac", "no Metal framework"),
        ("without unified memory", "no GPU that shares"),
        ("64 wide", "SIMD groups of 32"),
        ("unable to compile", "did not compile: as Metal explains"),
        ("unable to link", "could not be built: as Metal explains"),
        ("unable to measure", "self-check, the GPU's norm differs"),
        ("unable to apply", "self-check, the GPU's step differs"),
    ],
)
def test_first_use_gives_the_reason_for_refusing(library, mac, status):
    info = builds.run(
        sys.executable, "-m", "pyrift", "info", RIFT_LIBRARY=library, EMULATED_MAC=mac
    )
    assert re.search(f"^metal: .*{status}", info, re.MULTILINE)
    assert "cpu: built, usable" in info


def test_a_child_forked_before_the_first_use_is_refused(library):
    program = (
        "import os, pyrift; child = os.fork(); child and os.wait();"
        "print(pyrift.backend_available('metal'))"
    )
    assert builds.run(sys.executable, "-c", program, RIFT_LIBRARY=library) == "False\nTrue\n"


@pytest.mark.parametrize(
    ("selectors", "complaint"),
    [
        ((b"commandBuffer",), "autoreleased with no pool"),
        ((b"release", b"release"), "an object that was freed"),
        ((b"commit",), "does not know the selector commit"),
    ],
)
def test_the_stand_in_ends_the_process_over_a_misuse(library, selectors, complaint):
    program = (
        "from tests.backends.metal.arrays import GPU, send; queue = send(GPU, b'newCommandQueue');"
        f"[send(queue, selector) for selector in {selectors}]"
    )
    result = builds.attempt(sys.executable, "-c", program, RIFT_LIBRARY=library)
    assert result.returncode != 0
    assert complaint in result.stdout


@pytest.fixture(scope="module")
def shaders():
    pytest.importorskip("ziglang")
    return builds.build(builds.configured("release"), "kernels/embedded.metal").read_text()


def test_the_shaders_keep_to_metals_language(shaders):
    assert language.problems(shaders) == []


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("const T buffer =", "const double buffer =", "'double' requires"),
        ("const RT_THREAD Constants<T> &k", "const Constants<T> &k", r"k \(.*no address space"),
        ("RT_THREAD T &moment", "device T &moment", "no matching function"),
        ("thread Lane *lane;", "Lane *lane;", "no matching function"),
        ("<const device int32_t *>", "<const int32_t *>", "no address space"),
        ("RT_CONSTANT uint32_t random_stride", "constexpr uint32_t random_stride", "not constant"),
        ("struct Sgd {", "struct Sgd : Adam {", "Sgd has a base class"),
        ("int32_t largest = 0;", "int32_t largest = [] { return 0; }();", "Lambda"),
        ("int32_t largest = 0;", "int32_t largest = arguments.size = 0;", "not assignable"),
        ("if (uses & RT_USES_SLOT_0 << max_exp_avg_sq)", "if constexpr (1)", r"before C\+\+17"),
        ("metal::fabs(x)", "fabsf(x)", "fabsf"),
    ],
)
def test_the_lint_finds_a_planted_error(shaders, right, wrong, symptom):
    assert right in shaders
    found = "\n".join(language.problems(shaders.replace(right, wrong)))
    assert re.search(symptom, found), found


@pytest.fixture(scope="module")
def reference():
    return metal_cpp.Reference(metal_cpp.headers())


def test_selectors_signatures_and_constants_are_apples(reference):
    assert reference.mismatches(MESSAGES.read_text()) == []


@pytest.mark.parametrize(
    ("right", "wrong", "name"),
    [
        ("Completed = 4", "Completed = 3", "MTLCommandBufferStatusCompleted"),
        ('"waitUntilCompleted"', '"waitUntilComplete"', "wait"),
        ("contents, MTLBuffer", "contents, MTLDevice", "contents"),
        ('"maxBufferLength", NSUInteger', '"maxBufferLength", int', "max_buffer_length"),
        ("MTLSize, MTLSize", "MTLSize, NSUInteger", "dispatch"),
    ],
)
def test_a_planted_mismatch_is_found(reference, right, wrong, name):
    assert reference.mismatches(MESSAGES.read_text().replace(right, wrong)) == [name]


def test_the_wheels_libraries_link_for_apple_silicon():
    pytest.importorskip("ziglang")
    directory = builds.ROOT / "build" / "tests-macos-wheel"
    cross_file = builds.ROOT / "scripts" / "wheels" / "macos-arm64.ini"
    options = f"--cross-file={cross_file}", "-Dwerror=true", "-Doptimization=1"
    builds.configure(builds.ROOT, directory, *options, "-Dpython=true")
    dylib, reader = (
        builds.build(directory, f"bindings/python/{name}").read_bytes()
        for name in ("librift.dylib", "libreader.so")
    )
    assert dylib[:8] == reader[:8] == bytes.fromhex("cffaedfe 0c000001")  # Mach-O, for arm64
    for text in (b"kernel void apply(", b"objc_msgSend", b"_dispatch_apply_f", b"@rpath/librift"):
        assert text in dylib
    assert b"_PyObject_GetBuffer" in reader
