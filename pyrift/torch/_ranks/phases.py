"""One step over several handles and ranks: all of them write, or none does."""

from collections.abc import Sequence
from typing import Any

from pyrift._ffi.native import check, lib, new_struct
from pyrift.torch._optimizer.handle import Handle
from pyrift.torch._ranks.ranks import Ranks


def step_together(handles: Sequence[Handle], ranks: Ranks, stats: Any) -> None:
    """Goes through every round whatever fails, and then raises the most telling error."""
    tally = new_struct("rt_tally")
    errors: list[Exception] = []

    def note(status: int) -> None:
        try:
            check(status)
        except Exception as error:
            errors.append(error)

    for handle in handles:
        note(lib.rt_adam_measure(handle.pointer, handle.gradients, handle.count, 1, tally))
    ranks.add_up(tally.survey)
    if tally.survey[lib.RT_TALLY_UNPROVED] > 0:
        for handle in handles:
            note(lib.rt_adam_agree(handle.pointer, tally))
        ranks.add_up(tally.verdict)
    try:
        for handle in handles:
            note(lib.rt_adam_apply(handle.pointer, tally, stats))
    except BaseException:  # Ctrl-C must not part them; those that have written refuse
        for handle in handles:
            lib.rt_adam_apply(handle.pointer, tally, stats)
        raise
    try:
        if errors:
            raise min(errors, key=lambda error: str(error).startswith("another participant"))
    finally:
        errors.clear()  # a cycle through the traceback would keep the caller's tensors alive


def abstain(ranks: Ranks) -> None:
    """Takes the part of a rank that cannot step, so that the others fail and do not wait."""
    tally = new_struct("rt_tally")
    tally.survey[lib.RT_TALLY_FAILED] = 1
    ranks.add_up(tally.survey)
    if tally.survey[lib.RT_TALLY_UNPROVED] > 0:
        ranks.add_up(tally.verdict)
