"""The slots and running numbers of librift's rules, as librift describes them."""

from typing import Any, NamedTuple

from pyrift._ffi.native import check, decode, encode, lib, new_struct, query


class Slot(NamedTuple):
    """State with one number per element of a parameter, or per row or column if it is a factor."""

    name: str
    enabled_by: str | None  # the option that turns it on, or None if it is always kept
    averaged_axis: int  # the axis along which a factor holds means; 0 for any other slot


def find_rule(name: str) -> int:
    return int(query("rt_rule", lib.rt_find_rule, encode(name, "a rule's name")))


def describe_rule(rule: int) -> Any:
    info = new_struct("rt_rule_info")
    check(lib.rt_describe_rule(rule, info))
    return info


def describe_slots(rule: int) -> list[Slot]:
    info, slots = new_struct("rt_slot_info"), []
    for index in range(describe_rule(rule).slot_count):
        check(lib.rt_describe_slot(rule, index, info))
        option = decode(info.enabled_by) if info.enabled_by else None
        slots.append(Slot(decode(info.name), option, info.averaged_axis))
    return slots


def running_numbers_of(rule: int) -> list[str]:
    """The names of a rule's state that is one float64 per parameter."""
    indices = range(describe_rule(rule).running_count)
    return [decode(query("char*", lib.rt_describe_running_number, rule, n)) for n in indices]


def shape_of_factor(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """An empty parameter has empty factors."""
    lengths = list(shape)
    lengths[axis] = min(lengths[axis], 1)
    return tuple(lengths)


_RULES = range(query("int32_t", lib.rt_rule_count))
RUNNING_NUMBERS = {name for rule in _RULES for name in running_numbers_of(rule)}
FACTORS = {name: axis for rule in _RULES for name, _, axis in describe_slots(rule) if axis}
