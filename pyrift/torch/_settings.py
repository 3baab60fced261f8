"""Translates torch's hyperparameters, and pyrift's keywords, into librift's options."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module

import pyrift
from pyrift._optimizer.options import OnNonfinite, Precision, Validation
from pyrift.errors import InvalidArgumentError
from pyrift.torch._state.fields import AVERAGE, factors_in, running_of, slots_of

ParamGroup = Mapping[str, Any]
Numbers = dict[str, float]  # by librift's names

_ROUNDING = 1e-12
# A group's rate is its scale, since the optimizer's own rate is kept at 1.
_NATIVE_NAMES = {"lr": "learning_rate_scale", "lr_decay": "learning_rate_decay", "eps": "epsilon"}
_NATIVE_NAMES |= {"d": "update_threshold"}
_TORCH_NAMES = {native: name for name, native in _NATIVE_NAMES.items()} | {
    "maximum_gradient_norm": "max_grad_norm",
    "iterations": "ns_steps",
    **{f"coefficient_{letter}": f"ns_coefficients[{n}]" for n, letter in enumerate("abc")},
}


class CommonExtras(TypedDict, total=False):
    """The keywords that all of torch's optimizers lack."""

    ema_decay: float
    max_grad_norm: float | None
    spike_factor: float | None
    on_nonfinite: OnNonfinite
    max_consecutive_skips: int | None
    model: Module | None
    validation: Validation
    shard_group: ProcessGroup | None
    state_precision: Precision
    state_spill: str | os.PathLike[str] | None


class Extras(CommonExtras, total=False):
    """The keywords of a class whose counterpart in torch also lacks `capturable`."""

    capturable: bool


class Unasked(str):
    """Marks a value that the caller did not pass, so that validation="none" need not refuse it."""


DEFAULT_EXTRAS: dict[str, Any] = {
    "max_grad_norm": None,
    "spike_factor": 20.0,
    "on_nonfinite": Unasked("skip"),
    "max_consecutive_skips": 50,
    "model": None,
    "validation": "gradients",
    "shard_group": None,
    "state_precision": "float32",
    "state_spill": None,
}
GROUP_EXTRAS: dict[str, Any] = {"ema_decay": 0.0, "capturable": False}  # options of each group
STORAGE_KEYWORDS = "state_precision", "state_spill"


class Setting(NamedTuple):
    """What one group asks of a step."""

    native: type[pyrift.Optimizer]
    slots: tuple[str, ...]
    flags: dict[str, bool]
    numbers: Numbers
    is_capturable: bool = False

    @property
    def own_slots(self) -> tuple[str, ...]:
        """Those that the rule's formula uses."""
        return tuple(slot for slot in self.slots if slot != AVERAGE)


@dataclass(frozen=True)
class Rule:
    native: Callable[[ParamGroup], type[pyrift.Optimizer]]
    numbers: tuple[str, ...]  # group keys
    flags: tuple[str, ...]
    keeps_count: bool = True  # as "step" in each parameter's state
    takes_sparse: bool = False
    orthogonalizes: bool = False  # whole matrices, which is work that ranks can share
    has_modes: bool = False  # train() and eval()
    has_two_epsilons: bool = False  # of which the first may be None

    @cached_property
    def name(self) -> str:
        """In librift. Where groups choose between rules, those have the same slots."""
        return self.native({}).__name__

    @cached_property
    def slots(self) -> Mapping[str, str | None]:
        return slots_of(self.name)

    @cached_property
    def factors(self) -> tuple[str, ...]:
        return factors_in(self.name)

    def stored_slots(self, slots: Iterable[str], parameter: Tensor) -> tuple[str, ...]:
        """The same slots, with factors in place of the first if the parameter keeps them."""
        if not self.factors or parameter.dim() < 2:
            return tuple(slots)
        first = next(iter(self.slots))
        return tuple(key for slot in slots for key in (self.factors if slot == first else [slot]))

    @cached_property
    def running(self) -> Sequence[str]:
        """The running numbers. The first is the average's, and the rest are the rule's own."""
        return running_of(self.name)

    def read(self, group: ParamGroup) -> Setting:
        if group.get("differentiable"):
            raise InvalidArgumentError("differentiable=True is not supported")
        numbers = {}
        try:
            for key in self.numbers:
                if key == "betas":
                    numbers["beta1"], numbers["beta2"] = map(float, group[key])
                elif key == "eps" and self.has_two_epsilons:
                    first, second = group[key]
                    numbers |= {} if first is None else {"epsilon1": float(first)}
                    numbers["epsilon2"] = float(second)
                else:
                    numbers[_NATIVE_NAMES.get(key, key)] = float(group[key])
            if group.get(key := "ema_decay") is not None:
                numbers[key] = float(group[key])
        except OverflowError:
            raise InvalidArgumentError(f"{key} is too large for a float") from None
        if min(numbers.values()) < 0:  # a schedule that ends at 0 may round to just below it
            numbers = {name: 0.0 if -_ROUNDING < x < 0 else x for name, x in numbers.items()}
        flags = {key: bool(group[key]) for key in self.flags}
        slots = tuple(
            slot
            for slot, by in self.slots.items()
            if by is None or numbers.get(by) or flags.get(by)
        )
        if flags.get("nesterov") and not numbers["momentum"]:  # a schedule can take it to 0
            flags["nesterov"] = False
        return Setting(self.native(group), slots, flags, numbers, bool(group.get("capturable")))


def in_torch_terms(error: InvalidArgumentError) -> InvalidArgumentError:
    message = str(error)
    for native, name in _TORCH_NAMES.items():
        message = message.replace(native, name)
    return InvalidArgumentError(message)
