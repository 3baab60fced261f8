"""The Go package, against an installed library and with no LD_LIBRARY_PATH."""

import os
import re
import sys

import pytest

from tests.reference.make_abi import HEADER
from tests.support import builds
from tests.support.programs import snippets

MODULE = builds.ROOT / "bindings" / "go"
PAGE = builds.ROOT / "docs" / "go.md"

# Some builds of Go come with cgo off. Nothing may be downloaded.
TOOLCHAIN = {
    "CGO_ENABLED": "1",
    "CC": os.environ.get("CC", "cc"),
    "GOPROXY": "off",
    "GOTOOLCHAIN": "local",
}


@pytest.fixture(scope="module", autouse=True)
def _recent_go():
    builds.require("go")
    (least,) = re.findall(r"^go 1\.(\d+)", (MODULE / "go.mod").read_text(), re.MULTILINE)
    (found,) = re.findall(r"go1\.(\d+)", builds.run("go", "version"))
    if int(found) < int(least):
        pytest.skip(f"needs go 1.{least}")


@pytest.fixture(scope="module")
def environment(installed_library):
    libraries = installed_library.prefix / "lib"
    paths = {"PKG_CONFIG_PATH": f"{libraries}/pkgconfig", "CGO_LDFLAGS": f"-Wl,-rpath,{libraries}"}
    return TOOLCHAIN | paths


@pytest.fixture(scope="module")
def project(installed_library, tmp_path_factory):
    """A module outside the checkout, made by the page's commands."""
    directory = tmp_path_factory.mktemp("go")
    places = {"RIFT": str(builds.ROOT), "PREFIX": str(installed_library.prefix)}
    builds.run("sh", "-ec", snippets(PAGE, "sh")[0], cwd=directory, **TOOLCHAIN, **places)
    return directory


def test_the_package_is_clean_under_cgocheck2_and_race(environment):
    # Some tests insist on several threads, which would spin for each other on a busy machine.
    checked = environment | {"GOEXPERIMENT": "cgocheck2", "OMP_WAIT_POLICY": "passive"}
    output = builds.run("go", "test", "-race", "-count=1", "-v", ".", cwd=MODULE, **checked)
    assert "--- PASS: TestVectorsFloat32/loss/" in output


def test_the_example_trains(project):
    losses = [float(line.split()[-1]) for line in builds.run(project / "classify").splitlines()]
    assert losses[0] > 1 and losses[-1] < 0.05


def test_the_pages_program_trains(project, environment):
    (project / "page").mkdir()
    (project / "page" / "main.go").write_text(snippets(PAGE, "go")[0])
    assert builds.run("go", "run", "./page", cwd=project, **environment) == "[3.00 -1.00]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_a_library_of_another_abi_is_refused(project, tmp_path):
    source, library = tmp_path / "other.c", tmp_path / "other.so"
    source.write_text("unsigned rt_abi_version(void) { return 99; }")
    builds.run("cc", "-shared", "-fPIC", source, "-o", library)
    result = builds.attempt(project / "classify", LD_PRELOAD=str(library))
    assert result.returncode == 1
    assert "rift: unavailable: librift has ABI version 99" in result.stdout


def test_an_unusable_instruction_set_is_an_error(project):
    result = builds.attempt(project / "classify", RIFT_ISA="abacus")
    assert result.returncode == 1
    assert re.search("rift: unavailable: .*RIFT_ISA", result.stdout)


def compile_shim(include):
    strict = "-Wall", "-Wextra", "-Wconversion", "-Werror", "-Wno-unused-function"
    return builds.attempt("cc", *strict, "-fsyntax-only", f"-I{include}", "-xc", MODULE / "shim.h")


def test_the_shim_fits_the_header():
    result = compile_shim(HEADER.parent)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("uint64_t gradient_count", "uint32_t gradient_count"),
        ("double delta", "float delta"),
        ("double peak, int64_t warmup_steps", "int64_t warmup_steps, double peak"),
        ("uint64_t *bytes", "int64_t *bytes"),
        ("RT_ABI_VERSION = 1", "RT_ABI_VERSION = 2"),
    ],
)
def test_the_shim_does_not_fit_a_changed_header(tmp_path, old, new):
    (tmp_path / "rift.h").write_text(HEADER.read_text().replace(old, new))
    assert "shim.h" in compile_shim(tmp_path).stdout


def test_the_step_timer_answers_each_line(environment):
    command = r"printf '3\n1\n' | go run ./internal/steptimer 100 0 7"
    output = builds.run("sh", "-c", command, cwd=MODULE, **environment)
    assert re.fullmatch(r"\d+\n\d+\n", output)
