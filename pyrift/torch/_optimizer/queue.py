"""The steps of a plan with `capturable=True`, which the GPU decides while the host goes on."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyrift._arrays.reader import are_identical
from pyrift._arrays.views import ABSENT, Row
from pyrift._ffi.interrupts import carry_through
from pyrift._ffi.native import check, decode, ffi, lib, new_struct, query
from pyrift._optimizer.stats import stats_of
from pyrift.errors import InvalidArgumentError, RiftError
from pyrift.torch._optimizer import notices
from pyrift.torch._optimizer.binding import Binding
from pyrift.torch._optimizer.handle import Handle, norms_by_name
from pyrift.torch._optimizer.history import History
from pyrift.torch._ranks.ranks import Ranks
from pyrift.torch._tensors import is_capturing, row_of

if TYPE_CHECKING:
    from pyrift.torch._optimizer.plan import Plan

_SURVEY, _VERDICT = slice(lib.RT_SURVEY_LENGTH), slice(lib.RT_SURVEY_LENGTH, None)


def queue_for(
    plan: "Plan",
    histories: Sequence[History],
    notices: list[str],
    find_obstacle: Callable[[], str | None],
) -> "Queue | None":
    """None unless the plan is capturable and on a GPU.

    `find_obstacle` names anything that has to know at once if a step was skipped. That is refused.
    """
    handles = plan.handles
    if not any(each.is_capturable and each.gpu for each in handles):
        return None
    bindings = [part for part in plan.parts if isinstance(part, Binding)]
    obstacle: str | None
    if len(bindings) < len(plan.parts) or not all(each.is_capturable for each in handles):
        obstacle = "an optimizer that is not capturable, or not pyrift's"
    elif len({each.gpu for each in handles}) > 1:
        obstacle = "parameters on more than one device"
    else:
        obstacle = find_obstacle()
    if obstacle:
        raise InvalidArgumentError(f"capturable=True cannot be used with {obstacle}")
    return Queue(plan, bindings, histories, notices)


class Queue:
    """Queues a plan's steps, and later enters what the GPU reports of them in the `histories`.

    The first history gets everything. The others, which belong to the optimizers inside a
    `Guarded`, get only the step count and the stats. Warnings are added to `notices`.
    """

    def __init__(
        self, plan: "Plan", parts: list[Binding], histories: Sequence[History], notices: list[str]
    ) -> None:
        self._parts, self._histories, self._notices = parts, histories, notices
        self._handles, self._ranks, self._names = plan.handles, plan.ranks, plan.names
        self._requests = [new_struct("rt_queued_step", gradient_scale=1) for _ in self._handles]
        self._is_one_call = len(self._handles) == 1 and not self._ranks.groups
        self._news = new_struct("rt_step_news")
        # The GPU steps this handle last, so once it has reported an event, all the others have.
        self._last = self._handles[-1]
        self._failures: dict[Handle, RiftError] = {}  # heard of, and not yet raised
        self._captured_rates: list[Tensor | None] = []  # a graph reads their memory
        self._is_started = False
        self.device = self._handles[0].members[0].device

    def start(self) -> None:
        """From now on the steps are queued."""
        # librift has counted the skips since the plan was made, and the history all of them.
        news, history = self._poll(self._last), self._histories[0]
        self._skips_heard = self._skips_entered = news.skipped_step_count
        self._spikes_heard, self._is_started = history.guard.spike_count, True
        for part in self._parts:
            part.start_queueing()
        for each in self._histories:
            each.queue = weakref.ref(self)

    def _follow_stream(self) -> None:
        """Comes before any change to a handle, which librift may send to the GPU on its stream."""
        for handle in self._handles:
            handle.follow_stream()

    def begin_step(self) -> None:
        self._follow_stream()
        self._check_rates_are_as_captured()
        if is_capturing():
            for part in self._parts:
                part.check_can_be_captured()

    def _rates(self) -> list[Tensor | None]:
        return [rate for part in self._parts for rate in part.rates_on_gpu()]

    def _check_rates_are_as_captured(self) -> None:
        history = self._histories[0]
        if history.has_graph and not are_identical(self._rates(), self._captured_rates):
            history.check_no_graph("an lr that is assigned, and not written into its tensor")

    def _ask(self, handle: Handle, function: Any, answer: Any) -> Any:
        """Fills in `answer`. The first call after a failed step raises instead, so it is repeated.

        The error is kept for `_raise_failure`.
        """
        try:
            check(function(handle.pointer, answer))
        except RiftError as error:
            check(function(handle.pointer, answer))
            self._failures[handle] = error.with_traceback(None)
        return answer

    def _poll(self, handle: Handle) -> Any:
        return self._ask(handle, lib.rt_adam_poll, self._news)

    def _listen(self) -> None:
        """Takes in the skips, spikes and failures that the GPU has reported, without waiting."""
        news = self._poll(self._last)
        skips, spikes = news.skipped_step_count, news.spike_count
        if spikes > self._spikes_heard:
            heard, self._spikes_heard = self._spikes_heard, spikes
            if notices.is_due(heard, spikes):
                facts = news.spike_step, news.spike_gradient_norm, news.spike_clip_scale
                self._notices.append(notices.of_spike(spikes, *facts, self._norms("spike_norms")))
        if skips > self._skips_heard:
            earlier = self._histories[0].skipped_step_count - self._skips_entered
            heard, self._skips_heard = self._skips_heard, skips
            if notices.is_due(earlier + heard, earlier + skips):
                self._notices.append(notices.of_skip(earlier + skips, self._explain_skip()))

    def _raise_failure(self) -> None:
        """All handles fail together. The error is that of the one with the cause."""
        if self._last in self._failures:
            for handle in self._handles:
                self._poll(handle)
            by_text = {str(error): error for error in self._failures.values()}
            self._failures.clear()
            raise by_text.pop(notices.most_telling(by_text))

    def _norms(self, kind: str) -> dict[str, float]:
        def reported(handle: Handle) -> list[float]:
            return list(ffi.unpack(getattr(self._poll(handle), kind), handle.count))

        return norms_by_name(self._handles, reported, self._names)

    def _explain_skip(self) -> str:
        texts = [decode(self._poll(handle).skip_text) for handle in self._handles]
        return notices.about_whole_model(notices.most_telling(texts), self._norms("skip_norms"))

    def step(self, scale: Tensor | None, veto: object) -> None:
        """`scale` and `veto` are GradScaler's, which gives the number 0 if there is no gradient.

        If an earlier step has failed, this raises and the step is left out.
        """
        try:
            if is_capturing():
                self._captured_rates = self._rates()
                for history in self._histories:
                    history.has_graph = True
            else:
                self._raise_failure_with_veto(scale)
            self._queue(scale, veto)
        finally:
            for part in self._parts:
                part.release()

    def _raise_failure_with_veto(self, scale: Tensor | None) -> None:
        """Raises if an earlier step has failed.

        Other ranks may not know that yet, and go on with this step. So a vetoed one is queued, to
        keep the ranks' all-reduces paired.
        """
        try:
            self._listen()
            self._raise_failure()
        except RiftError:
            if self._ranks.groups:
                self._queue(scale, torch.ones((), device=self.device))
            raise

    def _queue(self, scale: Tensor | None, veto: object) -> None:
        numbers = [_on(self.device, each) for each in (scale, veto)]
        requests = iter(self._requests)
        for part in self._parts:
            for handle, request in zip(part.handles, requests, strict=False):
                request.gradients, request.count = handle.gradients, handle.count
                request.learning_rate_scales = part.rates_for(handle)
                request.loss_scale, request.veto = map(_row_of, numbers)
            part.before_queueing()
        # After Ctrl-C this may commit a step that was never queued. That does no harm, since the
        # counts come from the GPU.
        carry_through(self._queue_and_commit, self._commit)

    def _queue_and_commit(self) -> None:
        if self._is_one_call:
            check(lib.rt_adam_queue_step(self._handles[0].pointer, self._requests[0]))
        else:
            self._queue_phases()
        self._commit()

    def _commit(self) -> None:
        for part in self._parts:
            part.commit_queued()

    def _queue_phases(self) -> None:
        tally = _new_tally(self.device)
        try:
            self._queue_phase(lib.RT_QUEUE_MEASURE, tally)
        except BaseException:
            _sum_as_failed(self._ranks, tally)
            raise
        self._ranks.add_up_in_place(tally[_SURVEY])
        self._queue_phase(lib.RT_QUEUE_AGREE, tally)
        self._ranks.add_up_in_place(tally[_VERDICT])

        def apply() -> None:
            for handle, request in zip(self._handles, self._requests, strict=True):
                request.phase = lib.RT_QUEUE_APPLY
                status = lib.rt_adam_queue_step(handle.pointer, request)
                if status != lib.RT_ERROR_INVALID_ARGUMENT:  # it was applied before a Ctrl-C
                    check(status)

        carry_through(apply)

    def _queue_phase(self, phase: int, tally: Tensor) -> None:
        for handle, request in zip(self._handles, self._requests, strict=True):
            request.phase, request.tally = phase, ffi.cast("double*", tally.data_ptr())
            check(lib.rt_adam_queue_step(handle.pointer, request))

    def catch_up(self) -> None:
        """Waits for the GPU, and enters its counts and stats in the history."""
        self._follow_stream()
        history = self._histories[0]
        stats = stats_of(self._ask(self._last, lib.rt_adam_last_step, new_struct("rt_step_stats")))
        self._listen()
        check(lib.rt_adam_get_guard(self._last.pointer, history.guard))
        steps, skips = (
            query("int64_t", lib.rt_adam_step_count, self._last.pointer),
            self._skips_heard,
        )
        if (steps, skips) != (history.step_count, self._skips_entered):
            for each in self._histories:
                each.step_count, each.last_step = steps, stats
            history.skipped_step_count += skips - self._skips_entered
            self._skips_entered = skips

    def read_last_step(self) -> None:
        """Catches up. Raises if a step has failed, or if a graph has missed a change."""
        self.catch_up()
        self._raise_failure()
        self._check_rates_are_as_captured()
        for part in self._parts if self._histories[0].has_graph else ():
            part.check_graph_is_current()

    def close(self) -> None:
        """Brings the state and the history up to date, before the plan is dropped."""
        if self._is_started:
            for part in self._parts:
                part.catch_up()
            self.read_last_step()


def _on(device: torch.device, number: object) -> Tensor | None:
    return number.to(device, non_blocking=True) if isinstance(number, Tensor) else None


def _row_of(number: Tensor | None) -> Row:
    return ABSENT if number is None else row_of(number)


def _new_tally(device: torch.device) -> Tensor:
    length = lib.RT_SURVEY_LENGTH + lib.RT_VERDICT_LENGTH
    return torch.zeros(length, dtype=torch.float64, device=device)


def _sum_as_failed(ranks: Ranks, tally: Tensor) -> None:
    tally[lib.RT_TALLY_FAILED] += 1
    ranks.add_up_in_place(tally[_SURVEY])
    ranks.add_up_in_place(tally[_VERDICT])


def abstain_from_queue(ranks: Ranks, device: torch.device) -> None:
    """Takes the part of a rank that cannot step, so that the others fail and do not wait."""
    _sum_as_failed(ranks, _new_tally(device))
