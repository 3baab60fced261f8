"""What a checkpoint holds of an optimizer besides its state, and which of that a load takes.

An option that both optimizers were constructed with alike takes the value that the saved run had
come to. One that the caller constructed differently stays the caller's. So the same script resumes
exactly, and an edit to the script is respected.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pyrift._ffi.native import ffi, lib, new_struct
from pyrift._optimizer.optimizer import Optimizer
from pyrift._optimizer.options import NativeOptions
from pyrift._optimizer.parameters import Group

Options = dict[str, Any]
_GUARD_FIELDS = [name for name, _ in ffi.typeof("rt_guard").fields if name != "struct_size"]
_FOLLOWS = None  # in the place of an override, for a group that has none
_NO_SCALE = {"learning_rate_scale": 1.0}


class Settings(NamedTuple):
    options: Options
    overrides: list[Options]  # for each group
    guard: dict[str, Any]
    skipped_step_count: int


def settings_of(optimizer: Optimizer) -> Settings:
    guard = optimizer._guard()
    return Settings(
        optimizer.options,
        list(map(dict, optimizer._overrides)),
        {name: getattr(guard, name) for name in _GUARD_FIELDS},
        optimizer.skipped_step_count,
    )


def apply(settings: Settings, optimizer: Optimizer) -> None:
    groups = [Group([], **overrides) for overrides in settings.overrides]
    native = NativeOptions(type(optimizer), settings.options, groups)
    optimizer._call(lib.rt_adam_replace_options, native.struct)
    optimizer._overrides, optimizer._fixed_options = native.overrides, native.fixed()
    optimizer._call(lib.rt_adam_set_guard, new_struct("rt_guard", **settings.guard))
    optimizer._call(lib.rt_adam_set_skipped_step_count, settings.skipped_step_count)


def fields_of(optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's part of the file's metadata."""
    now = settings_of(optimizer)
    groups = zip(_members(optimizer), now.overrides, optimizer._constructed_overrides, strict=True)
    return {
        "options": now.options,
        "constructed_options": optimizer._constructed_options,
        "groups": [
            {"parameters": names, "overrides": overrides, "constructed_overrides": constructed}
            for names, overrides, constructed in groups
        ],
        "guard": now.guard,
        "skipped_step_count": now.skipped_step_count,
    }


def resumed(optimizer: Optimizer, saved: Mapping[str, Any]) -> Settings:
    """The settings that the optimizer is to have after a load. Version 1 files record none."""
    now = settings_of(optimizer)
    afresh = now.guard | {"reference": 0.0, "measured_steps": 0}
    if "constructed_options" not in saved:
        return now._replace(guard=afresh)
    ours, theirs = optimizer._constructed_options, saved["constructed_options"]
    taken = [
        name
        for name in (*optimizer._rule.of_optimizer, "seed")
        if name in theirs and ours[name] == theirs[name]
    ]
    if ours["seed"] is None:  # with no seed asked for, the random rounding goes on as it began
        taken.append("seed")
    guard = saved.get("guard", {})
    return Settings(
        now.options | {name: saved["options"][name] for name in taken},
        _resumed_overrides(optimizer, saved),
        {name: guard.get(name, default) for name, default in afresh.items()},
        saved.get("skipped_step_count", now.skipped_step_count),
    )


def _members(optimizer: Optimizer) -> list[list[str]]:
    binding = optimizer._open()
    members: list[list[str]] = [[] for _ in optimizer._overrides]
    for name, group in zip(binding.names, binding.group_indices, strict=True):
        members[group].append(name)
    return members


def _resumed_overrides(optimizer: Optimizer, saved: Mapping[str, Any]) -> list[Options]:
    """Groups are matched through their parameters, so they may be reordered, split or joined.

    A group takes an override only if the saved groups of all its parameters agree on it.
    """
    groups = saved["groups"]
    place_of = {name: place for place, group in enumerate(groups) for name in group["parameters"]}
    everyone = []
    for index, names in enumerate(_members(optimizer)):
        places = {place_of[name] for name in names if name in place_of}
        if not names and index < len(groups) and not groups[index]["parameters"]:
            places = {index}
        overrides = _NO_SCALE | optimizer._overrides[index]
        mentioned = set(overrides).union(*(groups[place]["overrides"] for place in places))
        for name in mentioned & optimizer._rule.of_groups.keys():
            ours = _as_constructed(
                name, optimizer._constructed_overrides[index], optimizer._constructed_options
            )
            theirs = {_history(name, groups[place], saved) for place in places}
            if len(theirs) == 1:
                began, came_to = theirs.pop()
                if began == ours:
                    overrides[name] = came_to
        everyone.append({name: value for name, value in overrides.items() if value is not _FOLLOWS})
    return everyone


def _history(name: str, group: Mapping[str, Any], saved: Mapping[str, Any]) -> tuple[Any, Any]:
    """How a saved group's option was constructed, and the override that it had come to."""
    began = _as_constructed(name, group["constructed_overrides"], saved["constructed_options"])
    return began, (_NO_SCALE | group["overrides"]).get(name, _FOLLOWS)


def _as_constructed(name: str, overrides: Options, options: Options) -> tuple[bool, Any]:
    """Whether a group began with an option of its own, and the value that it began with."""
    own = _NO_SCALE | overrides
    return name in own, own.get(name, options.get(name))
