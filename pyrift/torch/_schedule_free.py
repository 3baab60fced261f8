"""Schedule-Free AdamW, with the arguments and the modes of the `schedulefree` package."""

from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import pyrift
from pyrift.errors import InvalidArgumentError
from pyrift.torch import _callers
from pyrift.torch._optimizer.modes import TRAIN_MODE, set_mode
from pyrift.torch._optimizer.optimizer import Optimizer
from pyrift.torch._settings import Extras, Rule
from pyrift.torch._state.watch import Entry, state_for_step

# The package keeps these in each group. Here a parameter has its own, in its state.
_PACKAGE_KEYS = "k", "weight_sum", "lr_max", "scheduled_lr"


class AdamWScheduleFree(Optimizer):
    """`schedulefree.AdamWScheduleFree`, with a step that is all or nothing.

    `pyrift.AdamWScheduleFree` has the equations and the paper.

    Call `train()` before stepping, and `eval()` before evaluating or exporting the model. The mode
    is saved with the state, so a checkpoint of both model and optimizer may be made in either.

    >>> import torch
    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.ones(1)
    >>> optimizer = AdamWScheduleFree([weight], lr=0.1)
    >>> optimizer.train()
    >>> optimizer.step(), optimizer.step()
    (None, None)
    >>> optimizer.eval()
    >>> weight.detach()
    tensor([0.8500])
    """

    _rule = Rule(
        lambda _: pyrift.AdamWScheduleFree,
        numbers=("lr", "betas", "eps", "weight_decay", "warmup_steps", "r", "weight_lr_power"),
        flags=("maximize",),
        has_modes=True,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        if lr < 0:  # which only a scheduler may bring about
            raise InvalidArgumentError(f"lr is {lr}; it must be at least 0")
        defaults: dict[str, Any] = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        defaults |= {"warmup_steps": warmup_steps, "r": r, "weight_lr_power": weight_lr_power}
        defaults |= {"foreach": foreach, "maximize": maximize, TRAIN_MODE: False}
        self._holding_z: list[Tensor] = []  # loaded from the package, and not yet converted
        super().__init__(params, extras, defaults)

    @property
    def training(self) -> bool:
        return bool(self.param_groups[0][TRAIN_MODE])

    def train(self) -> None:
        """Moves the parameters to where gradients are taken, unless they are there."""
        self._enter(trains=True)

    def eval(self) -> None:
        """Moves the parameters to the average, which is the better model, unless they are there."""
        self._enter(trains=False)

    def _enter(self, *, trains: bool) -> None:
        with self._lock:
            if trains != self.training:
                self._convert_z()
                set_mode(self, trains=trains)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, or none. Refused in eval mode."""
        if self._holding_z:
            self._check_can_step()
            self._convert_z()
        return super().step(closure)

    def _check_can_step(self) -> None:
        if not (self.training or _callers.is_making_state()):
            raise InvalidArgumentError(
                "the optimizer is in eval mode: call its train() before the forward pass"
            )
        super()._check_can_step()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group[TRAIN_MODE] = self.training
        for key in _PACKAGE_KEYS:
            param_group.pop(key, None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in what this class or the package's saved, or refuses it and changes nothing."""
        with self.register_load_state_dict_pre_hook(_from_package):
            super().load_state_dict(state_dict)
        self._find_z()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._holding_z = []
        self._find_z()

    def _find_z(self) -> None:
        state = state_for_step(self)
        self._holding_z[:] = (p for p in self._parameters() if "z" in state.get(p, ()))

    def _convert_z(self) -> None:
        """Turns the package's "z" into "z_offset", which is relative to the parameter's value.

        This cannot be done at the load, since the model may be loaded after the optimizer.
        """
        with self._lock:
            for parameter in self._holding_z:
                entry = self.state[parameter]
                if "z" in entry:
                    wide = torch.promote_types(parameter.dtype, torch.float32)
                    z, value = entry["z"].detach(), parameter.detach()
                    offset = z.to(value.device, wide) - value.to(wide)
                    # In eval mode the values are x, and z - x is z - y over beta1.
                    entry["z_offset"] = offset if self.training else offset / (1 + entry["x_share"])
                    del entry["z"]
            self._holding_z.clear()


def _from_package(_: object, saved: dict[str, Any]) -> dict[str, Any]:
    state, groups = dict(saved["state"]), []
    for group in saved["param_groups"]:
        groups.append({key: item for key, item in group.items() if key not in _PACKAGE_KEYS})
        for key in group["params"] if "k" in group else ():
            if "z" in state.get(key, ()):
                state[key] = _entry_from_package(state[key], group)
    return saved | {"state": state, "param_groups": groups}


def _entry_from_package(entry: Entry, group: dict[str, Any]) -> Entry:
    """The entry keeps the package's "z", with a "z_offset" of zeros, until `_convert_z`."""
    beta1 = group["betas"][0]
    numbers = {"weight_sum": group["weight_sum"], "lr_max": max(group["lr_max"], 0)}
    numbers["x_share"] = (1 - beta1) / beta1 if beta1 else 0  # the load refuses such a beta1
    running = {key: torch.tensor(float(x), dtype=torch.float64) for key, x in numbers.items()}
    return entry | running | {"step": group["k"], "z_offset": torch.zeros_like(entry["z"])}
