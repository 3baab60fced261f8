"""Replaces a file atomically and durably."""

import fcntl
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

# A signal handler may save in the middle of a save, and must not wait for that one's lock.
_saves_interrupted = ContextVar("saves_interrupted", default=0)


@contextmanager
def opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not hang the call
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the name of a draft to write, which takes the place of `path` if the block succeeds."""
    target = Path(os.path.realpath(path))  # a link keeps pointing at the checkpoint
    # The draft gets a directory, since safetensors adds a randomly named file beside it.
    with _scratch_name(target) as name, _scratch_directory(name) as scratch:
        mode = _mode_for(target, scratch)
        draft = scratch / "draft"
        yield draft
        with opened(draft) as descriptor:
            with suppress(PermissionError):  # FAT and some network shares have no modes
                os.fchmod(descriptor, mode)
            _flush(descriptor)
        draft.replace(target)
        with opened(target.parent) as descriptor:
            os.fsync(descriptor)


def _mode_for(target: Path, scratch: Path) -> int:
    """The permissions of the file being replaced, or else what the umask gives a new file."""
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return scratch.stat().st_mode & 0o666
    if not stat.S_ISREG(mode):
        raise OSError("it is not a regular file")
    return stat.S_IMODE(mode)


def _flush(descriptor: int) -> None:
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's cache
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


@contextmanager
def _scratch_name(target: Path) -> Iterator[Path]:
    """Fixed, so that the next save finds what a killed one left, and cut to fit in 255 bytes."""
    depth = _saves_interrupted.get()
    try:
        _saves_interrupted.set(depth + 1)
        yield target.parent / f".{target.name[:60]}.partial{depth or ''}"
    finally:
        _saves_interrupted.set(depth)


@contextmanager
def _scratch_directory(directory: Path) -> Iterator[Path]:
    """An empty directory, held by one thread of one process at a time, and then removed."""
    descriptor = _claim(directory)
    try:
        _empty(directory)
        yield directory
    finally:
        with suppress(OSError):  # the next save tries again
            _empty(directory)
            directory.rmdir()
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile shares the lock
        os.close(descriptor)


def _claim(directory: Path) -> int:
    while True:
        with suppress(FileExistsError):
            directory.mkdir()
        # Its last holder may remove the directory at any point until the lock is ours.
        with suppress(FileNotFoundError):
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                if os.path.samestat(os.fstat(descriptor), directory.stat()):
                    return os.dup(descriptor)
            finally:
                os.close(descriptor)


def _empty(directory: Path) -> None:
    for leftover in directory.iterdir():
        leftover.unlink()
