"""Several optimizers, each with some of a model's parameters, behind the interface of one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import methodcaller
from typing import Any, Self

import numpy as np

from pyrift._arrays.tables import Layouts
from pyrift._ffi.interrupts import carry_through
from pyrift._ffi.native import lib
from pyrift._optimizer.optimizer import Optimizer
from pyrift._optimizer.stats import StepStats
from pyrift._optimizer.together import step_together, with_locks
from pyrift.errors import InvalidArgumentError, RiftError

# The attributes in which the optimizers agree, and those that add up over them.
_SETTABLE = {
    "learning_rate",
    "weight_decay",
    "maximize",
    "maximum_gradient_norm",
    "ema_decay",
    "spike_factor",
    "max_consecutive_skips",
    "stream",
}
_SHARED = _SETTABLE | {
    "backend",
    "capturable",
    "closed",
    "last_step",
    "options",
    "step_count",
    "skipped_step_count",
    "spike_count",
    "state_storage",
    "state_precision",
    "state_spill",
    "state_page_size",
    "page_size",
}
_SUMMED = {"parameter_tensor_count", "slow_step_count", "state_page_count", "state_payload_bytes"}


class JointOptimizer:
    """What `muon_with_adamw` gives. It steps, and is saved, as an `Optimizer` is.

    Setting an option that every rule has, such as `learning_rate`, sets it in all of `optimizers`.
    A rule's own options, and its groups, are reached through that list.
    """

    __slots__ = ("_layouts", "optimizers")
    _layouts: Layouts
    optimizers: tuple[Optimizer, ...]

    def __init__(self, optimizers: Sequence[Optimizer], names: list[str]) -> None:
        """`names` are those of all the parameters, in the order of a sequence of gradients."""
        bindings = [each._open() for each in optimizers]
        views = {n: v for b in bindings for n, v in zip(b.names, b.layouts.views, strict=True)}
        object.__setattr__(self, "_layouts", Layouts(names, [views[name] for name in names]))
        object.__setattr__(self, "optimizers", tuple(optimizers))

    def step(
        self,
        gradients: Mapping[str, Any] | Iterable[Any] | None = None,
        *,
        gradient_scale: float = 1.0,
    ) -> StepStats:
        """As `Optimizer.step`, with one norm and one verdict."""
        shares = None
        if gradients is not None:
            layouts = self._open()
            named = dict(zip(layouts.names, layouts.in_order(gradients), strict=True))
            shares = [list(map(named.get, each._open().names)) for each in self.optimizers]
        return step_together(self.optimizers, shares, gradient_scale=gradient_scale)

    def zero_gradients(self) -> None:
        self._for_each(methodcaller("zero_gradients"))

    def gradient_norms(self) -> dict[str, float]:
        return self._by_parameter(each.gradient_norms() for each in self.optimizers)

    def full_values(self) -> dict[str, Any]:
        with self._on_stream():
            return self._by_parameter(each.full_values() for each in self.optimizers)

    def averaged_parameters(self) -> AbstractContextManager[object]:
        return self._within("averaged_parameters")

    def state(self) -> dict[str, np.ndarray]:
        with self._on_stream():
            return self._joined_state([each.state() for each in self.optimizers])

    def load_state(self, state: Mapping[str, Any]) -> None:
        """As `Optimizer.load_state`. All but the largest state are copied, to undo a refusal."""
        if not isinstance(state, Mapping):
            raise InvalidArgumentError(f"the state must be a mapping, not a {type(state).__name__}")
        with self._on_stream():
            ordered = sorted(self.optimizers, key=lambda each: each.state_payload_bytes)
            before = [(each, each.state(), each._guard()) for each in ordered[:-1]]

            def load() -> None:
                try:
                    for each in ordered:
                        each.load_state(self._share_of(state, each))
                except (RiftError, MemoryError):
                    for each, own, guard in before:
                        each.load_state(own)
                        each._call(lib.rt_adam_set_guard, guard)
                    raise

            carry_through(load)

    def close(self) -> None:
        carry_through(lambda: list(map(methodcaller("close"), self.optimizers)))
        object.__setattr__(self, "_layouts", None)  # its views keep the values alive

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"JointOptimizer({', '.join(map(repr, self.optimizers))})"

    def __reduce__(self) -> Any:
        return self.optimizers[0].__reduce__()

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(self._open().names)

    def __getattr__(self, name: str) -> Any:
        if name in _SUMMED:
            return sum(getattr(each, name) for each in self.optimizers)
        if name in _SHARED:
            return getattr(self.optimizers[0], name)
        raise AttributeError(f"{name!r} is not shared: look for it in one of `optimizers`")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _SETTABLE:
            raise AttributeError(f"{name!r} is not shared: set it in one of `optimizers`")
        self._for_each(lambda each: setattr(each, name, value))

    def _open(self) -> Layouts:
        self.optimizers[0]._open()
        return self._layouts

    def _by_parameter(self, shares: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        joined = _joined(shares)
        return {name: joined[name] for name in self.parameter_names}

    def _for_each(self, change: Any) -> None:
        members = list(self.optimizers)
        with_locks(members, lambda: carry_through(lambda: list(map(change, members))))

    @contextmanager
    def _within(self, method: str) -> Iterator[list[Any]]:
        """Enters that context of each optimizer, in the order in which a step takes their locks."""
        with ExitStack() as stack:
            ordered = sorted(self.optimizers, key=id)
            entered = {each: stack.enter_context(getattr(each, method)()) for each in ordered}
            yield [entered[each] for each in self.optimizers]

    def _on_stream(self) -> AbstractContextManager[object]:
        return self._within("_on_stream")

    @contextmanager
    def _borrowed_state(self) -> Iterator[dict[str, np.ndarray]]:
        with self._within("_borrowed_state") as states:
            state = self._joined_state(states)
            try:
                yield state
            finally:
                state.clear()

    def _joined_state(self, states: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """The optimizers' step counts differ only if one of them has been stepped alone."""
        step = states[0]["step"]
        apart = {
            f"step.{name}": state["step"]
            for each, state in zip(self.optimizers, states, strict=True)
            if state["step"] != step
            for name in each.parameter_names
        }
        return apart | _joined(states) | {"step": step}

    def _share_of(self, state: Mapping[str, Any], member: Optimizer) -> dict[str, Any]:
        """All but the other optimizers' entries, so that an unknown key is refused."""
        others = self._layouts.index_of.keys() - member.parameter_names
        return {key: state[key] for key in state if str(key).partition(".")[2] not in others}


def _joined(mappings: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for mapping in mappings for key, value in mapping.items()}
