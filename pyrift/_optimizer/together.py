"""Several optimizers as one: a shared norm, and a step that all take or none does."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import compress
from operator import methodcaller
from typing import Any, TypeVar

from pyrift._arrays.views import HOST
from pyrift._ffi.native import check, ffi, lib, new_struct, number
from pyrift._optimizer.binding import Binding, step_and_finish
from pyrift._optimizer.optimizer import Optimizer
from pyrift._optimizer.stats import StepStats, stats_of
from pyrift.errors import InvalidArgumentError

T = TypeVar("T")
_take, _release = methodcaller("__enter__"), methodcaller("release")


def step_together(
    optimizers: Iterable[Optimizer],
    gradients: Sequence[Any] | None = None,
    *,
    gradient_scale: float = 1.0,
) -> StepStats:
    """Steps several optimizers with one norm and one verdict: all of them write, or none does.

    They must share no arrays, and agree on `maximum_gradient_norm`, `spike_factor`,
    `max_consecutive_skips`, `on_nonfinite` and `validation`. `gradients` holds, for each optimizer,
    what its `step` takes; without it the bound ones are used. The result's `step` is the first's.

    >>> import numpy as np, pyrift
    >>> a, b = np.zeros(1), np.zeros(1)
    >>> pair = [pyrift.SGD([w], learning_rate=1, maximum_gradient_norm=1) for w in (a, b)]
    >>> step_together(pair, [[np.array([3.0])], [np.array([4.0])]]).gradient_norm, a, b
    (5.0, array([-0.6]), array([-0.8]))
    """
    scale = number("gradient_scale", gradient_scale)
    members = members_of(optimizers, Optimizer)
    given = one_for_each(members, gradients, "gradients")
    if gradients is not None and any(each is None for each in given):
        raise InvalidArgumentError("pass gradients for every optimizer, or for none")
    return with_locks(members, lambda: _step(members, given, scale))


def _step(members: list[Optimizer], given: list[Any], scale: float) -> StepStats:
    bindings = [member._refreshed() for member in members]
    handles = [member._handle for member in members]
    passed = list(map(Binding.read_passed, bindings, given))
    rows = b"".join(ffi.buffer(each.table) for each in passed if each)
    table = ffi.from_buffer("rt_array[]", rows) if rows else ffi.NULL
    stats = new_struct("rt_step_stats")
    arguments = handles, len(handles), table, len(table) if rows else 0, scale, stats

    def step() -> None:
        with ExitStack() as streams:
            for member, binding, each in zip(members, bindings, passed, strict=True):
                if binding.device is not HOST:
                    ordered = member._ordered(binding, each.libraries if each else ())
                    member._call(lib.rt_adam_set_stream, streams.enter_context(ordered))
            check(lib.rt_adam_step_together(*arguments))

    def finish() -> None:
        for binding, each in zip(bindings, passed, strict=True):
            binding.finish_step(each, stats)

    step_and_finish(step, stats, finish)
    return stats_of(stats)


def members_of(optimizers: Iterable[T], kind: type[T]) -> list[T]:
    members = list(optimizers) if isinstance(optimizers, Iterable) else []
    if not members or not all(isinstance(member, kind) for member in members):
        raise InvalidArgumentError(f"optimizers must be a list of {kind.__module__}'s optimizers")
    if len(set(map(id, members))) < len(members):
        raise InvalidArgumentError("an optimizer is listed twice")
    return members


def one_for_each(members: list[Any], given: Sequence[Any] | None, what: str) -> list[Any]:
    if given is None:
        return [None] * len(members)
    if not isinstance(given, list | tuple) or len(given) != len(members):
        raise InvalidArgumentError(
            f"{what} must be a list with an entry for each of the {len(members)} optimizers"
        )
    return list(given)


def with_locks(members: list[Any], action: Callable[[], T]) -> T:
    """Calls `action` with every member's lock held.

    All threads take the locks in one order, so none waits for another that waits for it.
    """
    locks = [member._lock for member in sorted(members, key=id)]
    taken: list[object] = []
    # Python runs signal handlers only between its own instructions. Taking and counting the locks
    # is one call into C, and so is releasing them, so Ctrl-C cannot leave one held.
    releases = map(_release, compress(locks, taken))
    try:
        taken.extend(map(_take, locks))
        return action()
    finally:
        list(releases)
