"""Keeps a forked child from waiting for a lock whose thread stayed behind in the parent."""

import os
import weakref
from typing import Any, NoReturn

from pyrift.errors import InvalidArgumentError

_owners: weakref.WeakSet[Any] = weakref.WeakSet()


class Abandoned:
    """Takes the place of such a lock. What it guarded may be half changed."""

    def __enter__(self) -> NoReturn:
        raise InvalidArgumentError("another thread was using it when this process was forked")

    def __exit__(self, *_: object) -> None:
        pass


def watch_lock_of(owner: Any) -> None:
    """`owner._lock` is an RLock, which it takes only in `with` statements."""
    _owners.add(owner)


def _abandon_held_locks() -> None:
    for owner in list(_owners):
        if owner._lock.acquire(blocking=False):
            owner._lock.release()
        else:
            owner._lock = Abandoned()
            _owners.remove(owner)


os.register_at_fork(after_in_child=_abandon_held_locks)
