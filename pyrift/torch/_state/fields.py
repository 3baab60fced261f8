"""A rule's slots, and the arrays that store them, as librift describes them.

A slot is one number per element that a rule keeps, such as `exp_avg`. A field is one stored array:
a slot, the scales of an int8 slot, or the remainder of a 16-bit value.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from pyrift._ffi.native import check, decode, lib, name_of, new_struct, query
from pyrift._optimizer.description import describe_slots, find_rule, running_numbers_of
from pyrift._optimizer.options import CHOICES, Precision
from pyrift._optimizer.state import STATE_TYPES
from pyrift.torch._tensors import TYPE_CODES

# An int8 slot has a key of its own, so that no code written for torch takes it for numbers. Its
# blocks follow the parameter's memory; ORDER lists those axes, since files may not keep strides.
CODES, SCALE, ORDER, REMAINDER = "_codes", "_scale", "block_order", "remainder"
AVERAGE, AVERAGE_COUNT = "ema", "ema_count"  # a slot and a running number of every rule


class Field(NamedTuple):
    slot: str | None  # None for the remainder
    dtype: torch.dtype
    block_size: int  # the parameter's elements per element of the field


def slots_of(rule: str) -> dict[str, str | None]:
    """Each with the option that turns it on, or None if it is always kept.

    Factors are left out: the slot that they take the place of stands for them.
    """
    slots = describe_slots(find_rule(rule))
    return {slot.name: slot.enabled_by for slot in slots if not slot.averaged_axis}


def factors_in(rule: str) -> tuple[str, ...]:
    """The slots that a matrix keeps in place of the rule's first, if it has such."""
    return tuple(slot.name for slot in describe_slots(find_rule(rule)) if slot.averaged_axis)


def running_of(rule: str) -> list[str]:
    """The names of the state that is one number per parameter."""
    return running_numbers_of(find_rule(rule))


@functools.cache
def fields_of(rule: str, value_type: torch.dtype, precision: Precision) -> Mapping[str, Field]:
    """The fields of all the rule's slots, by their keys in a parameter's state."""
    # State may be loaded for a parameter whose type the first step will refuse.
    value_code = TYPE_CODES.get(value_type, lib.RT_FLOAT32)
    kind = find_rule(rule), value_code, CHOICES["state_precision"][precision]
    info, fields = new_struct("rt_field_info"), {}
    for index in range(query("uint64_t", lib.rt_state_field_count, *kind)):
        check(lib.rt_describe_state_field(*kind, 0, index, info))
        name, slot = decode(info.name), decode(info.slot) if info.slot else None
        dtype = getattr(torch, name_of(info.dtype, STATE_TYPES))
        key = name + CODES if name == slot and not dtype.is_floating_point else name
        fields[key] = Field(slot, value_type if value_type.is_complex else dtype, info.block_size)
    return fields
