"""The `state_dict`s of several optimizers as one, in the form that torch's tools expect."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

from pyrift.errors import InvalidArgumentError

Saved = dict[str, Any]

_REST = "optimizers"  # whatever each of them saved that belongs to no parameter


def joined(parts: Sequence[Saved]) -> Saved:
    state: dict[int, Any] = {}
    groups, rests, numbers = [], [], count()
    for part in parts:
        keys = [key for group in part["param_groups"] for key in group["params"]]
        renumbered, own = dict(zip(keys, numbers, strict=False)), part["state"]
        state |= {renumbered[key]: entry for key, entry in own.items() if key in renumbered}
        groups += [_renumbered(group, renumbered) for group in part["param_groups"]]
        rest = {name: item for name, item in part.items() if name not in ("state", "param_groups")}
        others = {key: entry for key, entry in own.items() if key not in renumbered}
        rests.append(rest | {"state": others} if others else rest)
    return {"state": state, "param_groups": groups} | ({_REST: rests} if any(rests) else {})


def split(saved: Saved, groups_of_each: Sequence[Sequence[Saved]]) -> list[Saved]:
    """Refuses groups that differ in number or size from those of the optimizers."""
    sizes = [len(group["params"]) for groups in groups_of_each for group in groups]
    if (saved_sizes := [len(group["params"]) for group in saved["param_groups"]]) != sizes:
        raise InvalidArgumentError(
            f"the state_dict has groups of {saved_sizes} parameters, and the optimizers {sizes}"
        )
    rests = saved.get(_REST) or [{}] * len(groups_of_each)
    remaining: Iterator[Saved] = iter(saved["param_groups"])
    parts = []
    for own, rest in zip(groups_of_each, rests, strict=True):
        groups = list(islice(remaining, len(own)))
        numbers = {key: n for n, key in enumerate(k for group in groups for k in group["params"])}
        state = {n: saved["state"][key] for key, n in numbers.items() if key in saved["state"]}
        groups = [_renumbered(group, numbers) for group in groups]
        parts.append(rest | {"state": rest.get("state", {}) | state, "param_groups": groups})
    return parts


def _renumbered(group: Saved, numbers: dict[Any, int]) -> Saved:
    return group | {"params": [numbers[key] for key in group["params"]]}
