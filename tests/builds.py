"""Meson builds for the tests. Those of the repository itself are kept under build/."""

import functools
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Finds meson and ninja in an environment that was never activated.
_PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])

OPTIONS = {
    "release": ["-Dcuda=disabled"],
    "sanitized": ["-Dcuda=disabled", "-Db_sanitize=address,undefined", "-Dbuildtype=debug"],
    "cuda": ["-Dgpu_architectures=90", "-Doptimization=0"],
}


def require(*tools):
    for tool in tools:
        if not shutil.which(tool, path=_PATH):
            pytest.skip(f"needs {tool}")


def attempt(*command, **environment):
    """Runs a command in the repository's root, with stderr joined to stdout."""
    return subprocess.run(
        list(map(str, command)),
        cwd=ROOT,
        env={**os.environ, "PATH": _PATH, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=900,
        check=False,
    )


def run(*command, **environment):
    """The output of a command that has to succeed."""
    result = attempt(*command, **environment)
    if result.returncode != 0:
        pytest.fail(f"{result.args} exited with {result.returncode}:\n{result.stdout}", False)
    return result.stdout


def configure(source, directory, *options):
    require("meson", "ninja")
    common = "-Dtests=true", "-Dlibdir=lib"
    run("meson", "setup", "--reconfigure", directory, source, *common, *options)
    return directory


@functools.cache
def configured(kind):
    return configure(ROOT, ROOT / "build" / f"tests-{kind}", *OPTIONS[kind])


def build(directory, target):
    """Brings a file of a build directory up to date, and gives its path."""
    run("ninja", "-C", directory, target)
    return directory / target
