"""The wheel, installed and used outside a clone and in the root of one, and the sdist.

scripts/check_packaging.sh tries more ways to install.
"""

import compileall
import os
import re
import shlex
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support import builds
from tests.support.programs import snippets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PIP = sys.executable, "-m", "pip"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    compileall.compile_dir(builds.ROOT / "pyrift", quiet=1)  # as any use in the clone does
    folder = tmp_path_factory.mktemp("wheel")
    settings = "-Csetup-args=-Dcuda=disabled", "-Cbuild-dir=build/tests-wheel"
    builds.run(*PIP, "wheel", ".", "--no-deps", "--no-build-isolation", "-w", folder, *settings)
    (wheel,) = folder.iterdir()
    return wheel


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    """Has the wheel, installed with no tool on the PATH, and borrows the other packages."""
    folder = tmp_path_factory.mktemp("a venv")
    python, packages = builds.bare_python(folder)
    builds.run(*PIP, "--python", python, "install", "--no-deps", "--no-index", wheel, PATH="")
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    assert f"library: {folder}" in builds.run(python, "-m", "pyrift", "info", cwd=folder)
    return python


def test_the_tag_names_no_interpreter(wheel):
    assert re.search(r"-py3-none-linux_\w+\.whl$", wheel.name)


def test_only_the_reader_calls_python(wheel, tmp_path):
    builds.require("nm")
    with zipfile.ZipFile(wheel) as archive:
        paths = [archive.extract(f"pyrift/{n}.so", tmp_path) for n in ("librift", "libreader")]
    rift, reader = (re.findall(r" (_?Py\w+)", builds.run("nm", "-Du", path)) for path in paths)
    assert not rift
    assert reader


def test_the_wheel_has_every_module_and_no_bytecode(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    modules = {str(path.relative_to(builds.ROOT)) for path in builds.ROOT.glob("pyrift/**/*.py")}
    assert names >= modules
    assert not [name for name in names if "__pycache__" in name]


def test_the_sdist_has_all_that_the_latest_commit_has(tmp_path):
    program = f"""import build_backend
build_backend.build_sdist({str(tmp_path)!r}, {{"setup-args": "-Dcuda=disabled"}})"""
    builds.run(sys.executable, "-c", program, PYTHONPATH="bindings/python")
    with tarfile.open(*tmp_path.iterdir()) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    committed = builds.run("git", "ls-tree", "-r", "--name-only", "HEAD").splitlines()
    assert names == {"PKG-INFO", *committed}


def test_digits_train_with_no_compiler(python, tmp_path):
    output = builds.run(python, builds.ROOT / "examples" / "digits.py", cwd=tmp_path, PATH="")
    assert float(re.search(r"held-out digits: ([\d.]+)%", output)[1]) > 95


def test_mypy_sees_the_types(python, tmp_path):
    program = "import pyrift; reveal_type(pyrift.AdamW([]).step().gradient_norm)"
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", python
    output = builds.run(*mypy, "-c", program, cwd=tmp_path)
    assert re.search(r'Revealed type is "(builtins\.)?float"', output)


def openmp_runtimes(python, folder, start):
    """Those loaded after `start`, having checked that librift's threads follow torch's."""
    threads = os.cpu_count() + 1
    program = f"""{start}
torch.set_num_threads({threads})
print("threads:", pyrift.thread_count(), open("/proc/self/maps").read())"""
    output = builds.run(python, "-c", program, cwd=folder)
    assert f"threads: {threads} " in output
    return set(re.findall(r"/\S*/lib[gi]?omp\S*", output))


@pytest.mark.parametrize("imports", ["pyrift, torch", "torch, pyrift"])
def test_threads_come_from_torchs_own_openmp(python, tmp_path, imports):
    (runtime,) = openmp_runtimes(python, tmp_path, f"import {imports}")
    assert "/torch/lib/" in runtime


def test_torch_shares_an_openmp_that_is_already_in_use(python, tmp_path):
    start = "import pyrift; pyrift.thread_count(); import torch"
    assert len(openmp_runtimes(python, tmp_path, start)) == 1


def test_c_builds_against_the_copy_inside(python, tmp_path):
    builds.require("pkg-config")
    config = python, "-m", "pyrift", "config"
    folder = builds.run(*config, "--pkgconfigdir", cwd=tmp_path).strip()
    assert Path(folder).is_relative_to(python.parent.parent)
    source = builds.ROOT / "examples" / "c" / "train.c"
    for flags in (
        builds.run(*config, "--cflags", "--libs", cwd=tmp_path),
        builds.run("pkg-config", "--cflags", "--libs", "rift", PKG_CONFIG_PATH=folder),
    ):
        builds.run("cc", source, *shlex.split(flags), "-o", tmp_path / "train")
        assert f"{folder}/librift.so" in builds.run("ldd", tmp_path / "train")
        assert "step 300" in builds.run(tmp_path / "train")


@pytest.fixture
def clone(tmp_path):
    """In its root, Python imports its `pyrift` folder and not the installed package."""
    bytecode = shutil.ignore_patterns("__pycache__")
    for name in ("bindings/python", "capi", "examples", "kernels", "pyrift", "tests"):
        shutil.copytree(builds.ROOT / name, tmp_path / name, ignore=bytecode)
    for name in ("meson.build", "pyproject.toml"):
        shutil.copy(builds.ROOT / name, tmp_path)
    return tmp_path


def test_the_root_of_a_clone_uses_the_installed_library(python, clone):
    def run(*arguments):
        return builds.run(python, *arguments, cwd=clone)

    assert run("-c", "import pyrift; print(pyrift.__file__)") == f"{clone}/pyrift/__init__.py\n"
    for command in (["info"], ["config", "--cflags", "--libs", "--pkgconfigdir"]):
        elsewhere = builds.run(python, "-m", "pyrift", *command, cwd=clone.parent)
        assert run("-m", "pyrift", *command) == elsewhere
    run("-c", "\n".join(snippets(builds.ROOT / "README.md", "python")))
    assert "held-out digits" in run("examples/digits.py")
    run("-m", "pytest", "tests/core/test_runtime.py::test_info")  # which starts a subprocess


def refusal(python, clone, **environment):
    result = builds.attempt(python, "-c", "import pyrift", cwd=clone, **environment)
    assert result.returncode != 0
    return result.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    "name",
    [
        "capi/rift.h",
        "kernels/cpu/parallel.c",
        "kernels/meson.build",
        "kernels/cpu/new.hpp",
        "bindings/python/reader/view.c",
    ],
)
def test_a_clone_refuses_a_library_from_other_sources(python, clone, name):
    with (clone / name).open("a") as file:
        file.write("\n")
    assert re.match("ImportError: .* other sources .*`pip install .`", refusal(python, clone))


def test_a_clone_refuses_a_library_that_does_not_record_its_sources(python, clone):
    """Version 0.1.0 is such a one. A library later on the path must not be taken in its place."""
    built = builds.run(python, "-m", "pyrift", "config", "--pkgconfigdir", cwd=clone).strip()
    shutil.copytree(built, clone / "site" / "pyrift", ignore=shutil.ignore_patterns("*.sha256"))
    assert "other sources" in refusal(python, clone, PYTHONPATH=str(clone / "site"))
