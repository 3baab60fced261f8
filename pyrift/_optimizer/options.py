"""Options as Python attributes. Their defaults and ranges are librift's."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypedDict, TypeVar, overload

import numpy as np

from pyrift._ffi.native import check, choose, ffi, integer, lib, name_of, number, path_of, shown
from pyrift._optimizer.parameters import Group
from pyrift.errors import InvalidArgumentError

if TYPE_CHECKING:
    from pyrift._optimizer.optimizer import Optimizer

CHOICES = {
    "on_nonfinite": {"raise": lib.RT_ON_NONFINITE_RAISE, "skip": lib.RT_ON_NONFINITE_SKIP},
    "validation": {
        "full": lib.RT_VALIDATION_FULL,
        "gradients": lib.RT_VALIDATION_GRADIENTS,
        "none": lib.RT_VALIDATION_NONE,
    },
    "state_storage": {"contiguous": lib.RT_STATE_CONTIGUOUS, "paged": lib.RT_STATE_PAGED},
    "state_precision": {
        "float32": lib.RT_PRECISION_FLOAT32,
        "bfloat16": lib.RT_PRECISION_BFLOAT16,
        "int8": lib.RT_PRECISION_INT8,
    },
}
_INTEGERS = ("page_size", "seed")

OnNonfinite = Literal["raise", "skip"]
Validation = Literal["full", "gradients", "none"]
Precision = Literal["float32", "bfloat16", "int8"]


class CommonOptions(TypedDict, total=False):
    learning_rate: float
    weight_decay: float
    maximize: bool
    maximum_gradient_norm: float | None
    spike_factor: float | None
    max_consecutive_skips: int | None
    on_nonfinite: OnNonfinite
    validation: Validation
    state_storage: Literal["contiguous", "paged"]
    page_size: int
    state_precision: Precision
    state_spill: str | os.PathLike[str] | None
    seed: int
    stream: Any


T = TypeVar("T")


class Option(Generic[T]):
    """An option that can change between steps, declared on the optimizer's class."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.c_name = name, ffi.new("char[]", name.encode())

    def to_c(self, value: Any) -> float:
        raise NotImplementedError

    def from_c(self, value: float) -> T:
        raise NotImplementedError

    def read(self, optimizer: "Optimizer", group: int) -> T:
        return self.from_c(optimizer._query("double", lib.rt_adam_get_option, group, self.c_name))

    def write(self, optimizer: "Optimizer", group: int, value: T) -> None:
        optimizer._call(lib.rt_adam_set_option, group, self.c_name, self.to_c(value))

    @overload
    def __get__(self, optimizer: None, owner: type) -> Self: ...
    @overload
    def __get__(self, optimizer: "Optimizer", owner: type) -> T: ...
    def __get__(self, optimizer: "Optimizer | None", owner: type) -> Self | T:
        return self if optimizer is None else self.read(optimizer, lib.RT_ALL_GROUPS)

    def __set__(self, optimizer: "Optimizer", value: T) -> None:
        self.write(optimizer, lib.RT_ALL_GROUPS, value)


class Number(Option[float]):
    def to_c(self, value: Any) -> float:
        return number(self.name, value)

    def from_c(self, value: float) -> float:
        return value


class Flag(Option[bool]):
    def to_c(self, value: Any) -> int:
        if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
            raise InvalidArgumentError(f"{self.name} must be True or False, not {shown(value)}")
        return int(value)

    def from_c(self, value: float) -> bool:
        return bool(value)


class Limit(Option[float | None]):
    """A positive number, or None for no limit, which librift takes as infinity."""

    def to_c(self, value: Any) -> float:
        if value is None:
            return math.inf
        limit = number(self.name, value)
        if limit in (0, math.inf):  # librift would read 0 as a request for the default
            raise InvalidArgumentError(
                f"{self.name} is {limit:g}; it must be finite and above 0, or None"
            )
        return limit

    def from_c(self, value: float) -> float | None:
        return None if value == math.inf else value


class CountLimit(Limit):
    def from_c(self, value: float) -> int | None:
        return None if value == math.inf else int(value)


_RATE_SCALE = Number()
_RATE_SCALE.__set_name__(Group, "learning_rate_scale")


def options_of(rule: "type[Optimizer]") -> dict[str, Option[Any]]:
    members = (member for base in reversed(rule.__mro__) for member in vars(base).values())
    return {member.name: member for member in members if isinstance(member, Option)}


def _find(rule: "type[Optimizer]", name: str) -> Option[Any] | None:
    option = _RATE_SCALE if name == _RATE_SCALE.name else getattr(rule, name, None)
    return option if isinstance(option, Option) else None


class GroupOptions:
    """The options of one of an optimizer's groups, as attributes to read and set."""

    __slots__ = ("_index", "_optimizer")
    _index: int
    _optimizer: "Optimizer"

    def __init__(self, optimizer: "Optimizer", index: int) -> None:
        object.__setattr__(self, "_optimizer", optimizer)
        object.__setattr__(self, "_index", index)

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupOptions, (self._optimizer, self._index)

    def _option(self, name: str) -> Option[Any]:
        option = None if name.startswith("_") else _find(type(self._optimizer), name)
        if option is None:
            raise AttributeError(f"a group has no option {name!r}")
        return option

    def __getattr__(self, name: str) -> Any:
        return self._option(name).read(self._optimizer, self._index)

    def __setattr__(self, name: str, value: Any) -> None:
        self._option(name).write(self._optimizer, self._index, value)


class Groups(Sequence[GroupOptions]):
    """An optimizer's groups. Each is made on demand, so that indexing takes constant time."""

    def __init__(self, optimizer: "Optimizer", count: int) -> None:
        self._optimizer, self._indices = optimizer, range(count)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[position] for position in self._indices[index])
        return GroupOptions(self._optimizer, self._indices[index])


class NativeOptions:
    """`struct` is an rt_adam_options, valid while this object lives."""

    def __init__(
        self, rule: "type[Optimizer]", given: Mapping[str, Any], groups: list[Group]
    ) -> None:
        self.struct = struct = ffi.new("rt_adam_options*")
        check(rule._initialize_options(struct, ffi.sizeof("rt_adam_options")))
        changeable, self._spill = options_of(rule), None
        for name, value in given.items():
            if name in changeable:
                setattr(struct, name, changeable[name].to_c(value))
            elif name in CHOICES:
                setattr(struct, name, choose(name, value, CHOICES[name]))
            elif name in _INTEGERS:
                setattr(struct, name, integer(name, value, "uint64_t"))
            elif name == "state_spill":
                self._spill = spill_place(value)
            else:
                known = ", ".join([*changeable, *CHOICES, *_INTEGERS, "state_spill", "stream"])
                raise InvalidArgumentError(f"{rule.__name__} has no option {name!r}, only {known}")
        if self._spill is not None:
            struct.state_spill = self._spill_text = ffi.new("char[]", os.fsencode(self._spill))
        overrides = []
        for index, group in enumerate(groups):
            for name, value in group.overrides.items():
                option = _find(rule, name)
                if option is None:
                    raise InvalidArgumentError(f"a group of {rule.__name__} cannot set {name!r}")
                overrides.append((index, option.c_name, option.to_c(value)))
        struct.overrides = self._overrides = ffi.new("rt_override[]", overrides)
        struct.override_count, struct.group_count = len(overrides), len(groups)

    def fixed(self) -> dict[str, Any]:
        """The options that cannot change later."""
        chosen = {name: name_of(getattr(self.struct, name), CHOICES[name]) for name in CHOICES}
        integers = {name: getattr(self.struct, name) for name in _INTEGERS}
        return {**chosen, **integers, "state_spill": self._spill}


def spill_place(value: Any) -> str | None:
    """A path object is always a directory, even one that is named "host"."""
    if value is None or (isinstance(value, str) and value in ("host", "")):
        return value
    return str(path_of(value, 'state_spill, unless it is None or "host",').absolute())
