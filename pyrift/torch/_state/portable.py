"""State in the types that torch's collectives, checkpoint tools and optimizers can take.

Keys stay the same and numbers keep their values, because torch.distributed.checkpoint loads a file
by key into a fresh `state_dict`, and casts what it finds.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pyrift._arrays.torch_private import is_flat_shard
from pyrift.torch._state.fields import AVERAGE, CODES, ORDER, REMAINDER
from pyrift.torch._state.watch import Entry
from pyrift.torch._tensors import is_distributed, local

# Added to the magnitude of a remainder that is saved as float32. It tells such a one from one that
# a torch optimizer has cast to float32 and then left behind, and a cast to an integer drops it.
_MARK = 0.25


def is_shard(parameter: Tensor) -> bool:
    """Whether the parameter's state may be loaded cut up otherwise than it was saved."""
    return is_distributed(parameter) or is_flat_shard(parameter)


def name_coded_slots(parameter: Tensor, entry: Entry) -> None:
    """Gives a shard's int8 slots a None under the keys that their numbers are saved by.

    From a flattened `state_dict`, torch takes only the keys that the optimizer's state has.
    """
    if ORDER in entry and is_shard(parameter):
        for key in [key for key in entry if str(key).endswith(CODES)]:
            entry.setdefault(key.removesuffix(CODES), None)


def for_collectives(parameter: Tensor, entry: Entry, keys: set[str]) -> Entry:
    """The entry, or a copy whose fields (`keys`) can be gathered and broadcast.

    Neither gloo nor NCCL has int16, and FullyShardedDataParallel needs one float type throughout.
    A process with no peers is spared the copy.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return entry
    has_one_type = is_flat_shard(parameter) and (REMAINDER in entry or AVERAGE in entry)
    changed = {}
    for key in entry.keys() & keys:
        item = entry[key]
        if not isinstance(item, Tensor):
            continue
        if has_one_type:
            wide = item.to(torch.promote_types(parameter.dtype, torch.float32))
            is_integer = not item.is_floating_point()
            changed[key] = (wide.abs() + _MARK).copysign_(wide) if is_integer else wide
        elif item.dtype == torch.int16:
            changed[key] = item.int()
        elif key == ORDER:  # set_state_dict wants all but scalars on one device
            changed[key] = item.to(parameter.device)
    return entry | changed if changed else entry


def narrowed(item: object) -> object:
    """Undoes `for_collectives` for an int16 field."""
    return item.short() if isinstance(item, Tensor) and item.dtype == torch.int32 else item


def with_byte_remainders(state: dict[Any, Any], *, may_lack_codes: bool) -> dict[Any, Any]:
    """Gives int8 remainders their type back, where a load has cast them to a wider one.

    An int8 remainder's unit is 256 times a wider one's. So one that was widened for saving is a
    multiple of 256, and if all of an int8 state's fit in a byte, they have only been cast. A state
    is int8 if it has codes. SGD without momentum has none, and counts as int8 if `may_lack_codes`.
    """

    def has_type(item: object, *dtypes: torch.dtype) -> bool:
        return isinstance(item, Tensor) and item.dtype in dtypes

    entries = {key: entry for key, entry in state.items() if isinstance(entry, dict)}
    items = (pair for entry in entries.values() for pair in entry.items())
    has_codes = any(
        str(k).endswith(CODES) and has_type(x, torch.int8, torch.uint8) for k, x in items
    )
    if not (has_codes or may_lack_codes):
        return state
    changed = {}
    for key, entry in entries.items():
        if has_type(entry.get(REMAINDER), torch.int16, torch.int32):
            narrow = entry[REMAINDER].to(torch.int8)
            if (local(narrow) != local(entry[REMAINDER])).any():
                return state
            changed[key] = entry | {REMAINDER: narrow}
    return state | changed


def remainder_in(parameter: Tensor, entry: Entry) -> object:
    """The entry's remainder, or None if it has none that still belongs to the value.

    Code written for torch knows no remainder. It leaves one behind when it resizes a parameter, and
    torch's optimizers cast it to the parameter's type and step on without it.
    """
    item = entry.get(REMAINDER)
    if not isinstance(item, Tensor):
        return item or None  # set_state_dict gives {} for a key that a flattened state lacks
    # Whoever resizes int8 state knows pyrift's keys, so there a wrong shape is an error.
    if item.shape != parameter.shape and not any(str(key).endswith(CODES) for key in entry):
        return None
    if not item.is_floating_point():
        return narrowed(item)
    if item.dtype != torch.float32 or item.is_meta:
        return None
    # A flat shard's padding has no mark, nor has an integer that was loaded into its state_dict.
    is_ours = is_flat_shard(parameter) or bool((local(item).frac().abs() == _MARK).all())
    return item.short() if is_ours else None
