"""Several optimizers, pyrift's or not, under one norm and one verdict."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, Unpack

import torch

from pyrift.errors import InvalidArgumentError
from pyrift.torch._compiling import outside_graphs
from pyrift.torch._optimizer.average import averaged
from pyrift.torch._optimizer.foreign import Foreign
from pyrift.torch._optimizer.guarding import Guarding
from pyrift.torch._optimizer.handle import check_keywords
from pyrift.torch._optimizer.history import History
from pyrift.torch._optimizer.joint_defaults import shared_defaults, take_momentum_as_beta
from pyrift.torch._optimizer.joint_state import joined, split
from pyrift.torch._optimizer.keywords import Keywords, has_no_keyword
from pyrift.torch._optimizer.names import names_in_model_order
from pyrift.torch._optimizer.optimizer import Optimizer
from pyrift.torch._optimizer.plan import Part, Plan
from pyrift.torch._ranks.ranks import Placed, Ranks
from pyrift.torch._settings import DEFAULT_EXTRAS, STORAGE_KEYWORDS, Extras


class Guarded(Guarding):
    """Steps several optimizers as one: all of them, or after a bad batch none.

    pyrift's optimizers keep their whole guarantee. Any other is stepped last, and only with
    gradients that are finite and have been clipped in place.

    >>> import torch, pyrift.torch
    >>> table, weight = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    >>> theirs, ours = torch.optim.SGD([table], lr=1), pyrift.torch.SGD([weight], lr=1)
    >>> optimizer = Guarded([theirs, ours], max_grad_norm=1)
    >>> table.grad, weight.grad = torch.tensor([3.0, 0.0]), torch.tensor([0.0, 4.0])
    >>> optimizer.step()
    >>> table.detach(), weight.detach()
    (tensor([0.4000, 1.0000]), tensor([1.0000, 0.2000]))
    """

    def __init__(
        self, optimizers: Iterable[torch.optim.Optimizer], **extras: Unpack[Extras]
    ) -> None:
        self.optimizers = _checked(optimizers)
        self._start(extras)
        self._finish_setup()
        check_keywords(self._keywords)
        self._pass_keywords_on()
        names_in_model_order(self.param_groups, None)  # refuses a parameter that two of them have
        self._follow_model()
        if decay := extras.get("ema_decay"):
            self.ema_decay = decay
        for each in self._own if extras.get("capturable") else ():
            for group in (each.defaults, *each.param_groups):
                group["capturable"] = True

    def _finish_setup(self) -> None:
        self._own = [each for each in self.optimizers if isinstance(each, Optimizer)]
        self._passed_on = {name: DEFAULT_EXTRAS[name] for name in STORAGE_KEYWORDS}
        self._own_keywords: list[Keywords] = []
        shared = shared_defaults(self.optimizers)
        # torch's constructor wants parameters of its own. This sets up the rest, such as hooks.
        torch.optim.Optimizer.__setstate__(self, {"defaults": shared})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The optimizers' own groups, so that a change to one reaches its optimizer."""
        return [group for each in self.optimizers for group in each.param_groups]

    @param_groups.setter
    def param_groups(self, _: object) -> None:
        raise InvalidArgumentError(
            "the groups of a Guarded, such as muon_with_adamw gives, belong to its `optimizers` "
            "and cannot be replaced. DeepSpeed's ZeRO replaces them, so give it a single optimizer"
        )

    @property
    def state(self) -> "_JointState":  # type: ignore[override]
        return _JointState(self.optimizers)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise InvalidArgumentError("add the group to one of `optimizers`, whose rule it follows")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.optimizers:
            each.zero_grad(set_to_none)

    @property
    def ema_decay(self) -> float:
        """That of the first of pyrift's optimizers. Setting it sets those of all."""
        return self._own[0].ema_decay if self._own else 0.0

    @ema_decay.setter
    def ema_decay(self, decay: float) -> None:
        for each in self.optimizers:
            if decay and not isinstance(each, Optimizer):
                raise InvalidArgumentError(
                    f"only pyrift's rules keep an average, and {type(each).__name__} is not one "
                    "of them: give ema_decay to those that are"
                )
        for each in self._own:
            each.ema_decay = decay

    def averaged_parameters(self) -> AbstractContextManager[None]:
        """`Optimizer.averaged_parameters`, for all of pyrift's optimizers that have an average."""
        return averaged(self._own, self.model)

    def train(self) -> None:
        """For optimizers that have modes, such as schedule-free ones."""
        for each in self.optimizers:
            getattr(each, "train", lambda: None)()

    def eval(self) -> None:
        for each in self.optimizers:
            getattr(each, "eval", lambda: None)()

    def _own_optimizers(self) -> list[Optimizer]:
        return self._own

    def _groups_with_keywords(self) -> Sequence[dict[str, Any]]:
        """Some optimizers have a `max_grad_norm` of their own, which is left to them."""
        plain = (each for each in self.optimizers if has_no_keyword(each.defaults))
        return [group for each in plain for group in each.param_groups]

    def _pass_keywords_on(self) -> None:
        """Each of our optimizers has its own storage. All else is decided here, for all."""
        for each in self._own:
            for name, value in each._keywords.items():
                if name in STORAGE_KEYWORDS:
                    if self._keywords[name] != self._passed_on[name]:
                        setattr(each, name, self._keywords[name])
                elif value != DEFAULT_EXTRAS[name] and value != self._keywords[name]:
                    raise InvalidArgumentError(
                        f"{name} covers all the optimizers: pass it to Guarded, and not to "
                        f"{type(each).__name__}"
                    )
        self._passed_on = {name: self._keywords[name] for name in STORAGE_KEYWORDS}
        self._own_keywords = [dict(each._keywords) for each in self._own]

    def _follow(self, plan: Plan, placed: Placed) -> bool:
        is_same = self._own_keywords == [each._keywords for each in self._own]
        return is_same and super()._follow(plan, placed)

    def _make_parts(
        self, keywords: Keywords, ranks: Ranks, names: dict[int, str], placed: Placed
    ) -> list[Part]:
        self._pass_keywords_on()
        history = self._history
        return [
            each._bind(keywords, ranks, names, placed, history)
            if isinstance(each, Optimizer)
            else Foreign(each, keywords, ranks, names, placed, history.stepped)
            for each in self.optimizers
        ]

    @outside_graphs
    def _step(self) -> None:
        """Runs inside each of our optimizers' `step`, for hooks, schedulers and subclasses."""
        step: Callable[[], object] = super()._step
        with ExitStack() as stack:
            stack.enter_context(self._lock)
            if "momentum" in self.defaults:
                take_momentum_as_beta(self.optimizers)
            for each in self._own:
                stack.enter_context(each._lock)
                stack.callback(setattr, each, "_joint_step", None)
                if each._plan:
                    each._drop_plan()
                each._joint_step, step = step, each.step
            step()

    def _histories(self) -> list[History]:
        return [self._history, *(each._history for each in self._own)]

    def _after_step(self, plan: Plan, unscaling: float) -> None:
        super()._after_step(plan, unscaling)
        for each in self._own:
            each.last_step = self._history.last_step
            each._history.step_count = self._history.step_count
        for part in plan.parts:
            if isinstance(part, Foreign):
                part.step(plan.stats.clip_scale)

    def state_dict(self) -> dict[str, Any]:
        """In torch's usual form, with the optimizers' parameters numbered one after another."""

        def replace(*_: object) -> dict[str, Any]:
            saved = joined([each.state_dict() for each in self.optimizers])
            return self._with_history(saved | {"step_count": self._caught_up().step_count})

        # Through torch's method, so that the caller's hooks run.
        with self._lock, self.register_state_dict_post_hook(replace, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads every optimizer, or if one refuses, leaves all as they were."""

        def hand_out(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            shares = split(saved, [each.param_groups for each in self.optimizers])
            with ExitStack() as undo:
                for each, share in zip(self.optimizers, shares, strict=True):
                    before = each.state_dict()
                    each.load_state_dict(share)
                    undo.callback(each.load_state_dict, before)
                undo.pop_all()
            sizes = ({"params": range(len(group["params"]))} for group in self.param_groups)
            return {"state": {}, "param_groups": list(sizes)}  # leaves torch nothing to load

        def load() -> int:
            with self.register_load_state_dict_pre_hook(hand_out):
                torch.optim.Optimizer.load_state_dict(self, state_dict)
            counts = (each._history.step_count for each in self._own)
            return int(state_dict.get("step_count", max(counts, default=0)))

        self._load_with_history(state_dict, load)

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers} | self._pickled()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "optimizers" in state:  # not when load_state_dict calls
            self.optimizers = state["optimizers"]
            self._unpickle(dict(state))
            self._finish_setup()
            with suppress(AttributeError):  # a model that holds its optimizer is not whole yet
                self._follow_model()


class _JointState(ChainMap[Any, Any]):
    """The optimizers' states as one mapping. A parameter's entry is that of its own optimizer."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        super().__init__(*(each.state for each in optimizers))
        self._optimizers = optimizers

    def _home_of(self, key: object) -> Any:
        for each in self._optimizers:
            if key in each.state:
                return each.state
        for each in self._optimizers:
            if any(key is p for group in each.param_groups for p in group["params"]):
                return each.state
        return self.maps[0]

    def __getitem__(self, key: Any) -> Any:
        return self._home_of(key)[key]

    def __setitem__(self, key: Any, entry: Any) -> None:
        self._home_of(key)[key] = entry

    def __delitem__(self, key: Any) -> None:
        del self._home_of(key)[key]

    def pop(self, key: Any, *default: Any) -> Any:
        return self._home_of(key).pop(key, *default)

    def copy(self) -> dict[Any, Any]:  # type: ignore[override]
        return dict(self)

    __copy__ = copy  # type: ignore[assignment]

    def clear(self) -> None:
        for state in self.maps:
            state.clear()


def _checked(optimizers: Any) -> tuple[torch.optim.Optimizer, ...]:
    listed = (optimizers,) if isinstance(optimizers, torch.optim.Optimizer) else tuple(optimizers)
    if not listed:
        raise InvalidArgumentError("Guarded needs at least one optimizer")
    for each in listed:
        kind = type(each).__name__
        if not isinstance(each, torch.optim.Optimizer):
            raise InvalidArgumentError(f"Guarded takes optimizers, and a {kind} is not one")
        if isinstance(each, Guarded):
            raise InvalidArgumentError("give Guarded the `optimizers` of another, not that itself")
        try:
            inspect.signature(type(each).step).bind(each)  # a scheduler replaces `each.step`
        except TypeError:
            raise InvalidArgumentError(
                f"{kind} needs a closure, and the gradients that it computes cannot be checked"
            ) from None
    return listed
