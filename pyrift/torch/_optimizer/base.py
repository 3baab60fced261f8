"""What every guarded optimizer holds between steps: its keywords, its history and its model."""

import copy
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

from pyrift._ffi.forks import watch_lock_of
from pyrift._optimizer.options import OnNonfinite, Precision, Validation
from pyrift._optimizer.stats import StepStats
from pyrift.errors import DeviceError, InvalidArgumentError
from pyrift.torch._callers import depth_of_user
from pyrift.torch._optimizer import _Shared
from pyrift.torch._optimizer.buffers import Buffers
from pyrift.torch._optimizer.handle import check_keywords
from pyrift.torch._optimizer.history import History
from pyrift.torch._optimizer.keywords import Keyword, Keywords, agreed_in, publish
from pyrift.torch._optimizer.names import parameters_in
from pyrift.torch._optimizer.plan import Plan
from pyrift.torch._settings import DEFAULT_EXTRAS, GROUP_EXTRAS, CommonExtras, Extras

GUARD_KEY = "guard"  # at the top of a state_dict, where torch's tools pass it over


class Base(torch.optim.Optimizer):
    max_grad_norm = Keyword[float | None]()
    spike_factor = Keyword[float | None]()
    on_nonfinite = Keyword[OnNonfinite]()
    max_consecutive_skips = Keyword[int | None]()
    model = Keyword[Module | None]()
    validation = Keyword[Validation]()
    shard_group = Keyword[ProcessGroup | None]()
    state_precision = Keyword[Precision]()
    state_spill = Keyword[str | os.PathLike[str] | None]()

    # No defaults here: a wrapper that is a subclass would show those, and not the optimizer's.
    _plan: Plan | None
    _buffers: Buffers | None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        publish(cls)

    def _start(self, extras: CommonExtras) -> None:
        """Comes before torch's constructor, and after unpickling."""
        for name in extras.keys() - Extras.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {name!r}")
        self._keywords: Keywords = DEFAULT_EXTRAS | vars(self).get("_keywords", {}) | extras
        for name in GROUP_EXTRAS:
            self._keywords.pop(name, None)
        self._lock = threading.RLock()
        watch_lock_of(self)
        self._history = History()
        self._plan = self._buffers = None
        self._notices: list[str] = []  # what there is to warn of
        # The GPU of a capturable optimizer, once a step has been taken. Later ones are queued.
        self._queued_on: torch.device | None = None

    def _groups_with_keywords(self) -> Sequence[dict[str, Any]]:
        return self.param_groups

    def _parameters(self) -> list[Tensor]:
        return parameters_in(self.param_groups)

    def _histories(self) -> list[History]:
        """This optimizer's history, followed by those of any that it steps."""
        return [self._history]

    def _warn(self) -> None:
        while self._notices:
            warnings.warn(self._notices.pop(0), RuntimeWarning, stacklevel=depth_of_user())

    def _caught_up(self) -> History:
        """The history, once the GPU has finished any queued steps and they have been entered."""
        if queue := self._history.queue():
            with self._lock:  # or a step in another thread would change its stream
                queue.catch_up()
        return self._history

    @property
    def last_step(self) -> StepStats | None:
        """With `capturable`, reading this waits for the GPU, and raises if a step failed there."""
        with self._lock:
            if queue := self._history.queue():
                queue.read_last_step()
                self._warn()
            return self._history.last_step

    @last_step.setter
    def last_step(self, stats: StepStats | None) -> None:
        self._history.last_step = stats

    @property
    def skipped_step_count(self) -> int:
        return self._caught_up().skipped_step_count

    @skipped_step_count.setter
    def skipped_step_count(self, count: int) -> None:
        self._caught_up().skipped_step_count = count

    @property
    def spike_count(self) -> int:
        """The steps that were scaled down because of `spike_factor`."""
        return int(self._caught_up().guard.spike_count)

    def forget_graphs(self) -> None:
        """Says that no CUDA graph with a step in it will be replayed again.

        Until then, the optimizer refuses a loaded state, a new group or a changed keyword, and a
        step after its state tensors have been replaced: a graph would go on with the old ones.
        """
        for history in self._histories():
            history.has_graph = False

    def _adopt_keywords(self) -> None:
        """Wrappers forward `param_groups` if nothing else, so a keyword may be set there."""
        self._keywords.update(agreed_in(self._groups_with_keywords(), self._keywords))

    def _follow_model(self) -> None:
        model = self.model
        if model is not None and not isinstance(model, Module):
            raise InvalidArgumentError(f"model is a {type(model).__name__}, not a torch.nn.Module")
        if model is not (self._buffers and self._buffers.model):
            self._buffers = None if model is None else Buffers(model)

    def _with_history(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._history.check_average_is_out()  # or a run would resume from it
        saved = self._caught_up().saved(self._parameters())
        return state_dict | {GUARD_KEY: saved} if saved else state_dict

    def _load_with_history(self, state_dict: dict[str, Any], load: Callable[[], int]) -> None:
        """`load` takes the rest of the `state_dict`, and returns the number of steps."""
        with self._lock:  # or a step in another thread would write to state that has been freed
            self._history.check_average_is_out()
            self._history.check_no_graph("the loaded state")
            with suppress(DeviceError):  # a load is the way to recover from one
                self._caught_up()
            self._adopt_keywords()  # the groups are about to be replaced
            checker = check_keywords(self._keywords)
            history = History.loaded(state_dict.get(GUARD_KEY), self._parameters(), checker)
            history.step_count, history.last_step = load(), self._history.last_step
            vars(self._history).update(vars(history))  # a wrapper may hold the same object
            self._plan = None
            if self._buffers:  # the model's state may have been loaded in place
                self._buffers.retake(self._buffers.model.modules())

    def __repr__(self) -> str:
        model = None if self.model is None else type(self.model).__name__
        shown = self._keywords | {"model": model}
        shown |= {key: self.defaults.get(key, default) for key, default in GROUP_EXTRAS.items()}
        lines = "".join(f"    {name}: {value}\n" for name, value in shown.items())
        return f"{super().__repr__().removesuffix(')')}Every Group\n{lines})"

    def _pickled(self) -> dict[str, Any]:
        """The keywords and the history, as plain things."""
        given = {k: v for k, v in self._keywords.items() if v is not DEFAULT_EXTRAS[k]}
        past = self._caught_up()
        history = {"last_step": past.last_step, "_successful_step_count": past.step_count}
        return self._with_history(given | history)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.shard_group)] = self.shard_group  # the copy talks to the same ranks
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def _unpickle(self, state: dict[str, Any]) -> None:
        """Takes the keys of `_pickled` out of `state`, once the groups are in place."""
        given: Any = {name: state.pop(name) for name in DEFAULT_EXTRAS if name in state}
        if isinstance(given.get("shard_group"), _Shared):
            del given["shard_group"]
        self._start(given)
        checker = check_keywords(DEFAULT_EXTRAS)
        self._history = History.loaded(state.pop(GUARD_KEY, None), self._parameters(), checker)
        self._history.step_count = state.pop("_successful_step_count")
        self.skipped_step_count += state.pop("skipped_step_count", 0)  # where version 0.1 put it
        self.last_step = state.pop("last_step")
