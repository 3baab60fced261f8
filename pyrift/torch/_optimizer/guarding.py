"""The guarded step as a torch.optim.Optimizer, under both the rules and `Guarded`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.nn import Module

from pyrift._arrays.torch_private import may_be_observed, scale_each
from pyrift._ffi.native import lib
from pyrift._optimizer.stats import stats_of
from pyrift.errors import InvalidArgumentError, NonFiniteError
from pyrift.torch import _callers
from pyrift.torch._compiling import outside_graphs
from pyrift.torch._optimizer import deepspeed, notices
from pyrift.torch._optimizer.base import Base
from pyrift.torch._optimizer.buffers import Buffers
from pyrift.torch._optimizer.full_values import full_values
from pyrift.torch._optimizer.keywords import Keywords, has_no_keyword
from pyrift.torch._optimizer.names import names_in_model_order
from pyrift.torch._optimizer.plan import Part, Plan
from pyrift.torch._optimizer.queue import Queue, abstain_from_queue, queue_for
from pyrift.torch._optimizer.scaler import has_float16
from pyrift.torch._ranks.phases import abstain
from pyrift.torch._ranks.ranks import Placed, Ranks, place_gradients
from pyrift.torch._settings import CommonExtras
from pyrift.torch._state.running import discard_averages
from pyrift.torch._tensors import is_capturing, is_distributed, local

_ALONE = Ranks([], None)
_SETTLED_STEPS = 20  # running statistics start far from the data's, and may grow fast until then


class Guarding(Base):
    def _start(self, extras: CommonExtras) -> None:
        super()._start(extras)
        # Set while a `Guarded` takes this optimizer's step for it.
        self._joint_step: Callable[[], object] | None = None
        self._deepspeed: Any = None

    def _make_parts(
        self, keywords: Keywords, ranks: Ranks, names: dict[int, str], placed: Placed
    ) -> Sequence[Part]:
        raise NotImplementedError

    def _own_optimizers(self) -> Sequence[Any]:
        """The optimizers of pyrift's that this one is, or steps."""
        raise NotImplementedError

    def full_values(
        self, model: Module | None = None, *, device: torch.device | str | None = None
    ) -> dict[str, Any]:
        """Copies of the parameters by name, with 16-bit ones in float32 and their remainders added.

        Given a `model`, this is its whole `state_dict`, ready for a float32 copy of it to load.
        A DTensor gives a DTensor. Each tensor moves to `device` before the next one is made.

        >>> import torch, pyrift.torch
        >>> weight = torch.ones(1, dtype=torch.bfloat16)
        >>> weight.grad = torch.ones_like(weight)
        >>> optimizer = pyrift.torch.SGD([("weight", weight)], lr=1e-3)
        >>> optimizer.step()
        >>> weight.item(), optimizer.full_values()
        (1.0, {'weight': tensor([0.9990])})
        """
        by_id = {id(parameter): parameter for parameter in self._parameters()}
        names = names_in_model_order(self.param_groups, self.model)
        return full_values(
            self._own_optimizers(), {names[i]: by_id[i] for i in names}, model, device
        )

    @property
    def _shares_work(self) -> bool:
        """Whether ranks with the same gradients gain by dividing the step between them."""
        return any(each._rule.orthogonalizes for each in self._own_optimizers())

    def gradient_norms(self) -> dict[str, float]:
        """The norm of each gradient in the last step, before clipping; 0 where there was none.

        The step measured them on its way. A sharded parameter has the norm of this rank's part.
        """
        with self._lock:
            if self._plan:
                return self._plan.gradient_norms()
            return dict.fromkeys(names_in_model_order(self.param_groups, self.model).values(), 0.0)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler should leave the unscaling and the skipping to the step.

        When it skips, it does not call the step, which may have buffers to put back, other ranks to
        tell or a dead run to end. Lightning asks too, and refuses to clip for an optimizer that
        says yes, so only the scaler hears of those reasons.
        """
        if not _callers.is_asked_by_grad_scaler():
            return has_float16(group for group in self.param_groups if group.get("fused"))
        if self._queued_on:
            return True
        history = self._history
        history.scaler_attempts.note_question(history.step_count + history.skipped_step_count)
        return (
            self.model is not None
            or self.shard_group is not None
            or history.scaler_attempts.are_used_up(self.max_consecutive_skips)
            or has_float16(self.param_groups)
        )

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """torch's constructors set it for fused=True."""

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper takes as long as a small step, so it runs only if anyone is looking."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Self, *arguments: Any, **keywords: Any) -> Any:
            return (observed if may_be_observed(self) else func)(self, *arguments, **keywords)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, or none. Returns the closure's loss."""
        self._check_can_step()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        (self._joint_step or self._step)()
        return loss

    def _check_can_step(self) -> None:
        if self._history.is_averaged:
            self._history.check_average_is_out()

    @outside_graphs
    def _step(self) -> None:
        with self._lock:
            self._check_can_step()  # again, for the closure or another thread may have changed that
            plan = self._plan
            if (plan is None or plan.ranks.groups) and _callers.is_making_state():
                self._make_state()
                return
            plan = self._ready_plan()
            if self._queued_on and plan.queue:
                notice = None
                self._queue_step(plan.queue)
            elif "found_inf" in self.__dict__:
                notice = self._step_for_grad_scaler(plan)
            else:
                notice = self._take_step(plan, 1.0)
            if notice:
                self._notices.append(notice)
        if self._notices:
            self._warn()

    def _make_state(self) -> None:
        """A step of this rank alone, which neither the history nor the average counts."""
        self._drop_plan()
        plan = self._new_plan(_ALONE, {})
        for part in plan.parts:
            part.prepare()
        plan.step(lambda: None)
        self._after_step(plan, 1.0)
        for each in self._own_optimizers():
            discard_averages(each.state.values())

    def _queue_step(self, queue: Queue) -> None:
        scale, flag = map(vars(self).get, ("grad_scale", "found_inf"))
        queue.step(scale, flag)
        if scale is not None:  # GradScaler leaves every optimizer's gradients unscaled
            gradients = [local(p.grad) for p in self._parameters() if p.grad is not None]
            scale_each(gradients, scale.to(queue.device, non_blocking=True).reciprocal())

    def _step_for_grad_scaler(self, plan: Plan) -> str | None:
        """The scaler has left its scale and its flag here. Its skips are routine, and silent."""
        scale, flag = map(vars(self).get, ("grad_scale", "found_inf"))
        scale = 1.0 if scale is None else float(scale)
        if not plan.ranks.add_up([bool(flag)])[0]:
            return self._take_step(plan, 1 / scale if scale else 1.0)
        history, limit = self._history, self.max_consecutive_skips
        if scale <= 1 and history.scaler_attempts.are_used_up(limit):  # no lower scale will help
            history.guard.consecutive_skips = limit  # so that librift raises, and names the cause
            plan.resume(history.step_count, history.guard)
            return self._take_step(plan, 1.0, is_vetoed=True)
        plan.release()
        self._put_buffers_back(is_routine=True)
        return None

    def _take_step(self, plan: Plan, unscaling: float, is_vetoed: bool = False) -> str | None:
        """Returns what there is to warn of."""
        history, stats = self._history, plan.stats
        skipped_before = history.skipped_step_count

        def report() -> None:
            history.last_step = step_count, _, _, is_skipped = stats_of(stats)
            history.step_count, history.skipped_step_count = step_count, skipped_before + is_skipped
            lib.rt_adam_get_guard(plan.handles[0].pointer, history.guard)

        if self._deepspeed is not None:
            is_vetoed |= deepspeed.has_bad_norm(self._deepspeed())
        try:
            plan.step(report, unscaling, is_vetoed)
        except NonFiniteError:
            self._put_buffers_back()
            raise
        if stats.skipped:
            self._put_buffers_back()
            if self._deepspeed is not None and not is_vetoed:
                deepspeed.refuse_partial_skip(plan.explain_skip())
            count = history.skipped_step_count
            is_due = notices.is_due(count - 1, count)
            return notices.of_skip(count, plan.explain_skip()) if is_due else None
        self._after_step(plan, unscaling)
        if plan.queue:
            plan.queue.start()
            self._queued_on = plan.queue.device
        if stats.is_spike:
            self._put_buffers_back()
            return self._notice_of_spike(plan)
        return self._keep_buffers(self._buffers) if self._buffers else None

    def _after_step(self, plan: Plan, unscaling: float) -> None:
        if unscaling != 1:  # GradScaler leaves every optimizer's gradients unscaled
            scale_each([p.grad for p in self._parameters() if p.grad is not None], unscaling)

    def _notice_of_spike(self, plan: Plan) -> str | None:
        stats, count = plan.stats, self.spike_count
        if not notices.is_due(count - 1, count):
            return None
        facts = stats.step, stats.gradient_norm, stats.clip_scale
        return notices.of_spike(count, *facts, plan.gradient_norms())

    def _put_buffers_back(self, *, is_routine: bool = False) -> None:
        if self._buffers:
            self._buffers.put_back(is_routine=is_routine)

    def _keep_buffers(self, buffers: Buffers) -> str | None:
        step, factor = self._history.step_count, self.spike_factor
        is_kept = buffers.keep(math.inf if factor is None or step <= _SETTLED_STEPS else factor)
        if is_kept or buffers.jump_count.bit_count() > 1:
            return None
        return (
            f"put the model's buffers back ({buffers.jump_count} so far) at step {step}: its "
            "running statistics had jumped"
        )

    def _ready_plan(self) -> Plan:
        """If this raises, the other ranks have been told."""
        plan, self._plan = self._plan, None
        ranks = plan.ranks if plan else _ALONE
        placed = place_gradients(self._parameters()) if ranks.groups else None
        try:
            if plan and plan.queue and self._queued_on:
                self._plan = plan  # kept even if this fails: it has the counts, and maybe a graph
                plan.queue.begin_step()
            if not (plan and not plan.is_outdated and self._follow(plan, placed or {})):
                self._drop_plan()
                plan = None  # frees unused state before more is made
                parameters = self._parameters()
                if placed is None and any(map(is_distributed, parameters)):
                    placed = place_gradients(parameters)
                ranks = _ALONE
                ranks = Ranks(
                    parameters, self.shard_group, self.model if self._shares_work else None
                )
                self._adopt_keywords()
                plan = self._new_plan(ranks, placed or {})
            for part in plan.parts:
                part.prepare()
        except Exception:
            if ranks.groups and self._queued_on:
                abstain_from_queue(ranks, self._queued_on)
            elif ranks.groups:
                abstain(ranks, has_grad_scaler="found_inf" in vars(self))
            raise
        self._plan = plan
        return plan

    def _drop_plan(self) -> None:
        plan = self._plan
        if plan:
            plan.is_outdated = True
        if is_capturing():
            raise InvalidArgumentError(
                "to capture a step in a CUDA graph, pass capturable=True, and take a step first "
                "with the same parameters, groups and state"
            )
        self._history.check_no_graph("a change to the groups, keywords or state")
        if plan and plan.queue:
            plan.queue.close()
        self._plan = None

    def _follow(self, plan: Plan, placed: Placed) -> bool:
        if not all(map(has_no_keyword, self._groups_with_keywords())):
            self._adopt_keywords()
        if self._keywords != plan.keywords or (
            plan.ranks.groups and not plan.ranks.are_all_there()
        ):
            return False
        for part in plan.parts:  # noqa: SIM110 (a generator would slow a small step)
            if not part.follow(placed):
                return False
        return True

    def _new_plan(self, ranks: Ranks, placed: Placed) -> Plan:
        self._follow_model()
        keywords, self._deepspeed = deepspeed.adapt(self._keywords)
        names = names_in_model_order(self.param_groups, self.model)
        parts = self._make_parts(keywords, ranks, names, placed)
        plan = Plan(parts, ranks, self._keywords, names)
        plan.resume(self._history.step_count, self._history.guard)
        plan.queue = queue_for(plan, self._histories(), self._notices, self._need_for_verdict)
        if not plan.queue:
            self._queued_on = None
        elif self._queued_on:
            plan.queue.start()
        return plan

    def _need_for_verdict(self) -> str | None:
        """Names whatever has to know at once if a step was skipped, and so rules out queueing."""
        if self._buffers and (name := self._buffers.find_changing(not self._queued_on)):
            return (
                f"a model whose forward pass changes a buffer, here {name!r}, which would have to "
                "be put back after a skip; set model=None to do without that"
            )
        return "DeepSpeed" if self._deepspeed else None
