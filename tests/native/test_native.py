"""librift as C programs meet it: the header, the exports, the install and the C tests."""

import platform
import re
import shlex
import sys

import numpy as np
import pytest

import pyrift
from pyrift._arrays import views
from pyrift._ffi import native
from tests.reference import make_abi
from tests.reference.make_abi import HEADER
from tests.support import builds
from tests.support.c_tests import C_SOURCES, C_TESTS, SANITIZERS
from tests.support.programs import snippets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses the GNU toolchain")

# Programs in other languages bind these by name.
PROMISED = {
    "rt_abi_version",
    "rt_status_string",
    "rt_last_error",
    "rt_backend_is_available",
    "rt_adam_options_init",
    "rt_adam_create",
    "rt_adam_release",
    "rt_adam_step",
    "rt_adam_zero_gradients",
    "rt_adam_backend",
    "rt_adam_step_count",
    "rt_adam_parameter_count",
    "rt_adam_state_storage",
    "rt_adam_state_page_size",
    "rt_adam_state_page_count",
    "rt_adam_state_payload_bytes",
}


@pytest.fixture(scope="module")
def sanitized():
    return builds.build(builds.configured("sanitized"), "tests/native/c/c_tests")


@pytest.mark.parametrize("name", C_TESTS)
def test_under_sanitizers(sanitized, name):
    assert "1 passed" in builds.run(sanitized, name, **SANITIZERS)


def test_baseline_kernels_under_sanitizers(sanitized):
    output = builds.run(sanitized, RIFT_ISA="baseline", **SANITIZERS)
    assert f"{len(C_TESTS)} passed on baseline" in output


def test_callers_with_shorter_structs_work_with_a_later_library():
    directory = builds.configured("sanitized")
    program = builds.build(directory, "tests/native/c/c_tests_over_later")
    later = (directory / "tests" / "native" / "c" / "later_rift.h").read_text()
    assert later.count("later[") == later.count("uint64_t struct_size;") > 0
    names = set(C_TESTS) - {"longer_structs_work_unless_they_ask_for_more"}  # no longer longer
    assert f"{len(C_TESTS) - 1} passed" in builds.run(program, *names, **SANITIZERS)


def test_the_abi_is_as_recorded():
    advice = "if old programs still work, run `python -m tests.reference.make_abi`"
    assert make_abi.text() == make_abi.PATH.read_text(), advice


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("uint64_t rows, columns;", "uint64_t columns, rows;"),
        ("int32_t skipped;", "uint32_t skipped;"),
        ("typedef int32_t rt_dtype;", "typedef int16_t rt_dtype;"),
        ("RT_FLOAT16 = 4", "RT_FLOAT16 = 9"),
        ("RT_SURVEY_LENGTH = 6", "RT_SURVEY_LENGTH = 7"),
        ("rt_set_thread_count(int32_t", "rt_set_thread_count(int64_t"),
        ("void (*release)(void *owner);", "void (*release)(void);"),
    ],
)
def test_the_record_notices(old, new):
    header = HEADER.read_text()
    assert set(make_abi.describe(header)) - set(make_abi.describe(header.replace(old, new)))


def test_the_soname_has_the_abi_version(installed_library):
    name = f"librift.so.{native.lib.RT_ABI_VERSION}"
    library = installed_library.prefix / "lib" / name
    assert f"soname: [{name}]" in builds.run("readelf", "--dynamic", library, LC_ALL="C")
    version = builds.run("pkg-config", "--modversion", "rift", **installed_library.environment)
    assert version.strip() == pyrift.__version__


@pytest.mark.parametrize(
    "compiler", ["cc -x c -std=c99", "c++ -x c++ -std=c++11", "c++ -x c++ -std=c++20"]
)
def test_header_compiles_strictly(compiler):
    warnings = "-pedantic-errors", "-Wall", "-Wextra", "-Wundef", "-Werror"
    builds.run(*compiler.split(), *warnings, "-fsyntax-only", HEADER)


def build_against(installed, sources, program):
    builds.require("pkg-config")
    query = "pkg-config", "--cflags", "--libs", "rift"
    flags = shlex.split(builds.run(*query, **installed.environment))
    run_path = f"-Wl,-rpath,{installed.prefix / 'lib'}"
    builds.run("cc", *sources, *flags, "-lm", "-pthread", run_path, "-o", program)
    return program


@pytest.fixture(scope="module")
def consumer(installed_library, tmp_path_factory):
    """The C tests that need no help from the linker, built as a user's program would be."""
    sources = [path for path in C_SOURCES if path.name != "test_allocation.c"]
    return build_against(installed_library, sources, tmp_path_factory.mktemp("c") / "consumer")


def test_a_program_builds_against_the_install(consumer):
    assert "passed on" in builds.run(consumer)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 build")
def test_a_cpu_without_avx_runs_the_baseline(consumer):
    builds.require("qemu-x86_64")
    nehalem = "qemu-x86_64", "-cpu", "Nehalem", consumer
    assert "passed on baseline" in builds.run(*nehalem, RIFT_ISA="")
    forced = builds.attempt(*nehalem, RIFT_ISA="avx2")
    assert forced.returncode == 1
    assert "the cpu backend is unavailable" in forced.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86-64 code")
def test_no_frame_steps_over_a_guard_page(installed_library):
    code = builds.run("objdump", "--disassemble", installed_library.prefix / "lib" / "librift.so")
    strides = [int(size, 16) for size in re.findall(r"sub +\$0x(\w{1,8}),%rsp", code)]
    assert max(strides) <= 4096


@pytest.mark.parametrize("which", ["meson", "pip"])
def test_exports_are_the_headers_functions(request, which):
    declared = set(re.findall(r"^function .*?(\w+)\(", make_abi.text(), re.MULTILINE))
    library = native.library_path
    if which == "meson":
        library = request.getfixturevalue("installed_library").prefix / "lib" / "librift.so"
    symbols = builds.run("nm", "--dynamic", "--defined-only", library).splitlines()
    assert {line.split()[-1] for line in symbols} == declared
    assert declared >= PROMISED


class ClaimsCuda:
    """Host memory labelled as a GPU's, which no call gets far enough to touch."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **_):
        capsule = np.ones(3).__dlpack__()
        tensor = native.ffi.cast("dl_tensor*", views._capsule_pointer(capsule, b"dltensor"))
        tensor.device_type = 2
        return capsule


def test_cuda_is_refused_with_the_reason():
    if pyrift.backend_available("cuda"):
        error, reason = pyrift.InvalidArgumentError, "not in the memory of cuda:0"
    elif native.query("int32_t", native.lib.rt_backend_is_built, native.BACKENDS["cuda"]):
        error, reason = pyrift.BackendUnavailableError, "unavailable: .*(driver|device)"
    else:
        error, reason = pyrift.BackendUnavailableError, "unavailable: librift was built without"
    for call in (pyrift.Adam, pyrift.global_gradient_norm):
        with pytest.raises(error, match=reason):
            call([ClaimsCuda()])
    with pyrift.SGD([np.ones(3)]) as optimizer:
        assert optimizer.step([np.ones(3)]).step == 1


def test_a_default_build_has_cuda_where_nvcc_is_and_needs_no_driver():
    builds.require("nvcc")
    directory = builds.configured("cuda")
    builds.run("meson", "compile", "-C", directory, "rift")
    library = directory / "capi" / "librift.so"
    assert not re.search(r"NEEDED.*(cuda|stdc\+\+)", builds.run("readelf", "--dynamic", library))
    info = builds.run(sys.executable, "-m", "pyrift", "info", RIFT_LIBRARY=str(library))
    assert "cuda: built" in info
    tests = f"{__file__}::test_cuda_is_refused_with_the_reason"
    exports = f"{__file__}::test_exports_are_the_headers_functions[pip]"
    builds.run(sys.executable, "-m", "pytest", tests, exports, RIFT_LIBRARY=str(library))


@pytest.mark.parametrize(("page", "output"), [("c.md", "3.00 -1.00\n"), ("losses.md", "")])
def test_the_manuals_c_programs_run(page, output, installed_library, tmp_path):
    source = tmp_path / "program.c"
    source.write_text(snippets(builds.ROOT / "docs" / page, "c")[0])
    assert builds.run(build_against(installed_library, [source], tmp_path / "program")) == output
