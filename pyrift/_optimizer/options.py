"""Options as Python attributes. Their defaults and ranges are librift's."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload

import numpy as np

from pyrift._ffi.native import (
    check,
    choose,
    decode,
    encode,
    ffi,
    integer,
    lib,
    name_of,
    new_struct,
    number,
    path_of,
    shown,
)
from pyrift._optimizer.description import describe_rule, find_rule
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
_ALL_GROUPS = int(ffi.cast("uint64_t", lib.RT_ALL_GROUPS))  # as an rt_override names them

OnNonfinite = Literal["raise", "skip"]
Validation = Literal["full", "gradients", "none"]
Precision = Literal["float32", "bfloat16", "int8"]


T = TypeVar("T")


class Option(Generic[T]):
    """An option that can change between steps, as an attribute of the optimizer's class."""

    def __init__(self, name: str) -> None:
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
        if limit == math.inf:
            raise InvalidArgumentError(f"{self.name} is inf; it must be finite, or None")
        return limit

    def from_c(self, value: float) -> float | None:
        return None if value == math.inf else value


class CountLimit(Limit):
    def from_c(self, value: float) -> int | None:
        return None if value == math.inf else int(value)


# The guard belongs to no rule, so librift does not list these among a rule's options.
_GUARD_OPTIONS = Limit("spike_factor"), CountLimit("max_consecutive_skips")


class RuleOptions:
    """The options of one of librift's rules, as librift describes them."""

    def __init__(self, name: str) -> None:
        self._c_name = encode(name, "a rule's name")
        code, info = find_rule(name), new_struct("rt_option_info")
        self.name = name
        self.of_optimizer: dict[str, Option[Any]] = {}
        self.of_groups: dict[str, Option[Any]] = {}  # librift refuses those that no group may set
        self.defaults: dict[str, Any] = {}
        for index in range(describe_rule(code).option_count):
            check(lib.rt_describe_option(code, index, info))
            kind = Flag if info.is_flag else Limit if info.most == math.inf else Number
            option = self.of_groups[decode(info.name)] = kind(decode(info.name))
            if info.is_for_optimizer:
                self._add(option, info.default_value)
        struct = self.new_struct()
        for limit in _GUARD_OPTIONS:
            self._add(limit, getattr(struct, limit.name))
        self.defaults |= _fixed_in(struct, None)

    def _add(self, option: Option[Any], default: float) -> None:
        self.of_optimizer[option.name] = option
        self.defaults[option.name] = option.from_c(default)

    def new_struct(self) -> Any:
        """An rt_adam_options with the rule's defaults."""
        struct = ffi.new("rt_adam_options*")
        check(lib.rt_rule_options_init(struct, ffi.sizeof("rt_adam_options"), self._c_name))
        return struct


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
        option = None if name.startswith("_") else self._optimizer._rule.of_groups.get(name)
        if option is None:
            raise AttributeError(f"a group has no option {name!r}")
        return option

    def __getattr__(self, name: str) -> Any:
        return self._option(name).read(self._optimizer, self._index)

    def __setattr__(self, name: str, value: Any) -> None:
        option, optimizer = self._option(name), self._optimizer
        with optimizer._lock:
            option.write(optimizer, self._index, value)
            optimizer._overrides[self._index][name] = option.read(optimizer, self._index)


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
        described, self._spill = rule._rule, None
        self.struct = struct = described.new_struct()
        by_name = []
        for name, value in given.items():
            if option := described.of_optimizer.get(name):
                by_name.append((_ALL_GROUPS, option.c_name, option.to_c(value)))
            elif name in CHOICES:
                setattr(struct, name, choose(name, value, CHOICES[name]))
            elif name in _INTEGERS:
                setattr(struct, name, integer(name, value, "uint64_t"))
            elif name == "state_spill":
                self._spill = spill_place(value)
            else:
                known = ", ".join([*described.defaults, "stream", "capturable"])
                raise InvalidArgumentError(f"{rule.__name__} has no option {name!r}, only {known}")
        if self._spill is not None:
            struct.state_spill = self._spill_text = ffi.new("char[]", os.fsencode(self._spill))
        self.overrides: list[dict[str, Any]] = [{} for _ in groups]  # as plain numbers and flags
        for index, group in enumerate(groups):
            for name, value in group.overrides.items():
                option = described.of_groups.get(name)
                if option is None:
                    raise InvalidArgumentError(f"a group of {rule.__name__} cannot set {name!r}")
                by_name.append((index, option.c_name, converted := option.to_c(value)))
                self.overrides[index][name] = option.from_c(converted)
        struct.overrides = self._by_name = ffi.new("rt_override[]", by_name)
        struct.override_count, struct.group_count = len(by_name), len(groups)

    def fixed(self) -> dict[str, Any]:
        """The options that cannot be set later."""
        return _fixed_in(self.struct, self._spill)


def _fixed_in(struct: Any, spill: str | None) -> dict[str, Any]:
    chosen = {name: name_of(getattr(struct, name), CHOICES[name]) for name in CHOICES}
    integers = {name: getattr(struct, name) for name in _INTEGERS}
    return {**chosen, **integers, "state_spill": spill}


def spill_place(value: Any) -> str | None:
    """A path object is always a directory, even one that is named "host"."""
    if value is None or (isinstance(value, str) and value in ("host", "")):
        return value
    return str(path_of(value, 'state_spill, unless it is None or "host",').absolute())
