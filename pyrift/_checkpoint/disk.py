"""Replaces a file atomically and durably."""

import errno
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
_UNSUPPORTED = {errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY, errno.ENOSYS}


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
    with _scratch_directory(target) as scratch:
        mode = _mode_for(target, scratch)
        draft = scratch / "draft"
        yield draft
        with opened(draft) as descriptor:
            with suppress(PermissionError), _where_supported():  # FAT and SMB may have no modes
                os.fchmod(descriptor, mode)
            _flush(descriptor)
        draft.replace(target)
        with opened(target.parent) as descriptor, _where_supported():
            os.fsync(descriptor)


def _mode_for(target: Path, scratch: Path) -> int:
    """The permissions of the file being replaced, or else what the umask gives a new file."""
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return scratch.stat().st_mode & 0o666
    if not stat.S_ISREG(mode):
        raise OSError("it is not a regular file")
    # A rename ignores the file's mode, and so does `access` for root.
    if not (mode & 0o222 and os.access(target, os.W_OK, effective_ids=True)):
        raise OSError("it is write-protected")
    return stat.S_IMODE(mode)


@contextmanager
def _where_supported() -> Iterator[None]:
    """Passes over a call that the file system does not have. Any other failure is raised."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _flush(descriptor: int) -> None:
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's cache
        with _where_supported():  # network shares lack it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


@contextmanager
def _scratch_directory(target: Path) -> Iterator[Path]:
    """An empty directory, held by one thread of one process at a time, and then removed.

    It is all one generator, so that Ctrl-C cannot leave the lock held but the save uncounted.
    """
    depth = _saves_interrupted.get()
    # The name is fixed so that the next save finds what a killed one left, and fits in 255 bytes.
    directory = target.parent / f".{target.name[:60]}.partial{depth or ''}"
    try:
        _saves_interrupted.set(depth + 1)
        while True:
            descriptor = _open_directory(directory)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                if _is_at(directory, descriptor):
                    try:
                        _empty(directory)
                        yield directory
                        return
                    finally:
                        with suppress(OSError):  # the next save tries again
                            _empty(directory)
                            directory.rmdir()
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile shares the lock
                os.close(descriptor)
    finally:
        _saves_interrupted.set(depth)


def _open_directory(directory: Path) -> int:
    while True:
        with suppress(FileExistsError):
            directory.mkdir()
        # Its last holder may remove the directory at any point until the lock is ours.
        with suppress(FileNotFoundError):
            return os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _is_at(directory: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), directory.stat())
    return False


def _empty(directory: Path) -> None:
    for leftover in directory.iterdir():
        leftover.unlink()
