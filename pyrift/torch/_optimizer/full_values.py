"""A 16-bit model's values in float32, as training follows them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from pyrift._arrays.reader import LEFT, describe, locate_plain
from pyrift._arrays.streams import Ordered
from pyrift._ffi.native import check, ffi, lib
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.member import check_matches
from pyrift.torch._state.fields import AVERAGE
from pyrift.torch._state.portable import remainder_in
from pyrift.torch._state.running import has_average
from pyrift.torch._state.watch import Entry, state_for_step
from pyrift.torch._tensors import (
    TORCH,
    check_memory,
    dense_strides,
    is_distributed,
    is_laid_out,
    is_wrapper,
    local,
    native_device,
    row_of,
)

if TYPE_CHECKING:
    from pyrift.torch._optimizer.optimizer import Optimizer

_HALVES = torch.bfloat16, torch.float16


def full_values(
    optimizers: Sequence["Optimizer"],
    parameters: dict[str, Tensor],
    model: Module | None,
    device: torch.device | str | None,
) -> dict[str, Any]:
    """Of the `model`'s `state_dict`, or else of the `parameters`, which are by name."""
    with ExitStack() as locks:
        for each in optimizers:
            locks.enter_context(each._lock)
        state = {
            id(key): entry
            for each in optimizers
            for key, entry in state_for_step(each).items()
            if isinstance(key, Tensor) and entry
        }
        is_averaged = any(each._history.is_averaged for each in optimizers)
        items = parameters if model is None else _items_of(model, optimizers, state)
        made: dict[int, Tensor] = {}  # by id, so that tied weights stay tied
        for name, item in list(items.items()):
            if isinstance(item, Tensor):
                if id(item) not in made:
                    full = _full_value(item, name, state.get(id(item)) or {}, is_averaged)
                    made[id(item)] = full if device is None else full.to(device)
                items[name] = made[id(item)]
        return items


def _items_of(
    model: Module, optimizers: Sequence["Optimizer"], state: Mapping[int, Entry]
) -> dict[str, Any]:
    """Its `state_dict`, unless that has values whose remainders cannot be found here."""
    if any(each._zero() for each in optimizers):
        raise InvalidArgumentError(
            "under ZeroRedundancyOptimizer a rank has only its share of the remainders; call "
            "full_values() without the model on each"
        )
    items = model.state_dict(keep_vars=True)
    listed = set(map(id, items.values()))
    for name, parameter in model.named_parameters():
        if parameter.dtype in _HALVES and state.get(id(parameter)) and id(parameter) not in listed:
            raise InvalidArgumentError(
                f"the model's state_dict does not have {name!r} itself, as under "
                "FullyShardedDataParallel; call full_values() without the model"
            )
    return items


def _full_value(parameter: Tensor, name: str, entry: Entry, is_averaged: bool) -> Tensor:
    value = parameter.detach()
    if value.dtype not in _HALVES:
        return value.clone()
    if is_averaged and has_average(entry):
        average: Tensor = entry[AVERAGE]
        return average.to(value.device, torch.float32, copy=True)
    remainder: Any = remainder_in(parameter, entry)
    if remainder is None or not local(value).numel():
        return value.float()
    check_matches(parameter, remainder, f"the remainder of {name!r}")
    joined = _joined(local(value), local(remainder), name)
    if not is_distributed(value):
        return joined
    spread = torch.empty_like(value, dtype=torch.float32)
    local(spread).data = joined
    return spread


def _joined(value: Tensor, remainder: Tensor, name: str) -> Tensor:
    device = native_device(value.device)
    if _are_plain(value, remainder):
        full = torch.empty_like(value, dtype=torch.float32)
    else:
        strides = dense_strides(value)
        full = torch.empty_strided(value.shape, strides, dtype=torch.float32, device=value.device)
        value = _like(value, full, f"the value of {name!r}")
        remainder = _like(remainder, full, f"the remainder of {name!r}")
    arrays = ffi.new("rt_array[]", list(map(row_of, (value, remainder, full))))
    with Ordered(device, [TORCH]) as stream:
        check(lib.rt_join_remainder(device, stream, arrays, arrays + 1, arrays + 2))
    return full


def _are_plain(value: Tensor, remainder: Tensor) -> bool:
    """A quick check. False means that each has to go through `_like`."""
    return (
        locate_plain(value) is not None
        and LEFT not in describe([remainder])[0]
        and remainder.is_contiguous()
        and remainder.device == value.device
        and not remainder.data_ptr() % remainder.itemsize
    )


def _like(tensor: Tensor, pattern: Tensor, label: str) -> Tensor:
    """The tensor or a copy, on the device of `pattern` and laid out as that is."""
    if not is_wrapper(tensor):
        check_memory(tensor, label)
        if tensor.device == pattern.device and is_laid_out(tensor, pattern.stride()):
            return tensor
    return torch.empty_like(pattern, dtype=tensor.dtype).copy_(tensor)
