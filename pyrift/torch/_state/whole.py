"""Loading through `set_state_dict` with `full_state_dict=True`, whatever format the file has.

torch asks the optimizer for its own `state_dict` and replaces the items that the file has too. The
other items stay, and the file's other keys reach only the ranks that have read it. So where the two
formats differ, the optimizer would get its own blank slots back as if they had been saved.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from pyrift.errors import InvalidArgumentError
from pyrift.torch._state.fields import AVERAGE, AVERAGE_COUNT, CODES, ORDER, SCALE
from pyrift.torch._state.slots import decoded, is_integer
from pyrift.torch._state.watch import Entry
from pyrift.torch._tensors import is_distributed

_NOT_IN_FILE = "not in the file"  # torch takes no objects but tensors, numbers and strings


def group_with_vacancy(group: dict[str, Any]) -> dict[str, Any]:
    """The group with a place for the file's `ema_decay`, a key that not every group has."""
    return {"ema_decay": _NOT_IN_FILE} | group


def group_without_vacancy(group: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in group.items() if item is not _NOT_IN_FILE}


def with_vacancies(parameter: Tensor, entry: Entry, keys: Collection[str]) -> Entry:
    """The entry with an empty place for each of the `keys` that a file may have.

    A DTensor's own items stay, for they tell torch how to cut up the file's.
    """
    own = (entry[key] for key in keys if key != ORDER and isinstance(entry.get(key), Tensor))
    # torch wants all of a state_dict on one device, which for spilled state is the host.
    vacancy = torch.empty(0, dtype=torch.bool, device=next(own, parameter).device)
    vacancies = dict.fromkeys(("step", *sorted(keys)), vacancy)
    merged = vacancies | entry if is_distributed(parameter) else entry | vacancies
    return merged | {AVERAGE_COUNT: vacancy}


def _is_vacancy(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool and item.shape == (0,)


def without_vacancies(parameter: Tensor, entry: Entry, present: Entry, keys: set[str]) -> Entry:
    """What the file had for the parameter or, if it had nothing, the `present` state."""
    filled = {key: item for key, item in entry.items() if not _is_vacancy(item)}
    if len(filled) < len(entry) and filled.keys().isdisjoint({"step", *keys}):
        return present | filled
    if not is_distributed(parameter):
        return filled
    if _is_vacancy(entry.get(AVERAGE_COUNT)):  # then the average is the optimizer's own
        filled.pop(AVERAGE, None)
    return _cut_up(parameter, filled, keys)


def _cut_up(parameter: Tensor, entry: Entry, keys: set[str]) -> Entry:
    """Takes this rank's numbers from the slots that torch has left whole, such as int8 ones."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(parameter, DTensor)
    whole = (key for key, item in entry.items() if is_integer(item) and not is_distributed(item))
    for slot in [key.removesuffix(CODES) for key in whole if str(key).endswith(CODES)]:
        entry[slot] = decoded(entry, slot).bfloat16()
        del entry[slot + CODES], entry[slot + SCALE]
    mesh, placements = parameter.device_mesh, parameter.placements
    for key in entry.keys() & keys - {ORDER}:
        item = entry[key]
        if isinstance(item, Tensor) and not is_distributed(item) and item.shape == parameter.shape:
            entry[key] = distribute_tensor(item, mesh, placements, src_data_rank=None)
    return entry


def check_nothing_is_dropped(
    slots: Iterable[str], flat: Iterable[str], own: Iterable[Entry]
) -> None:
    """From the keys of a `flat` state_dict, torch takes only those that the `own` entries have."""
    offered = {key.rpartition(".")[2] for key in flat if key.startswith("state.")}
    taken = {key for entry in own for key in entry}
    for slot in slots:
        forms = {slot, slot + CODES}
        if forms & offered and forms & taken and not forms & offered & taken:
            raise InvalidArgumentError(
                f"the flattened state_dict has {slot!r} in another format than this optimizer, so "
                "torch has left it out: load it with the state_precision that saved it, or with "
                '"bfloat16" for int8 shards, and change that afterwards'
            )
