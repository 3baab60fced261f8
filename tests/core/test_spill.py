"""State in a mapped file: its directory, its process, and the memory that it saves."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyrift
from pyrift import InvalidArgumentError
from tests.support.programs import python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's accounting")


def mapped_files(directory):
    return Path("/proc/self/maps").read_text().count(str(directory))


@pytest.mark.parametrize("rule", [pyrift.Adam, pyrift.SGD])
def test_a_place_that_is_no_directory_is_refused(rule, tmp_path):
    (tmp_path / "file").touch()
    for place in (tmp_path / "missing", str(tmp_path / "file"), "", "x" * 5000, "a\0b", 3, b"."):
        with pytest.raises(InvalidArgumentError, match="state_spill"):
            rule([np.ones(3)], state_spill=place)


def test_a_directory_that_is_too_small_is_refused(tmp_path):
    script = f"""
        import resource, signal, numpy as np, pyrift
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        pyrift.Adam([np.ones(2**10)], state_spill={str(tmp_path)!r})
        try:
            pyrift.Adam([np.ones(2**17)], state_spill={str(tmp_path)!r})
        except pyrift.InvalidArgumentError as error:
            print(error)
    """
    assert "state_spill cannot hold 2097216 bytes" in python("-c", script)
    assert not list(tmp_path.iterdir())


def test_more_than_the_disk_has_is_refused_without_filling_it(tmp_path):
    native, size = pyrift._ffi.native, 2 * shutil.disk_usage(tmp_path).total
    with pytest.raises(InvalidArgumentError, match="No space left"):
        native.query("void*", native.lib.rt_spill_allocate, (0, 0), os.fsencode(tmp_path), size)


def test_a_relative_directory_is_fixed_at_construction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("host").mkdir()
    for place in ("./host", Path("host")):
        assert pyrift.Adam([np.ones(3)], state_spill=place).state_spill == str(tmp_path / "host")


@on_linux
def test_closing_lets_go_of_the_file_and_so_does_a_save(tmp_path):
    weights = [np.ones((300, 300), order="F")]
    with pyrift.Adam(weights, state_spill=tmp_path) as optimizer:
        pyrift.save_checkpoint(tmp_path / "run", weights, optimizer)
        optimizer.load_state(optimizer.state())
        assert mapped_files(tmp_path) == 1
    assert mapped_files(tmp_path) == 0


def test_a_kill_leaves_no_file(tmp_path):
    script = (
        "import os, sys, numpy as np, pyrift;"
        "optimizer = pyrift.Adam([np.ones(10**5)], state_spill=sys.argv[1]);"
        "optimizer.step([np.ones(10**5)]); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_a_forked_child_cannot_change_its_parents_state(tmp_path):
    script = f"""
        import os, numpy as np, pyrift
        optimizer = pyrift.Adam([np.ones(5)], state_spill={str(tmp_path)!r})
        zeros = optimizer.state()
        optimizer.step([np.ones(5)])
        before = optimizer.state()
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            np.testing.assert_equal(optimizer.state(), before)
            assert optimizer.step([np.ones(5)]).step == 2
        else:
            for call, argument in (optimizer.step, [np.ones(5)]), (optimizer.load_state, zeros):
                try:
                    call(argument)
                except pyrift.InvalidArgumentError as error:
                    print(error)
            optimizer.close()
    """
    assert python("-c", script).count("a forked child cannot change") == 2


@on_linux
@pytest.mark.parametrize("order", "CF")
def test_state_beyond_a_cap_on_private_memory_trains_saves_and_loads(tmp_path, order):
    """The cap leaves room for half of the state: for a copy of the values, but not of the slots."""
    script = f"""
        import os, re, resource, zlib, numpy as np, pyrift
        os.chdir({str(tmp_path)!r})
        pyrift.set_thread_count(1)
        rng = np.random.default_rng(0)
        value, gradient = (rng.random((2000, 2000), np.float32) for _ in range(2))
        if {order!r} == "F":
            value, gradient = value.T, gradient.T
        start = value.copy("K")

        def run(**options):
            value[...] = start
            with pyrift.Adam([value], amsgrad=True, **options) as optimizer:
                optimizer.step([gradient])
                pyrift.save_checkpoint("run", [value], optimizer)
            value[...] = 0
            with pyrift.Adam([value], amsgrad=True, **options) as optimizer:
                pyrift.load_checkpoint("run", [value], optimizer)
                optimizer.step([gradient], gradient_scale=1e-4)
            print(zlib.crc32(value.ravel("K")))

        run()
        used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
        resource.setrlimit(resource.RLIMIT_DATA, (used + 3 * value.nbytes // 2, -1))
        run(state_spill=".")
        try:
            run()
        except MemoryError:
            print("capped")
    """
    # A fixed threshold keeps malloc from holding on to the first run's memory.
    unspilled, spilled, last = python("-c", script, MALLOC_MMAP_THRESHOLD_="65536").split()
    assert (spilled, last) == (unspilled, "capped")
