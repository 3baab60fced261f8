"""Keeps Ctrl-C from leaving a change half made.

Python runs a signal handler between any two calls, so its exception can arrive after librift has
written and before the Python side has caught up. Blocking signals would cost a system call per
step. The interrupted change is finished instead, and the exception is raised after that.
"""

from collections.abc import Callable

from pyrift.errors import RiftError


def carry_through(change: Callable[[], object], finish: Callable[[], object] | None = None) -> None:
    """Calls `change`. If that is interrupted, calls `finish` and then raises the interrupt.

    `finish` must leave things whole from any point in `change` or in itself, even one at which
    nothing has been written yet. By default it is `change` again. A RiftError is no interrupt:
    the call that raised it has changed nothing. A MemoryError says the same to the caller, so it is
    not raised if `change` succeeds the second time.
    """
    try:
        change()
    except RiftError:
        raise
    except BaseException as error:  # a signal handler can raise anything
        while True:
            try:
                (finish or change)()
            except KeyboardInterrupt:  # an impatient second Ctrl-C
                continue
            break
        if finish or not isinstance(error, MemoryError):
            raise
