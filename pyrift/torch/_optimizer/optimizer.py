"""The one torch.optim.Optimizer under every rule."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any, ClassVar, Self

import torch
from torch.distributed import ProcessGroup
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from pyrift._ffi.forks import watch_lock_of
from pyrift._optimizer.options import OnNonfinite, Precision, Validation
from pyrift._optimizer.parameters import check_count
from pyrift._optimizer.stats import StepStats
from pyrift.errors import InvalidArgumentError
from pyrift.torch._compiling import outside_graphs
from pyrift.torch._optimizer import _Shared
from pyrift.torch._optimizer.binding import Binding, named_parameters
from pyrift.torch._optimizer.handle import check_options
from pyrift.torch._ranks.phases import abstain
from pyrift.torch._ranks.ranks import Ranks, group_of_enclosing_zero
from pyrift.torch._settings import DEFAULT_EXTRAS, Extras, Rule
from pyrift.torch._state.saving import load_state, save_state
from pyrift.torch._state.slots import SlotMaker
from pyrift.torch._state.watch import State, StateAttribute, state_for_step

_extras_of = attrgetter(*DEFAULT_EXTRAS)


class Optimizer(torch.optim.Optimizer):
    """What the four rules add to torch's. The keywords are also attributes, which can be set.

    max_grad_norm=None: clip by the global L2 norm, inside the step. `.grad` stays unclipped.
    on_nonfinite="skip": or "raise", for a bad gradient or an overflow. Either changes nothing.
    validation="gradients": or "full", which also looks for values that are already non-finite;
        or "none", one pass with no guarantee and no clipping.
    shard_group=None: the ranks that each hold other parameters of one model, where neither DTensors
        nor ZeroRedundancyOptimizer say so.
    state_precision="float32": or "bfloat16" or "int8", for smaller state that is rounded at random.
    state_spill=None: a directory to hold the state of CPU parameters, or "host" for CUDA ones.
    """

    max_grad_norm: float | None
    on_nonfinite: OnNonfinite
    validation: Validation
    shard_group: ProcessGroup | None
    state_precision: Precision
    state_spill: str | os.PathLike[str] | None
    last_step: StepStats | None = None
    skipped_step_count = 0

    state: Any = StateAttribute()

    _rule: ClassVar[Rule]
    _maker: SlotMaker | None
    _successful_step_count = 0
    _is_being_made = False

    def __init__(self, params: Any, extras: Extras, **hyperparameters: Any) -> None:
        for name in extras.keys() - DEFAULT_EXTRAS.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {name!r}")
        vars(self).update(DEFAULT_EXTRAS, **extras)
        if self.shard_group is None:
            self.shard_group = group_of_enclosing_zero()
        self._start_unbound()
        self._is_being_made = True
        super().__init__(params, **hyperparameters)
        del self._is_being_made
        # With fused=True, torch's class asks GradScaler to leave the unscaling to it.
        vars(self).pop("_step_supports_amp_scaling", None)
        settings = list(map(self._rule.read, self.param_groups))
        check_options([*settings, self._rule.read(self.defaults)], vars(self))
        self._maker = SlotMaker(self._rule, self.state_precision, self.state_spill)
        listed = named_parameters(self.param_groups)
        self._maker.reserve((parameter, settings[group]) for parameter, _, group in listed)

    def _slot_maker(self) -> SlotMaker:
        options = self.state_precision, self.state_spill
        if self._maker is None or self._maker.options != options:
            check_options([self._rule.read(self.defaults)], vars(self))
            self._maker = SlotMaker(self._rule, *options)
        return self._maker

    def _start_unbound(self) -> None:
        self._lock = threading.RLock()
        watch_lock_of(self)
        self._maker = None
        self._binding: Binding | None = None
        self._bound_extras: object = None
        self._member_ids: Collection[int] = ()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name in DEFAULT_EXTRAS:
            # ZeroRedundancyOptimizer copies the optimizer's keywords into each group.
            if isinstance(param_group, dict) and param_group.get(name) not in (
                None,
                getattr(self, name),
            ):
                raise InvalidArgumentError(f"{name} covers all groups: pass it to the optimizer")
        if isinstance(param_group, dict) and isinstance(param_group.get("params"), list):
            check_count(len(param_group["params"]))
        # torch looks for repeats by going through every earlier group, which takes hours for
        # 100,000 of them. The constructor looks once, at its end.
        groups = self.param_groups
        if not (self._is_being_made and len(groups) > 1):
            super().add_param_group(param_group)
            return
        self.param_groups = groups[:1]
        super().add_param_group(param_group)
        groups.append(self.param_groups[-1])
        self.param_groups = groups

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper takes as long as a small step, so it runs only if anyone is looking."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Self, *arguments: Any, **keywords: Any) -> Any:
            is_observed = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or torch._C._autograd._profiler_enabled()
            )
            return (observed if is_observed else func)(self, *arguments, **keywords)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, or none. Returns the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @outside_graphs
    def _step(self) -> None:
        def report(stats: StepStats) -> None:
            self.last_step, self._successful_step_count = stats, stats.step
            self.skipped_step_count = skipped_before + stats.skipped

        with self._lock:
            skipped_before = self.skipped_step_count
            state = state_for_step(self)  # asking for self.state would cost a read of all of it
            self._ready_binding(state).step(state, report)
            was_skipped = self.skipped_step_count > skipped_before
        if was_skipped and self.skipped_step_count.bit_count() == 1:
            warnings.warn(
                f"skipped a step ({self.skipped_step_count} so far): a gradient was not finite, "
                'or a result would overflow; on_nonfinite="raise" says which',
                RuntimeWarning,
                stacklevel=5,
            )

    def _ready_binding(self, state: State) -> Binding:
        binding, self._binding = self._binding, None
        extras, ranks = _extras_of(self), binding.ranks if binding else None
        try:
            if not (
                binding
                and extras == self._bound_extras
                and binding.follow(self.param_groups, state)
            ):
                binding = ranks = None  # frees unused state before more is made
                parameters = [each for group in self.param_groups for each in group["params"]]
                ranks = Ranks(parameters, self.shard_group)
                binding = Binding(
                    self._rule,
                    self._slot_maker(),
                    self.param_groups,
                    state,
                    vars(self),
                    ranks,
                    step_count=self._successful_step_count,
                    former=self._member_ids,
                )
                self._bound_extras, self._member_ids = extras, binding.member_ids
            binding.prepare()
        except Exception:
            if ranks:
                abstain(ranks)
            raise
        self._binding = binding
        return binding

    def state_dict(self) -> dict[str, Any]:
        return save_state(self, self._rule, self._successful_step_count)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in what this class or torch's saved, or refuses it and changes nothing."""
        set_step_count = functools.partial(setattr, self, "_successful_step_count")
        with self._lock:  # or a step in another thread would write to state that has been freed
            load_state(self, state_dict, self._rule, self._slot_maker(), set_step_count)

    def __getstate__(self) -> dict[str, Any]:
        names = *DEFAULT_EXTRAS, "last_step", "skipped_step_count", "_successful_step_count"
        own = {name: getattr(self, name) for name in names}
        return super().__getstate__() | own | {"shard_group": _Shared(self.shard_group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "shard_group" in state:  # not when load_state_dict calls
            self.shard_group = state["shard_group"].group
            self._start_unbound()
        self._binding = None
