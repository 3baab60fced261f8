"""The one torch.optim.Optimizer under every rule."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, ClassVar

from torch.nn.parameter import is_lazy

from pyrift._optimizer.parameters import check_count
from pyrift.torch._callers import enclosing_zero
from pyrift.torch._optimizer.average import averaged, has_decay
from pyrift.torch._optimizer.binding import Binding
from pyrift.torch._optimizer.deepspeed import refuse_averages
from pyrift.torch._optimizer.guarding import Guarding
from pyrift.torch._optimizer.handle import check_options
from pyrift.torch._optimizer.history import History
from pyrift.torch._optimizer.keywords import Keywords, agreed_in, has_no_keyword
from pyrift.torch._optimizer.names import named_parameters
from pyrift.torch._ranks.ranks import Placed, Ranks
from pyrift.torch._settings import (
    DEFAULT_EXTRAS,
    GROUP_EXTRAS,
    STORAGE_KEYWORDS,
    CommonExtras,
    Rule,
)
from pyrift.torch._state.saving import load_state, most_steps, save_state
from pyrift.torch._state.slots import SlotMaker
from pyrift.torch._state.watch import StateAttribute, note_unpickled, state_for_step


class Optimizer(Guarding):
    """The base of pyrift's rules for torch. A step updates every parameter, or none."""

    state: Any = StateAttribute()

    _rule: ClassVar[Rule]
    _maker: SlotMaker | None

    def __init__(self, params: Any, extras: CommonExtras, *arguments: Any, **options: Any) -> None:
        """The other arguments go to torch's class for the rule.

        A rule that torch lacks derives from this class alone, and passes its dict of defaults.
        """
        self._start(extras)
        self._is_being_made = True
        super().__init__(params, *arguments, **options)
        self._is_being_made = False
        self._adopt_keywords()
        for name in filter(extras.get, GROUP_EXTRAS):
            for group in (self.defaults, *self.param_groups):
                group.setdefault(name, extras.get(name))
        if zero := enclosing_zero():
            self._join(zero)
        settings = list(map(self._rule.read, self.param_groups))
        check_options([*settings, self._rule.read(self.defaults)], self._keywords)
        self._follow_model()
        self._maker = SlotMaker(self._rule, self.state_precision, self.state_spill)
        listed = list(named_parameters(self.param_groups))  # which refuses repeats
        self._maker.reserve((p, settings[group]) for p, _, group in listed if not is_lazy(p))

    def _start(self, extras: CommonExtras) -> None:
        super()._start(extras)
        self._maker = None
        self._is_being_made = False
        self._zero: Callable[[], Any] = lambda: None  # the ZeroRedundancyOptimizer around this one

    @property
    def ema_decay(self) -> float:
        """The groups' if they agree, or else the default. Setting it sets that of every group."""
        default = self.defaults.get("ema_decay")
        decays = {float(group.get("ema_decay", default) or 0) for group in self.param_groups}
        return decays.pop() if len(decays) == 1 else float(default or 0)

    @ema_decay.setter
    def ema_decay(self, decay: float) -> None:
        zero = self._zero()
        for group in (self.defaults, *self.param_groups, *(zero.param_groups if zero else ())):
            group["ema_decay"] = decay

    def averaged_parameters(self) -> AbstractContextManager[None]:
        """Within the block, the parameters hold the average that `ema_decay` keeps.

        However the block ends, they then get their own values back, bit for bit. Inside it, the
        optimizer refuses to step, and to save or load its state.

        >>> import torch, pyrift.torch
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> weight.grad = torch.tensor([-4.0])
        >>> optimizer = pyrift.torch.SGD([weight], lr=1, ema_decay=0.75)
        >>> _ = optimizer.step(), optimizer.step()
        >>> with optimizer.averaged_parameters():
        ...     weight.item()
        5.0
        >>> weight.item()
        8.0
        """
        return averaged([self], self.model)

    def _own_optimizers(self) -> list["Optimizer"]:
        return [self]

    def _join(self, zero: Any) -> None:
        """ZeroRedundancyOptimizer gives each rank's optimizer a share of the parameters."""
        self._zero = weakref.ref(zero)
        if self.shard_group is None:
            self.shard_group = zero.process_group
        # It has copied the keywords into its groups, from where they would reach its state_dict.
        for group in (zero.defaults, *zero.param_groups, *self.param_groups):
            for name in DEFAULT_EXTRAS:
                group.pop(name, None)
        zero.register_load_state_dict_post_hook(_take_loaded_state, prepend=True)

    def _slot_maker(self) -> SlotMaker:
        options = self.state_precision, self.state_spill
        if self._maker is None or self._maker.options != options:
            check_options([self._rule.read(self.defaults)], self._keywords)
            self._maker = SlotMaker(self._rule, *options)
        return self._maker

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and isinstance(param_group.get("params"), list):
            check_count(len(param_group["params"]))
        groups = self.param_groups
        if not self._is_being_made:
            self._history.check_no_graph("a new group")
            self._adopt_keywords()
            if isinstance(param_group, dict) and not has_no_keyword(param_group):
                agreed_in([*groups, param_group], self._keywords)
        if not (self._is_being_made and len(groups) > 1):
            super().add_param_group(param_group)
            return
        # torch looks for repeats by going through every earlier group, which takes hours for
        # 100,000 of them. The constructor looks once, at its end.
        self.param_groups = groups[:1]
        super().add_param_group(param_group)
        groups.append(self.param_groups[-1])
        self.param_groups = groups

    def _make_parts(
        self, keywords: Keywords, ranks: Ranks, names: dict[int, str], placed: Placed
    ) -> list[Binding]:
        binding = self._bind(keywords, ranks, names, placed, self._history)
        if not self._history.step_count and (state := state_for_step(self)):  # the caller's own
            self._history.step_count = most_steps(map(state.get, self._parameters()))
        return [binding]

    def _bind(
        self,
        keywords: Keywords,
        ranks: Ranks,
        names: dict[int, str],
        placed: Placed,
        history: History,
    ) -> Binding:
        if self._rule.has_modes or has_decay(self):
            refuse_averages()
        storage = {name: self._keywords[name] for name in STORAGE_KEYWORDS}
        maker, extras = self._slot_maker(), keywords | storage
        return Binding(self, self._rule, maker, extras, ranks, names, placed, history.stepped)

    def state_dict(self) -> dict[str, Any]:
        spill = self._maker.options[1] if self._maker else None  # a new one may not be valid
        saved = save_state(self, self._rule, spill, self._caught_up().step_count)
        return self._with_history(saved)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in what this class or torch's saved, or refuses it and changes nothing."""

        def load() -> int:
            counts = [self._history.step_count]
            load_state(self, state_dict, self._rule, self._slot_maker(), counts.append)
            return counts[-1]

        self._load_with_history(state_dict, load)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | self._pickled()

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "last_step" in state:  # not when load_state_dict calls
            self.param_groups = state["param_groups"]
            self._unpickle(state)
            note_unpickled(state["state"])
            with suppress(AttributeError):  # a model that holds its optimizer is not whole yet
                self._follow_model()
        super().__setstate__(state)
        self._plan = None


def _take_loaded_state(zero: Any) -> None:
    """ZeroRedundancyOptimizer loads by putting a file's tensors in our state, and in its own.

    It never uses its own, but while it holds them every step would have to check them.
    """
    zero.state.clear()
    if isinstance(zero.optim, Optimizer):
        zero.optim.load_state_dict(zero.optim.state_dict())
