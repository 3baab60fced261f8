"""The rules. Where torch has the class, ours derives from it, for its defaults and its checks."""

from dataclasses import replace
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import pyrift
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.names import named_parameters
from pyrift.torch._optimizer.optimizer import Optimizer
from pyrift.torch._settings import CommonExtras, Extras, Rule
from pyrift.torch._state.factors import check_whole

__all__ = ["SGD", "Adafactor", "Adagrad", "Adam", "AdamW", "Lion", "RMSprop"]


class Adam(Optimizer, torch.optim.Adam):
    """`torch.optim.Adam`, with a step that is all or nothing.

    `pyrift.Adam` has the equations and the paper.

    >>> import torch
    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = Adam([weight], lr=0.1, max_grad_norm=1)
    >>> (weight @ torch.tensor([3.0, -4.0])).backward()
    >>> optimizer.step()
    >>> weight.detach(), optimizer.last_step.gradient_norm
    (tensor([0.9000, 1.1000]), 5.0)
    """

    _rule = Rule(
        lambda group: pyrift.AdamW if group.get("decoupled_weight_decay") else pyrift.Adam,
        numbers=("lr", "betas", "eps", "weight_decay"),
        flags=("amsgrad", "maximize"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **extras: Unpack[CommonExtras],
    ) -> None:
        super().__init__(
            params,
            extras,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )


class AdamW(Optimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, with a step that is all or nothing.

    `pyrift.AdamW` has the equations and the paper.

    >>> import torch
    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0])
    >>> AdamW([weight], lr=0.1, weight_decay=0.5).step()
    >>> weight.detach()
    tensor([0.8500])
    """

    _rule = replace(Adam._rule, native=lambda _: pyrift.AdamW)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[CommonExtras],
    ) -> None:
        super().__init__(
            params,
            extras,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )


class SGD(Optimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with a step that is all or nothing.

    `pyrift.SGD` has the equations and the paper.

    >>> import torch
    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0])
    >>> SGD([weight], lr=0.1).step()
    >>> weight.detach()
    tensor([0.7000])
    """

    _rule = Rule(
        lambda _: pyrift.SGD,
        numbers=("lr", "momentum", "dampening", "weight_decay"),
        flags=("nesterov", "maximize"),
        keeps_count=False,
        takes_sparse=True,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(
            params,
            extras,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )


class RMSprop(Optimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, with a step that is all or nothing.

    `pyrift.RMSProp` has the equations and the paper.

    >>> import torch
    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.tensor([100.0])
    >>> RMSprop([weight]).step()
    >>> weight.detach()
    tensor([0.9000])
    """

    _rule = Rule(
        lambda _: pyrift.RMSProp,
        numbers=("lr", "alpha", "eps", "weight_decay", "momentum"),
        flags=("centered", "maximize"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **extras: Unpack[CommonExtras],
    ) -> None:
        super().__init__(
            params,
            extras,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )


class Adagrad(Optimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, with a step that is all or nothing.

    `pyrift.Adagrad` has the equations and the paper.

    >>> import torch
    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0])
    >>> Adagrad([weight], lr=0.5, initial_accumulator_value=16).step()
    >>> weight.detach()
    tensor([0.7000])
    """

    _rule = Rule(
        lambda _: pyrift.Adagrad,
        numbers=("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"),
        flags=("maximize",),
        takes_sparse=True,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(
            params,
            extras,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        # torch's constructor has made the sums already, in the parameters' own types.
        if self.state_precision != "float32" or self.state_spill is not None:
            self.state.clear()
        maker, setting = self._slot_maker(), self._rule.read(self.defaults)
        for parameter, entry in self.state.items():
            if parameter.element_size() < 4:
                # The remainder too: a distributed checkpoint loads only the keys that it finds.
                entry.update(maker.fit(parameter, "", {}, setting, is_saved=False))
                entry["sum"].fill_(initial_accumulator_value)


class Adafactor(Optimizer, torch.optim.Adafactor):
    """`torch.optim.Adafactor`, with a step that is all or nothing. No parameter may be sharded.

    `pyrift.Adafactor` has the equations and the paper. `eps` is its `epsilon1` and `epsilon2`, and
    `d` is its `update_threshold`.

    >>> import torch
    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0])
    >>> Adafactor([weight]).step()
    >>> weight.detach()
    tensor([0.9900])
    """

    _rule = Rule(
        lambda _: pyrift.Adafactor,
        numbers=("lr", "beta2_decay", "eps", "d", "weight_decay"),
        flags=("maximize",),
        has_two_epsilons=True,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(
            params,
            extras,
            lr=lr,
            beta2_decay=beta2_decay,
            eps=eps,
            d=d,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
        )
        for parameter, name, _ in named_parameters(self.param_groups):
            if parameter.requires_grad:
                check_whole(self._rule.name, parameter, name)


class Lion(Optimizer):
    """Lion, with the first arguments and the state of `lion_pytorch.Lion`.

    `pyrift.Lion` has the equations and the paper.

    >>> import torch
    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.tensor([-0.1])
    >>> Lion([weight], lr=0.1, weight_decay=0.5).step()
    >>> weight.detach()
    tensor([1.0500])
    """

    _rule = Rule(
        lambda _: pyrift.Lion,
        numbers=("lr", "betas", "weight_decay"),
        flags=("maximize",),
        keeps_count=False,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        if lr < 0:  # which only a scheduler may bring about
            raise InvalidArgumentError(f"lr is {lr}; it must be at least 0")
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, extras, defaults)
