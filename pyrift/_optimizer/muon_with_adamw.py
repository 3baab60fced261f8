"""One optimizer for a whole model: Muon for its hidden matrices, and AdamW for the rest."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from pyrift._ffi.native import shown
from pyrift._optimizer.joint import JointOptimizer
from pyrift._optimizer.optimizer import Optimizer
from pyrift._optimizer.parameters import Group, Parameters, collect, value_of, view_of_value
from pyrift._optimizer.roles import NO_HIDDEN_MATRIX, Role, role_of
from pyrift._optimizer.rules import AdamW, Muon
from pyrift.errors import InvalidArgumentError

# The rule for each role, and the overrides that it needs there.
_TREATMENTS: dict[Role, tuple[type[Optimizer], dict[str, Any]]] = {
    Role.MATRIX: (Muon, {}),
    Role.STACK: (Muon, {"stacked": True}),
    Role.TABLE: (AdamW, {}),
    Role.VECTOR: (AdamW, {"weight_decay": 0.0}),
}
_ONLY_ADAMW = {"beta1", "beta2", "epsilon", "amsgrad"}
_ONLY_MUON = Muon._rule.of_groups.keys() - AdamW._rule.of_groups.keys()


def muon_with_adamw(
    parameters: Parameters,
    *,
    also_adamw: str | Iterable[str] = (),
    stacks: str | Iterable[str] = (),
    **options: Any,
) -> JointOptimizer:
    """Steps hidden matrices by Muon, and embeddings, heads and vectors by AdamW, as one optimizer.

    Muon's updates are scaled to the size of AdamW's, so one rate and one decay serve both. Vectors
    do not decay. Embeddings and heads are known by their names, such as "embed.weight", "wte" or
    "lm_head". `also_adamw` names others, and `stacks` names the values whose leading axes count
    layers or experts. A name also stands for all that go on from it with a dot.

    `options` are those of both rules, and `epsilon` is AdamW's. `weight_decay` is 0.1 and
    `maximum_gradient_norm` 1 by default. `optimizers` then holds the Muon, and the AdamW if any
    parameter is left for it.

    >>> import numpy as np
    >>> model = {"embed": np.ones((9, 4)), "hidden": np.ones((6, 4)), "bias": np.ones(6)}
    >>> muon, adamw = muon_with_adamw(model, learning_rate=0.01).optimizers
    >>> muon.parameter_names, adamw.parameter_names
    (('hidden',), ('embed', 'bias'))
    """
    names, items, group_indices, groups = collect(parameters)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidArgumentError(f"two parameters are named {repeated[0]!r}")
    tables, stacked = _named("also_adamw", also_adamw, names), _named("stacks", stacks, names)
    options = {"weight_decay": 0.1, "maximum_gradient_norm": 1.0, "match_rms_adamw": True} | options

    parts: dict[tuple[int, Role], dict[str, Any]] = {}  # by the caller's group and the role
    for name, item, group in zip(names, items, group_indices, strict=True):
        shape = view_of_value(value_of(item), name).shape
        outputs_last = groups[group].overrides.get("outputs_last", options.get("outputs_last"))
        role = role_of(name, shape, is_stack=name in stacked, outputs_last=bool(outputs_last))
        if name in tables and role is not Role.VECTOR:
            role = Role.TABLE
        parts.setdefault((group, role), {})[name] = item

    optimizers: list[Optimizer] = []
    for rule, foreign in (Muon, _ONLY_ADAMW), (AdamW, _ONLY_MUON):
        own = [
            Group(members, **_TREATMENTS[role][1] | _without(groups[group].overrides, foreign))
            for (group, role), members in parts.items()
            if _TREATMENTS[role][0] is rule
        ]
        if own:
            optimizers.append(rule(own, **_without(options, foreign)))
        elif rule is Muon:
            raise InvalidArgumentError(NO_HIDDEN_MATRIX)
    return JointOptimizer(optimizers, names)


def _without(options: Mapping[str, Any], foreign: set[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in foreign}


def _named(argument: str, given: str | Iterable[str], names: list[str]) -> set[str]:
    """The names that are given, or that go on with a dot from one that is."""
    unused = dict.fromkeys([given] if isinstance(given, str) else given)
    wanted, found = set(unused), set()
    for name in names:
        if not isinstance(name, str):
            raise InvalidArgumentError(f"a parameter's name must be a string, not {shown(name)}")
        ends = [dot.start() for dot in re.finditer(r"\.|$", name)]
        for start in wanted.intersection(name[:end] for end in ends):
            unused.pop(start, None)
            found.add(name)
    if unused:
        raise InvalidArgumentError(
            f"{argument} has {shown(next(iter(unused)))}, which names nothing"
        )
    return found
