"""Swaps the average into the parameters, and their own values back."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from torch import Tensor, clear_autocast_cache
from torch.autograd.graph import increment_version
from torch.nn import Module

from pyrift._ffi.interrupts import carry_through
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.member import check_matches
from pyrift.torch._optimizer.names import named_parameters, parameters_in
from pyrift.torch._ranks.copies import drop_gathered_copies, send_share_to_all
from pyrift.torch._state.fields import AVERAGE
from pyrift.torch._state.running import has_average
from pyrift.torch._state.spill import Spill
from pyrift.torch._tensors import is_wrapper, local

if TYPE_CHECKING:
    from pyrift.torch._optimizer.optimizer import Optimizer


@contextmanager
def averaged(optimizers: Sequence["Optimizer"], model: Module | None) -> Iterator[None]:
    """The values are restored from a copy, so the state is untouched and nothing is rounded."""
    originals: list[tuple[Tensor, Tensor]] = []
    swapped: list[Optimizer] = []

    def overwrite(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        # Even a rank whose shards are all empty has to gather again, since the others will.
        drop_gathered_copies([p for each in optimizers for p in each._parameters()], model)
        for parameter, source in pairs:  # not under no_grad, which Ctrl-C can leave on
            local(parameter).detach().copy_(source.detach())
        increment_version([parameter for parameter, _ in pairs])
        clear_autocast_cache()  # inside its block, autocast reuses its casts of the values

    def put_back() -> None:
        overwrite(originals)
        for each in swapped:
            each._history.is_averaged = False
        swapped.clear()

    try:
        with ExitStack() as locks:
            for each in optimizers:
                locks.enter_context(each._lock)
                each._history.check_average_is_out()
            averages = [pair for each in optimizers for pair in _averages_of(each)]
            if not (averages or any(map(has_decay, optimizers))):
                raise InvalidArgumentError("the optimizer keeps no average; give it an ema_decay")
            replaced = {id(parameter) for parameter, _ in averages}
            for each in optimizers:
                originals += _copies_for(each, replaced)
            for each in optimizers:
                swapped.append(each)
                each._history.is_averaged = True
            overwrite(averages)
            for each in optimizers:
                if zero := each._zero():
                    send_share_to_all(zero, each._parameters())
        try:
            yield
        finally:
            put_back()  # a first try, since Ctrl-C could land on the way into carry_through
    finally:
        if swapped:
            carry_through(put_back)


def has_decay(optimizer: "Optimizer") -> bool:
    return any(group.get("ema_decay") for group in (optimizer.defaults, *optimizer.param_groups))


def _averages_of(optimizer: "Optimizer") -> Iterator[tuple[Tensor, Tensor]]:
    state = optimizer.state
    for parameter, name, _ in named_parameters(optimizer.param_groups):
        entry = state.get(parameter) or {}
        if has_average(entry):
            check_matches(parameter, entry[AVERAGE], f"the {AVERAGE} of {name!r}")
            yield parameter, local(entry[AVERAGE])


def _copies_for(optimizer: "Optimizer", replaced: set[int]) -> list[tuple[Tensor, Tensor]]:
    """Copies of the values, on the host or in the spill directory, so that a GPU needs no room.

    Under ZeroRedundancyOptimizer they cover the whole model, so that a rank can restore its values
    without the other ranks.
    """
    zero, place = optimizer._zero(), optimizer._slot_maker().place
    spill = None if place in (None, "host") else Spill(str(place))
    copies = []
    for parameter in parameters_in((zero or optimizer).param_groups):
        if not (zero or id(parameter) in replaced):
            continue
        value = local(parameter).detach()
        if is_wrapper(value):  # such as a quantized weight, which only its own kind holds exactly
            copy = value.clone()
        elif spill and value.is_cpu and value.numel():
            copy = spill.zeros(value.device, value.numel(), value.dtype).view(value.shape)
            copy.copy_(value)
        else:
            copy = value.to("cpu", copy=True)
        copies.append((parameter, copy))
    return copies
