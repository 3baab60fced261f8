"""Loading through `set_state_dict` with `full_state_dict=True`, whatever format the file has.

torch asks the optimizer for its own `state_dict` and replaces the items that the file has too. The
other items stay, and the file's other keys reach only the ranks that have read it. So where the two
formats differ, the optimizer would get its own blank slots back as if they had been saved.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from pyrift.torch._state.fields import CODES, ORDER, REMAINDER, SCALE
from pyrift.torch._state.slots import decoded, is_integer
from pyrift.torch._state.watch import Entry
from pyrift.torch._tensors import is_distributed


def with_vacancies(parameter: Tensor, entry: Entry, keys: Collection[str]) -> Entry:
    """The entry with an empty place for each of the `keys` that a file may have.

    A DTensor's own items stay, for they tell torch how to cut up the file's.
    """
    own = (entry[key] for key in keys if key != ORDER and isinstance(entry.get(key), Tensor))
    # torch wants all of a state_dict on one device, which for spilled state is the host.
    vacancy = torch.empty(0, dtype=torch.bool, device=next(own, parameter).device)
    vacancies = dict.fromkeys(("step", *sorted(keys)), vacancy)
    return vacancies | entry if is_distributed(parameter) else entry | vacancies


def _is_vacancy(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool and item.shape == (0,)


def without_vacancies(parameter: Tensor, entry: Entry, present: Entry, keys: set[str]) -> Entry:
    """What the file had for the parameter or, if it had nothing, the `present` state."""
    filled = {key: item for key, item in entry.items() if not _is_vacancy(item)}
    if len(filled) < len(entry) and filled.keys().isdisjoint({"step", *keys}):
        return present | filled
    return _cut_up(parameter, filled) if is_distributed(parameter) else filled


def _cut_up(parameter: Tensor, entry: Entry) -> Entry:
    """Turns the int8 slots of a parameter that was not sharded into this rank's numbers."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(parameter, DTensor)
    whole = (key for key, item in entry.items() if is_integer(item) and not is_distributed(item))
    slots = [key.removesuffix(CODES) for key in whole if str(key).endswith(CODES)]
    for slot in slots:
        mesh, placements = parameter.device_mesh, parameter.placements
        numbers = decoded(entry, slot).bfloat16()
        entry[slot] = distribute_tensor(numbers, mesh, placements, src_data_rank=None)
        del entry[slot + CODES], entry[slot + SCALE]
    if slots and is_integer(entry.get(REMAINDER)):  # a broadcast casts it to the type it replaces
        entry[REMAINDER] = entry[REMAINDER].to(torch.int8)
    return entry
