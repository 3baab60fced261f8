"""An optimizer's `state_dict`, on its way out and on its way in."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyrift.torch._callers import purpose_of_state_dict, state_dict_being_set
from pyrift.torch._optimizer.handle import check_options
from pyrift.torch._optimizer.names import named_parameters
from pyrift.torch._settings import DEFAULT_EXTRAS, Rule, Setting
from pyrift.torch._state.bound import copy_for_loading
from pyrift.torch._state.counters import count_in
from pyrift.torch._state.fields import CODES, ORDER, REMAINDER, SCALE
from pyrift.torch._state.portable import for_collectives, is_shard, with_byte_remainders
from pyrift.torch._state.slots import SlotMaker
from pyrift.torch._state.watch import Entry, note_saving
from pyrift.torch._state.whole import (
    check_nothing_is_dropped,
    group_with_vacancy,
    group_without_vacancy,
    with_vacancies,
    without_vacancies,
)
from pyrift.torch._tensors import local

# The number of successful steps, where the entries do not tell it. It is a key of the state_dict
# itself: torch.distributed.checkpoint would demand a key of an entry or a group from every file.
_STEP_COUNT = "step_count"


def most_steps(entries: Iterable[object]) -> int:
    """An entry without a count shows that there has been a step, at least."""
    steps = (entry.get("step", 1) for entry in entries if isinstance(entry, dict) and entry)
    return max((int(step) for step in steps if step is not None), default=0)


def _coded_keys(entry: Entry, keys: set[str]) -> list[str]:
    """Those of the entry's int8 slots, unless it has their numbers too."""
    slots = (key.removesuffix(CODES) for key in keys if key.endswith(CODES) and key in entry)
    coded = [slot + end for slot in slots if entry.get(slot) is None for end in (CODES, SCALE)]
    return [*coded, ORDER] if coded else []


def _widened(
    maker: SlotMaker, parameter: Tensor, name: str, fields: Entry, setting: Setting
) -> Entry:
    """int8 fields in the format of `maker`, "bfloat16", which loses nothing."""
    wide = maker.fit(parameter, name, fields, setting, is_saved=True)
    return {key: item for key, item in wide.items() if key in fields or key + CODES in fields}


def _without_blocks(entry: Entry, keys: set[str]) -> Entry:
    blocks = {key for key in keys if key.endswith((CODES, SCALE, ORDER))}
    return {key: item for key, item in entry.items() if key not in blocks}


def _is_blank(rule: Rule, entries: Iterable[object]) -> bool:
    """Whether no int8 slot holds anything but zeros.

    A distributed checkpoint is loaded into such a state, and must have every key of it. Those from
    version 0.1 lack the numbers that are now saved beside the codes.
    """
    dicts = (entry for entry in entries if isinstance(entry, dict))
    codes = (entry.get(slot + CODES) for entry in dicts for slot in rule.slots)
    return not any(each is not None and local(each).any() for each in codes)


def save_state(
    optimizer: torch.optim.Optimizer, rule: Rule, spill: object, step_count: int
) -> dict[str, Any]:
    """`step_count` is the number of successful steps. Copies go where the state is, by `spill`."""
    purpose, wide_maker = purpose_of_state_dict(), SlotMaker(rule, "bfloat16", spill)
    keys, setting = wide_maker.keys, rule.read(optimizer.defaults)

    # A distributed checkpoint is loaded by key, and a cast would misread an int8 remainder's unit.
    # Rules with a count are safe: another format fails to find its slots' keys in their int8 state.
    widens_remainders = purpose in ("parts", "whole") and not rule.keeps_count

    def needs_numbers(entries: Iterable[object]) -> bool:
        """Whether torch's optimizers would start afresh, in silence, from the codes alone.

        Those that keep a count raise a KeyError, unless their own blank slots fill the gap.
        """
        if purpose in ("whole", "to be filled in"):
            return purpose == "whole"
        is_fresh = purpose == "parts" and not step_count
        return not (rule.keeps_count or is_fresh or _is_blank(rule, entries))

    def exported(parameter: Tensor, name: str, entry: Entry, adds_numbers: bool) -> Entry:
        is_cut = is_shard(parameter)  # then its blocks are this rank's own
        chosen = _coded_keys(entry, keys) if is_cut or adds_numbers else []
        has_bytes = getattr(entry.get(REMAINDER), "dtype", None) == torch.int8
        if has_bytes and (is_cut or widens_remainders):
            chosen.append(REMAINDER)
        if chosen:
            fields = {key: entry.get(key) for key in chosen}
            wide = _widened(wide_maker, parameter, name, fields, setting)
            entry = (_without_blocks(entry, keys) if is_cut else entry) | wide
        entry = for_collectives(parameter, entry, keys)
        return with_vacancies(parameter, entry, keys) if purpose == "to be filled in" else entry

    def complete(_: object, saved: dict[str, Any]) -> None:
        state, entries = saved["state"], []
        adds_numbers = needs_numbers(state.values())
        for packed, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            for name in DEFAULT_EXTRAS:
                packed.pop(name, None)
            for key, parameter in zip(packed["params"], group["params"], strict=True):
                if isinstance(entry := state.get(key), dict):
                    state[key] = exported(parameter, f"parameter {key}", entry, adds_numbers)
                    entries.append(entry)
        if purpose == "to be filled in":
            saved["param_groups"] = list(map(group_with_vacancy, saved["param_groups"]))
        if step_count > most_steps(entries):
            saved[_STEP_COUNT] = step_count

    note_saving(optimizer)
    with optimizer.register_state_dict_post_hook(complete, prepend=True):  # before the caller's
        return torch.optim.Optimizer.state_dict(optimizer)


def load_state(
    optimizer: torch.optim.Optimizer,
    state_dict: dict[str, Any],
    rule: Rule,
    maker: SlotMaker,
    set_step_count: Callable[[int], None],
) -> None:
    """Copies in what pyrift or torch saved, or refuses it and changes nothing."""
    loaded: dict[Any, Any] = {}
    step_count = 0

    # torch would alias or cast the state, so it is taken out after the caller's hooks have
    # seen it, and put in place before they look again.
    def take_out(_: object, saved: dict[str, Any]) -> dict[str, Any] | None:
        nonlocal step_count
        sizes = [[len(g["params"]) for g in s] for s in (saved["param_groups"], own)]
        if sizes[0] != sizes[1]:
            return None  # for torch to refuse
        groups = list(map(partial(_loadable, optimizer), saved["param_groups"], own))
        settings = list(map(rule.read, groups))
        check_options(settings, DEFAULT_EXTRAS)
        others = dict(saved["state"])
        if (given := state_dict_being_set()) is not None:
            check_nothing_is_dropped(rule.slots, given, vars(optimizer)["state"].values())
            has_slots = any(setting.own_slots for setting in settings)
            is_int8 = maker.options[0] == "int8"
            others = with_byte_remainders(others, may_lack_codes=is_int8 and not has_slots)
        keys = (key for group in groups for key in group["params"])
        for key, (parameter, name, group) in zip(keys, named_parameters(own), strict=True):
            if key in others:
                entry = others.pop(key)
                if isinstance(entry, dict):
                    present = vars(optimizer)["state"].get(parameter) or {}
                    entry = without_vacancies(parameter, entry, present, maker.keys)
                loaded[parameter] = copy_for_loading(
                    rule, maker, parameter, entry, settings[group], name
                )
        step_count = count_in({"step": saved.get(_STEP_COUNT)}, _STEP_COUNT)
        step_count = max(step_count, most_steps(loaded.values()))
        loaded.update(others)  # the caller's own keys
        return {**saved, "state": {}, "param_groups": groups}

    def put_in(_: object) -> None:
        optimizer.state.update(loaded)
        set_step_count(step_count)

    own = optimizer.param_groups
    with (
        optimizer.register_load_state_dict_pre_hook(take_out),
        optimizer.register_load_state_dict_post_hook(put_in, prepend=True),
    ):
        torch.optim.Optimizer.load_state_dict(optimizer, state_dict)


def _loadable(
    optimizer: torch.optim.Optimizer, saved: dict[str, Any], own: dict[str, Any]
) -> dict[str, Any]:
    """Old files lack keys, and `capturable` is a fact about the optimizer that saved."""
    group = optimizer.defaults | group_without_vacancy(saved)
    if "capturable" in group or "capturable" in own:
        group["capturable"] = own.get("capturable", False)
    return group
