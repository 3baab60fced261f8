"""One step over several handles and ranks: all of them write, or none does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pyrift._ffi.native import check, lib, new_struct
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.handle import Handle
from pyrift.torch._optimizer.notices import blames_another
from pyrift.torch._ranks.exchange import Exchange
from pyrift.torch._ranks.ranks import Ranks

# Replicas may differ by rounding. Gradients that are nothing but rounding noise may differ by more,
# so a difference also has to show in the whole norm. Both are shares of a squared norm.
_REPLICA_TOLERANCE, _NEGLIGIBLE_SHARE = 2**-6, 2**-14
# DistributedDataParallel's ranks have the same bits, but CPUs may differ in how they sum them.
_COPY_TOLERANCE = 2**-18


class Phases:
    """Every rank goes through every round whatever fails, so that none waits for ever."""

    def __init__(
        self, handles: Sequence[Handle], ranks: Ranks, exchanges: Sequence[Exchange]
    ) -> None:
        self._handles, self._ranks, self._exchanges = handles, ranks, exchanges
        self._agreed: Any = None  # the tally, from the verdict until all have written
        self._errors: list[BaseException] = []
        self._copies = [
            (handle, weights)
            for handle in handles
            if any(map(any, weights := list(map(ranks.weights_of_copies, handle.parameters))))
        ]

    def agree(self, scale: float, is_vetoed: bool) -> None:
        """A veto counts as a gradient that is not finite."""
        tally = new_struct("rt_tally")
        tally.survey[lib.RT_TALLY_NONFINITE] = is_vetoed
        for h in self._handles:
            measure = partial(_call, lib.rt_adam_measure, h.pointer, h.gradients, h.count)
            self._attempt(tally.survey, partial(measure, scale, tally))
        checksum = sum(exchange.checksum for exchange in self._exchanges)
        riders = _add_up_survey(self._ranks, tally, (*self._squares_of_copies(), checksum))
        if not (tally.survey[lib.RT_TALLY_FAILED] or tally.survey[lib.RT_TALLY_NONFINITE]):
            self._check_ranks_are_alike(tally, *riders)
            for exchange in self._exchanges:
                exchange.run(tally, partial(self._attempt, tally.verdict))
        if tally.survey[lib.RT_TALLY_UNPROVED] > 0:
            for h in self._handles:
                self._attempt(tally.verdict, partial(_call, lib.rt_adam_agree, h.pointer, tally))
            tally.verdict = self._ranks.add_up(list(tally.verdict))
        self._agreed = tally

    def apply(self, stats: Any) -> None:
        """Writes if the ranks have agreed. Handles that have written refuse to do it again."""
        if self._agreed:
            for handle in self._handles:
                try:
                    check(lib.rt_adam_apply(handle.pointer, self._agreed, stats))
                except Exception as error:
                    self._errors.append(error)
            self._agreed = None

    def raise_errors(self) -> None:
        """Raises an interrupt, or else the one that names the cause."""
        if errors := self._errors:
            raise min(errors, key=lambda e: (isinstance(e, Exception), blames_another(str(e))))

    def forget(self) -> None:
        self._agreed = None
        self._errors.clear()  # a cycle through the traceback would keep the caller's tensors alive

    def _attempt(self, counts: Any, action: Callable[[], object]) -> None:
        """Counts a failure, or Ctrl-C, and keeps it until the other ranks have heard."""
        try:
            action()
        except BaseException as error:
            counts[lib.RT_TALLY_FAILED] += 1
            self._errors.append(error)

    def _check_ranks_are_alike(
        self, tally: Any, counted: float, mean: float, checksum: float
    ) -> None:
        """Compares the copy that counts with the mean of all copies. Every rank raises, or none."""
        whole = tally.survey[lib.RT_TALLY_SQUARES + 1]  # the squares of ordinary size
        if checksum:
            raise InvalidArgumentError(
                "Muon's ranks must have gradients for the same parameters, in the same layouts"
            )
        if self._ranks.replicas and abs(counted - mean) > _COPY_TOLERANCE * mean:
            raise InvalidArgumentError(
                "the ranks of DistributedDataParallel share Muon's work, but their gradients "
                "differ. For steps of each rank's own, pass the wrapper's .module as the model"
            )
        if abs(counted - mean) > max(_REPLICA_TOLERANCE * mean, _NEGLIGIBLE_SHARE * whole):
            raise InvalidArgumentError(
                "parameters on a smaller mesh than the others, or on none, are taken to be "
                "replicated, but their gradients differ between ranks. If each rank has its own, "
                "as with experts, pass the ranks as shard_group"
            )

    def _squares_of_copies(self) -> tuple[float, float]:
        counted = mean = 0.0
        for handle, weights in self._copies:
            for norm, (if_counted, in_mean) in zip(handle.norms(), weights, strict=True):
                counted += if_counted * norm * norm
                mean += in_mean * norm * norm
        return counted, mean


def _call(function: Callable[..., int], *arguments: Any) -> None:
    check(function(*arguments))


def _add_up_survey(ranks: Ranks, tally: Any, riders: tuple[float, float, float]) -> list[float]:
    """Three more numbers ride along in the same all-reduce. Returns their sums."""
    sums = ranks.add_up([*tally.survey, *riders])
    tally.survey = sums[: lib.RT_SURVEY_LENGTH]
    return sums[lib.RT_SURVEY_LENGTH :]


def abstain(ranks: Ranks, *, has_grad_scaler: bool) -> None:
    """Takes the part of a rank that cannot step, so that the others fail and do not wait."""
    if has_grad_scaler and ranks.add_up([0])[0]:  # the others skip this step
        return
    tally = new_struct("rt_tally")
    tally.survey[lib.RT_TALLY_FAILED] = 1
    _add_up_survey(ranks, tally, (0, 0, 0))
    if tally.survey[lib.RT_TALLY_UNPROVED] > 0:
        ranks.add_up(list(tally.verdict))
