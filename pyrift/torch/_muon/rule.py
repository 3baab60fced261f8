"""torch's Muon on pyrift's step."""

from typing import Any, Literal, Unpack

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

import pyrift
from pyrift.errors import InvalidArgumentError
from pyrift.torch._callers import enclosing_deepspeed
from pyrift.torch._optimizer.binding import Binding
from pyrift.torch._optimizer.names import named_parameters
from pyrift.torch._optimizer.optimizer import Optimizer
from pyrift.torch._settings import Extras, ParamGroup, Rule, Setting

Coefficients = tuple[float, float, float] | Literal["polar_express"]

COEFFICIENTS = 3.4445, -4.775, 2.0315
_COEFFICIENT_NAMES = "coefficient_a", "coefficient_b", "coefficient_c"
_ADJUSTMENTS = None, "original", "match_rms_adamw"


class _MuonRule(Rule):
    """Its keys are torch's, three of which librift takes in another form."""

    _in_native_form = Rule(
        lambda _: pyrift.Muon,
        numbers=("lr", "weight_decay", "momentum", "eps", "iterations", *_COEFFICIENT_NAMES),
        flags=("nesterov", "stacked", "polar_express", "match_rms_adamw"),
    )

    def read(self, group: ParamGroup) -> Setting:
        coefficients, adjustment = group["ns_coefficients"], group["adjust_lr_fn"]
        is_named = isinstance(coefficients, str)
        if coefficients != "polar_express" if is_named else len(coefficients) != 3:
            raise InvalidArgumentError(
                f'ns_coefficients is {coefficients!r}; it must be 3 numbers or "polar_express"'
            )
        if adjustment not in _ADJUSTMENTS:
            raise InvalidArgumentError(
                f"adjust_lr_fn is {adjustment!r}; it must be one of {_ADJUSTMENTS}"
            )
        native = {
            **dict(
                zip(_COEFFICIENT_NAMES, COEFFICIENTS if is_named else coefficients, strict=True)
            ),
            "iterations": group["ns_steps"],
            "polar_express": is_named,
            "match_rms_adamw": adjustment == "match_rms_adamw",
        }
        return self._in_native_form.read({**group, **native})


class _OfAnyRank(torch.optim.Muon):
    """Has torch's constructor check the options, but not the parameters: it takes only 2 axes."""

    def __init__(self, params: ParamsT, stacked: bool, **options: Any) -> None:
        checked = torch.optim.Muon([{"params": []}], **options).defaults
        torch.optim.Optimizer.__init__(self, params, checked | {"stacked": stacked})


class Muon(Optimizer, _OfAnyRank):
    """`torch.optim.Muon`, with a step that is all or nothing. See also `muon_with_adamw`.

    `pyrift.Muon` has the equations and the papers.

    A parameter with more than two axes is a matrix of its first axis by all the others. With
    `stacked`, which a group may set, it is a stack of matrices in its last two, as experts are.
    `ns_coefficients="polar_express"` takes that method's coefficients, which differ by step.

    >>> import torch
    >>> weight = torch.zeros(2, 2, requires_grad=True)
    >>> weight.grad = torch.tensor([[100.0, 0.0], [0.0, -1.0]])
    >>> Muon([weight], lr=1).step()
    >>> weight.detach().round()
    tensor([[-1.,  0.],
            [ 0.,  1.]])
    """

    _rule = _MuonRule(
        lambda _: pyrift.Muon,
        numbers=("lr", "weight_decay", "momentum", "eps", "ns_steps", "ns_coefficients"),
        flags=("nesterov", "stacked", "adjust_lr_fn"),
        keeps_count=False,
        orthogonalizes=True,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        stacked: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        # A group's options are compared as plain numbers, so an array becomes a tuple.
        if to_list := getattr(ns_coefficients, "tolist", None):
            ns_coefficients = tuple(to_list())
        super().__init__(
            params,
            extras,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            stacked=stacked,
        )
        for parameter, name, _ in named_parameters(self.param_groups):
            if not is_lazy(parameter) and parameter.dim() < 2:
                raise InvalidArgumentError(
                    f"Muon only supports 2D parameters and those with more axes, but {name!r} has "
                    f"shape {tuple(parameter.shape)}; muon_with_adamw takes a whole model"
                )

    def _bind(self, *arguments: Any, **keywords: Any) -> Binding:
        if enclosing_deepspeed():
            raise InvalidArgumentError(
                "Muon needs whole matrices, which DeepSpeed's ZeRO flattens: shard with fully_shard"
            )
        if any(each.is_complex() and each.grad is not None for each in self._parameters()):
            raise RuntimeError("Muon does not support complex parameters")
        return super()._bind(*arguments, **keywords)
