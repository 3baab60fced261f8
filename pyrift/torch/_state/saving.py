"""An optimizer's `state_dict`, on its way out and on its way in."""

from collections.abc import Callable
from typing import Any

import torch

from pyrift.torch._optimizer.binding import named_parameters
from pyrift.torch._optimizer.handle import check_options
from pyrift.torch._settings import DEFAULT_EXTRAS, Rule
from pyrift.torch._state.bound import copy_for_loading
from pyrift.torch._state.slots import SlotMaker
from pyrift.torch._state.watch import State, note_saving


def save_state(optimizer: torch.optim.Optimizer, rule: Rule, step_count: int) -> dict[str, Any]:
    """`step_count` is the number of successful steps."""
    note_saving(optimizer)
    saved = torch.optim.Optimizer.state_dict(optimizer)
    for group in saved.get("param_groups", ()):
        for name in DEFAULT_EXTRAS:
            group.pop(name, None)
    return saved


def load_state(
    optimizer: torch.optim.Optimizer,
    state_dict: dict[str, Any],
    rule: Rule,
    maker: SlotMaker,
    set_step_count: Callable[[int], None],
) -> None:
    """Copies in what pyrift or torch saved, or refuses it and changes nothing."""
    loaded: State = {}

    # torch would alias or cast the state, so it is taken out after the caller's hooks have
    # seen it, and put in place before they look again.
    def take_out(_: object, saved: dict[str, Any]) -> dict[str, Any] | None:
        sizes = [[len(g["params"]) for g in s] for s in (saved["param_groups"], own)]
        if sizes[0] != sizes[1]:
            return None  # for torch to refuse
        groups = [_loadable(optimizer, group) for group in saved["param_groups"]]
        settings = list(map(rule.read, groups))
        check_options(settings, vars(optimizer))
        others = dict(saved["state"])
        keys = (key for group in groups for key in group["params"])
        for key, (parameter, name, group) in zip(keys, named_parameters(own), strict=True):
            if key in others:
                entry = others.pop(key)
                loaded[parameter] = copy_for_loading(
                    rule, maker, parameter, entry, settings[group], name
                )
        return {**saved, "state": others, "param_groups": groups}

    def put_in(_: object) -> None:
        optimizer.state.update(loaded)
        counts = (int(entry.get("step") or 0) for entry in loaded.values())
        set_step_count(max(counts, default=0))

    own = optimizer.param_groups
    with (
        optimizer.register_load_state_dict_pre_hook(take_out),
        optimizer.register_load_state_dict_post_hook(put_in, prepend=True),
    ):
        torch.optim.Optimizer.load_state_dict(optimizer, state_dict)


def _loadable(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """Old files lack keys, and `capturable` is a fact about the optimizer that saved."""
    return optimizer.defaults | group | ({"capturable": False} if "capturable" in group else {})
