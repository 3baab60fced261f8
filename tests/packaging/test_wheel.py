"""The wheel, installed outside the checkout. scripts/check_packaging.sh tries more ways."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import builds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PIP = sys.executable, "-m", "pip"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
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


def test_digits_train_with_no_compiler(python, tmp_path):
    output = builds.run(python, builds.ROOT / "examples" / "digits.py", cwd=tmp_path, PATH="")
    assert float(re.search(r"held-out digits: ([\d.]+)%", output)[1]) > 95


def test_mypy_sees_the_types(python, tmp_path):
    program = "import pyrift; reveal_type(pyrift.AdamW([]).step().gradient_norm)"
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", python
    output = builds.run(*mypy, "-c", program, cwd=tmp_path)
    assert re.search(r'Revealed type is "(builtins\.)?float"', output)


@pytest.mark.parametrize("imports", ["pyrift, torch", "torch, pyrift"])
def test_torch_shares_its_openmp_runtime(python, tmp_path, imports):
    threads = os.cpu_count() + 1
    program = f"""import {imports}
torch.set_num_threads({threads})
print("threads:", pyrift.thread_count(), open("/proc/self/maps").read())"""
    output = builds.run(python, "-c", program, cwd=tmp_path)
    assert len(set(re.findall(r"/\S*/lib[gi]?omp\S*", output))) == 1
    assert f"threads: {threads} " in output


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
