"""The options of several optimizers, as a scheduler sees them.

OneCycleLR and CyclicLR write either "momentum" or "betas" in all groups, going by `defaults`. Where
some optimizers have the one and some the other, they are shown "momentum".
"""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


def shared_defaults(optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """A scheduler takes an option in `defaults` to be in every group."""
    first, *others = (each.defaults for each in optimizers)
    shared = {name: value for name, value in first.items() if all(name in o for o in others)}
    rest = [each.defaults for each in optimizers if not _has_only_betas(each)]
    if rest and all("momentum" in each for each in rest):
        shared["momentum"] = rest[0]["momentum"]
    return shared


def take_momentum_as_beta(optimizers: Sequence[Optimizer]) -> None:
    """Copies a scheduler's momentum to the first of the betas, in the groups that go by those."""
    for each in filter(_has_only_betas, optimizers):
        for group in each.param_groups:
            if "base_momentum" in group:  # which those two schedulers leave there
                group["betas"] = group["momentum"], *group["betas"][1:]


def _has_only_betas(optimizer: Optimizer) -> bool:
    return "betas" in optimizer.defaults and "momentum" not in optimizer.defaults
