"""One step over several handles and ranks: all of them write, or none does."""

from collections.abc import Callable, Sequence
from typing import Any

from pyrift._ffi.native import check, lib, new_struct
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.handle import Handle
from pyrift.torch._ranks.ranks import Ranks

# Replicas may differ by rounding. Gradients that are nothing but rounding noise may differ by more,
# so a difference also has to show in the whole norm. Both are shares of a squared norm.
_REPLICA_TOLERANCE, _NEGLIGIBLE_SHARE = 2**-6, 2**-14


class Phases:
    """Every rank goes through every round whatever fails, so that none waits for ever."""

    def __init__(self, handles: Sequence[Handle], ranks: Ranks) -> None:
        self._handles, self._ranks = handles, ranks
        self._agreed: Any = None  # the tally, from the verdict until all have written
        self._errors: list[Exception] = []
        self._copies = [
            (handle, weights)
            for handle in handles
            if any(map(any, weights := list(map(ranks.weights_of_copies, handle.parameters))))
        ]

    def agree(self, scale: float, is_vetoed: bool) -> None:
        """A veto counts as a gradient that is not finite."""
        tally = new_struct("rt_tally")
        tally.survey[lib.RT_TALLY_NONFINITE] = is_vetoed
        self._each(lambda h: lib.rt_adam_measure(h.pointer, h.gradients, h.count, scale, tally))
        counted, mean = _add_up_survey(self._ranks, tally, self._squares_of_copies())
        if _disagree(counted, mean, tally):
            self._errors.clear()
            raise InvalidArgumentError(
                "parameters on a smaller mesh than the others, or on none, are taken to be "
                "replicated, but their gradients differ between ranks. If each rank has its own, "
                "as with experts, pass the ranks as shard_group"
            )
        if tally.survey[lib.RT_TALLY_UNPROVED] > 0:
            self._each(lambda handle: lib.rt_adam_agree(handle.pointer, tally))
            tally.verdict = self._ranks.add_up(list(tally.verdict))
        self._agreed = tally

    def apply(self, stats: Any) -> None:
        """Writes if the ranks have agreed. Handles that have written refuse to do it again."""
        if self._agreed:
            self._each(lambda handle: lib.rt_adam_apply(handle.pointer, self._agreed, stats))
            self._agreed = None

    def raise_errors(self) -> None:
        """Raises the one that names the cause."""
        if self._errors:
            raise min(self._errors, key=lambda error: "another participant" in str(error))

    def forget(self) -> None:
        self._agreed = None
        self._errors.clear()  # a cycle through the traceback would keep the caller's tensors alive

    def _each(self, call: Callable[[Handle], int]) -> None:
        for handle in self._handles:
            try:
                check(call(handle))
            except Exception as error:
                self._errors.append(error)

    def _squares_of_copies(self) -> tuple[float, float]:
        counted = mean = 0.0
        for handle, weights in self._copies:
            for norm, (if_counted, in_mean) in zip(handle.norms(), weights, strict=True):
                counted += if_counted * norm * norm
                mean += in_mean * norm * norm
        return counted, mean


def _add_up_survey(ranks: Ranks, tally: Any, riders: tuple[float, float]) -> list[float]:
    """Two more numbers ride along in the same all-reduce. Returns their sums."""
    sums = ranks.add_up([*tally.survey, *riders])
    tally.survey = sums[: lib.RT_SURVEY_LENGTH]
    return sums[lib.RT_SURVEY_LENGTH :]


def _disagree(counted: float, mean: float, tally: Any) -> bool:
    """Whether the copy that counts is unlike the mean of all copies. False after other faults."""
    if tally.survey[lib.RT_TALLY_FAILED] or tally.survey[lib.RT_TALLY_NONFINITE]:
        return False
    whole = tally.survey[lib.RT_TALLY_SQUARES + 1]  # the squares of ordinary size
    return bool(abs(counted - mean) > max(_REPLICA_TOLERANCE * mean, _NEGLIGIBLE_SHARE * whole))


def abstain(ranks: Ranks, *, has_grad_scaler: bool) -> None:
    """Takes the part of a rank that cannot step, so that the others fail and do not wait."""
    if has_grad_scaler and ranks.add_up([0])[0]:  # the others skip this step
        return
    tally = new_struct("rt_tally")
    tally.survey[lib.RT_TALLY_FAILED] = 1
    _add_up_survey(ranks, tally, (0, 0))
    if tally.survey[lib.RT_TALLY_UNPROVED] > 0:
        ranks.add_up(list(tally.verdict))
