"""Saves are atomic and durable, whatever happens to the disk or the process."""

import errno
import fcntl
import os
import signal
import stat
import subprocess
import sys
import traceback
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import pyrift
from pyrift import CheckpointError
from tests.core.checkpoint_run import Run, snapshot_in

SAVE = """
import atexit, os, resource, signal, sys
import numpy as np
import pyrift

def save(size=1 << 18):
    pyrift.save_checkpoint(sys.argv[1], [np.ones(size), np.ones(size)])
"""
LIMIT_FILES = "resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))\n"


@pytest.fixture
def path(tmp_path):
    """Holds the checkpoint of Run(0)."""
    path = tmp_path / "run.riftckpt"
    Run(0).save(path)
    return path


def in_child(path, code):
    command = [sys.executable, "-c", SAVE + code, path]
    return subprocess.run(command, cwd=path.parent, capture_output=True, text=True, timeout=120)


def assert_only_the_old_file(path):
    assert snapshot_in(path) == Run(0).snapshot()
    assert list(path.parent.iterdir()) == [path]


def test_a_file_that_does_not_fit_loses_nothing(path):
    last_line = in_child(path, LIMIT_FILES + "save()").stderr.splitlines()[-1]
    assert "CheckpointError: cannot save" in last_line
    assert "File too large" in last_line
    assert_only_the_old_file(path)


def test_a_disk_that_is_full_at_the_flush_loses_nothing(path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pyrift._checkpoint.disk._flush", full)
    with pytest.raises(CheckpointError, match="No space left"):
        Run(1).save(path)
    assert_only_the_old_file(path)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        # The kernel kills it inside safetensors, which has a file of its own open.
        (
            LIMIT_FILES + "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
            "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)",
            signal.SIGXFSZ,
        ),
        ("os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)", signal.SIGKILL),
    ],
    ids=["writing", "renaming"],
)
def test_killed_saves_lose_nothing_and_do_not_pile_up(path, code, cause):
    for _ in range(2):
        assert in_child(path, code + "\nsave()").returncode == -cause
        assert snapshot_in(path) == Run(0).snapshot()
        assert len([file for file in path.parent.rglob("*") if file.is_file()]) == 2
    Run(0).save(path)
    assert_only_the_old_file(path)


def test_the_data_is_flushed_before_the_rename_and_the_directory_after(path, monkeypatch):
    events, replace = [], os.replace

    def record(descriptor):
        events.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr("pyrift._checkpoint.disk._flush", record)
    monkeypatch.setattr(os, "fsync", record)
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    Run(1).save(path)
    assert events == [path.stat().st_ino, "rename", path.parent.stat().st_ino]


def test_a_value_that_changes_in_mid_save_is_noticed(path, monkeypatch):
    run, save_file = Run(1), safetensors.numpy.save_file

    def racing(*arguments):
        run.weights["b"] += 1
        save_file(*arguments)

    monkeypatch.setattr(safetensors.numpy, "save_file", racing)
    with pytest.raises(CheckpointError, match=r"'model\.b' was changed while"):
        run.save(path)
    assert_only_the_old_file(path)


def test_a_traceback_keeps_no_view_of_freed_state(path):
    weights = {"w": np.ones(10, np.float32)}
    with pytest.raises(CheckpointError) as caught, pyrift.SGD(weights, momentum=0.5) as optimizer:
        optimizer.step({"w": np.full(10, 12345.0)})
        pyrift.save_checkpoint(path / "below a file", weights, optimizer)
    report = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    assert "momentum_buffer" not in "".join(report.format())


def test_threads_can_save_and_load_one_path(path):
    expected = [Run(seed).snapshot() for seed in range(4)]

    def save_and_load(seed):
        for _ in range(10):
            Run(seed).save(path)
            assert snapshot_in(path) in expected

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_and_load, range(4)))
    assert list(path.parent.iterdir()) == [path]


def test_a_save_beside_steps_sees_whole_steps(path):
    weights = [np.zeros(1 << 16) for _ in range(4)]
    optimizer = pyrift.SGD(weights, learning_rate=1)
    gradients = [np.full(1 << 16, -1.0)] * 4
    with ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(lambda: [optimizer.step(gradients) for _ in range(500)])
        for _ in range(5):
            pyrift.save_checkpoint(path, weights, optimizer)
            loaded = np.empty((4, 1 << 16))
            step = pyrift.load_checkpoint(path, list(loaded)).step
            assert (loaded == step).all()
        stepping.result()


def test_a_large_save_works_at_exit(path):
    assert in_child(path, "atexit.register(save, 1 << 21)").returncode == 0
    loaded = np.zeros((2, 1 << 21))
    pyrift.load_checkpoint(path, list(loaded))
    assert loaded.all()


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(path):
    path.unlink()
    umask = os.umask(0o027)
    try:
        Run(0).save(path)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o604)
    Run(1).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o604


@pytest.mark.parametrize("dangling", [False, True])
def test_a_link_is_followed(path, dangling):
    link = path.parent / "latest"
    link.symlink_to(path.name)
    if dangling:
        path.unlink()
    Run(1).save(link)
    assert link.is_symlink()
    assert snapshot_in(path) == snapshot_in(link) == Run(1).snapshot()


@pytest.mark.parametrize("name", ["bare", Path("x" * 255)], ids=["bare", "longest"])
def test_relative_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Run(1).save(name)
    assert snapshot_in(name) == Run(1).snapshot()


def test_only_a_regular_file_is_replaced(path):
    folder, pipe = path.parent / "folder", path.parent / "pipe"
    folder.mkdir()
    os.mkfifo(pipe)
    for target in folder, pipe:
        for call in Run(1).save, Run(1).load:
            with pytest.raises(CheckpointError, match="not a regular file"):
                call(target)
    with pytest.raises(CheckpointError, match="No such file or directory"):
        Run(1).save(folder / "missing" / "run.riftckpt")
    assert set(path.parent.rglob("*")) == {path, folder, pipe}
    assert pipe.is_fifo()


def test_a_signal_handler_can_save_in_the_middle_of_a_save(path):
    code = """
def save_and_exit(*_):
    os.fsync = fsync
    save(3)
    sys.exit(0)

signal.signal(signal.SIGTERM, save_and_exit)
signal.alarm(60)
fsync, os.fsync = os.fsync, lambda _: signal.raise_signal(signal.SIGTERM)
save()
"""
    assert in_child(path, code).returncode == 0
    restored = [np.zeros(3), np.zeros(3)]
    pyrift.load_checkpoint(path, restored)
    assert np.all(restored)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("through_a_link", [False, True])
def test_a_write_protected_file_is_not_replaced_even_by_root(
    path, through_a_link, tmp_path_factory
):
    link = tmp_path_factory.mktemp("links") / "link"
    link.symlink_to(path)
    path.chmod(0o444)
    with pytest.raises(CheckpointError, match="write-protected"):
        Run(1).save(link if through_a_link else path)
    assert_only_the_old_file(path)


def test_a_file_that_only_others_may_write_is_not_replaced(path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_, **__: False)
    with pytest.raises(CheckpointError, match="write-protected"):
        Run(1).save(path)
    assert_only_the_old_file(path)


@pytest.mark.parametrize("name", ["new/", "new/.", "new//", "run.riftckpt/", "new/../new/.."])
def test_a_path_that_names_a_directory_is_refused(path, name):
    for call in Run(1).save, Run(1).load:
        with pytest.raises(CheckpointError, match="names a directory"):
            call(f"{path.parent}/{name}")
    assert_only_the_old_file(path)


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


@pytest.fixture
def on_a_mac(monkeypatch):
    monkeypatch.setattr("pyrift._checkpoint.disk.sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)


def test_a_share_without_full_flushes_or_modes_is_flushed_as_it_can_be(path, on_a_mac, monkeypatch):
    flushed = []

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(errno.EINVAL)()
        flushed.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOTSUP))
    monkeypatch.setattr(os, "fchmod", failing(errno.ENOTSUP))
    monkeypatch.setattr(os, "fsync", fsync)
    Run(1).save(path)
    assert flushed == [path.stat().st_ino]
    assert snapshot_in(path) == Run(1).snapshot()


def test_a_full_flush_that_fails_loses_nothing(path, on_a_mac, monkeypatch):
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.EIO))
    with pytest.raises(CheckpointError, match="Input/output error"):
        Run(1).save(path)
    assert_only_the_old_file(path)
