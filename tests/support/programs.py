"""Runs Python programs, the examples and the docs' snippets in processes of their own."""

import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

from tests.support.builds import ROOT, attempt

# A fatal message must get out before the process ends, so file descriptors are not captured.
PYTEST = sys.executable, "-m", "pytest", "-q", "--capture=sys", "-p", "no:cacheprovider"

# The environment of a process that is one of several ranks on this machine's CPU.
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


DIGITS = ROOT / "examples" / "digits.py"

# Runs a script, and sends it SIGKILL as it makes its nth call of a function.
KILL_AT_CALL = """
import itertools, os, pkgutil, runpy, signal, sys

_, target, fatal, *sys.argv = sys.argv
owner_name, _, name = target.rpartition(".")
owner = pkgutil.resolve_name(owner_name)
function, calls = getattr(owner, name), itertools.count(1)

def counted(*arguments, **keywords):
    if next(calls) == int(fatal):
        os.kill(os.getpid(), signal.SIGKILL)
    return function(*arguments, **keywords)

setattr(owner, name, counted)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def python(*arguments, under=(), **environment):
    done = subprocess.run(
        [*under, sys.executable, *map(textwrap.dedent, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def on_two_ranks(module, folder):
    return on_ranks(2, module, folder)


def on_ranks(count, module, folder):
    """The outputs of some processes that run a module, each given its rank and a shared folder."""

    def play(rank):
        return attempt(sys.executable, "-m", module, rank, folder, **LOOPBACK).stdout

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(play, range(count)))


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def accuracy(result):
    return float(re.search(r"held-out digits: ([\d.]+)%", result.stdout)[1])
