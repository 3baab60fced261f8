"""Meson builds for the tests. Those of the repository itself are kept under build/."""

import fcntl
import functools
import os
import shutil
import subprocess
import sysconfig
import venv
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

import pyrift

ROOT = Path(__file__).parents[2]

# Finds meson and ninja in an environment that was never activated.
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])

# The CPU's loops take most of a build's time, so a build has only those that its tests run.
BASELINE_ONLY = "-Dinstruction_sets=baseline"
BEST_TOO = f"-Dinstruction_sets={pyrift.instruction_set()}"
OPTIONS = {
    "release": ["-Dcuda=disabled"],
    "sanitized": [
        *("-Dcuda=disabled", "-Db_sanitize=address,undefined", "-Dbuildtype=debug", BEST_TOO),
        "-Dcpp_args=-g1",  # line numbers, without the costly places of variables
    ],
    "cuda": ["-Dgpu_architectures=75", "-Doptimization=0", BASELINE_ONLY],
}


def require(*tools):
    for tool in tools:
        if not shutil.which(tool, path=PATH):
            pytest.skip(f"needs {tool}")


def attempt(*command, cwd=ROOT, **environment):
    """Runs a command, with stderr joined to stdout."""
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, "PATH": PATH, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=900,
        check=False,
    )


def run(*command, cwd=ROOT, **environment):
    """The output of a command that has to succeed."""
    result = attempt(*command, cwd=cwd, **environment)
    if result.returncode != 0:
        pytest.fail(f"{result.args} exited with {result.returncode}:\n{result.stdout}", False)
    return result.stdout


@contextmanager
def alone_in(directory):
    """Test processes that run side by side share build directories, and take turns in each."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "tests.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def configure(source, directory, *options):
    require("meson", "ninja")
    common = "-Dtests=true", "-Dlibdir=lib"
    with alone_in(directory):
        run("meson", "setup", "--reconfigure", directory, source, *common, *options, cwd=directory)
    return directory


@functools.cache
def configured(kind):
    return configure(ROOT, ROOT / "build" / f"tests-{kind}", *OPTIONS[kind])


def build(directory, target):
    """Brings a file of a build directory up to date, and gives its path."""
    with alone_in(directory):
        run("ninja", "-C", directory, target)
    return directory / target


class Installed(NamedTuple):
    """An installed librift, and the environment in which programs build against it and run."""

    prefix: Path
    environment: dict[str, str]


def install(prefix):
    require("pkg-config")
    directory = configured("release")
    with alone_in(directory):
        run("meson", "configure", directory, f"--prefix={prefix}")
        run("meson", "compile", "-C", directory, "rift")
        run("meson", "install", "-C", directory, "--no-rebuild")
    libraries = prefix / "lib"
    paths = {"PKG_CONFIG_PATH": libraries / "pkgconfig", "LD_LIBRARY_PATH": libraries}
    return Installed(prefix, {name: str(path) for name, path in paths.items()})


def bare_python(directory):
    """Makes a virtual environment with nothing in it. Gives its Python and its site-packages."""
    venv.create(directory, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": directory})
    return directory / "bin" / "python", Path(packages)
