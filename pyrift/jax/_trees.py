"""Names a pytree's leaves, and sorts them into groups."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
from jax.tree_util import KeyPath, all_leaves, keystr

from pyrift.errors import InvalidArgumentError


@final
class Group:
    """The leaves for which `selects(name, leaf)` is true, with overrides as in `pyrift.Group`."""

    __slots__ = ("overrides", "selects")

    def __init__(self, selects: Callable[[str, Any], object], **overrides: float | bool) -> None:
        if not callable(selects):
            raise InvalidArgumentError("a group takes a function of a leaf's name and the leaf")
        self.selects, self.overrides = selects, overrides


def refuse_learning_rate(parameters: Any, rule: str) -> None:
    """optax takes a rate or a schedule where pyrift takes the pytree, and a number is a pytree."""
    is_rate = isinstance(parameters, int | float | np.generic)
    if is_rate or (callable(parameters) and all_leaves([parameters])):
        raise InvalidArgumentError(
            f"the first argument is the parameters, not a learning rate as in optax: write "
            f"{rule}(parameters, learning_rate=...). To train one number, put it in a list"
        )


def names_of(paths: Sequence[KeyPath[Any]]) -> list[str]:
    """Such as "layers.0.weight", or "['layers'][0]['weight']" where that would be ambiguous."""
    plain = [keystr(path, simple=True, separator=".") if path else "0" for path in paths]
    counts = Counter(plain)
    usable = {name for name in plain if name and name.isprintable() and counts[name] == 1}
    names, taken = [], set(usable)
    for path, name in zip(paths, plain, strict=True):
        if name not in usable:
            name = keystr(path)
            while name in taken:  # a custom node may repeat a key
                name += "+"
            taken.add(name)
        names.append(name)
    return names


def sort_into(
    groups: Sequence[Group], leaves: dict[str, Any]
) -> list[tuple[list[str], dict[str, float | bool]]]:
    """Each group's names and overrides. A leaf joins the first that selects it, or a last one."""
    if not isinstance(groups, Sequence) or not all(isinstance(each, Group) for each in groups):
        raise InvalidArgumentError("groups must be a list of pyrift.jax.Group")
    members = []
    # A Python float, such as a dropout rate, has no `ndim` for a group's function to read.
    remaining = {
        name: np.float64(leaf) if isinstance(leaf, float) else leaf for name, leaf in leaves.items()
    }
    for index, group in enumerate(groups):
        names = [name for name, leaf in remaining.items() if group.selects(name, leaf)]
        if not names:
            raise InvalidArgumentError(f"group {index} selects no float leaf that is still free")
        members.append((names, group.overrides))
        for name in names:
            del remaining[name]
    return [*members, (list(remaining), {})] if remaining else members
