"""One parameter that is being stepped."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyrift._arrays.overlap import find_overlap
from pyrift._arrays.reader import NO_LAYOUT, locate_plain, pack_layout
from pyrift._arrays.torch import has_memory
from pyrift._arrays.torch_private import for_summing
from pyrift._arrays.views import HOST
from pyrift.errors import InvalidArgumentError
from pyrift.torch._tensors import (
    TYPE_CODES,
    check_memory,
    dense_strides,
    footprint,
    is_broadcast,
    is_distributed,
    is_laid_out,
    is_wrapper,
    local,
    native_device,
    placement_of,
)


class Member:
    """Holds the parameter but not its memory, which the caller may move or free between steps."""

    is_empty = False
    is_waiting = False  # for its first gradient, and with no state until then
    # A value that librift cannot write in place is stepped in a copy, which has memory only during
    # a step.
    stand_in: Tensor | None = None

    def __init__(self, parameter: Tensor, name: str, position: int, group: int) -> None:
        self.parameter, self.name, self.position, self.group = parameter, name, position, group
        if locate_plain(parameter) and parameter.dtype in TYPE_CODES:
            self.device, self.strides = parameter.device, parameter.stride()
        else:
            self._examine(local(parameter), f"the value of {name!r}")
        self.ordinal = local(parameter).get_device()  # -1 on the CPU

    def _examine(self, value: Tensor, label: str) -> None:
        if value.dtype not in TYPE_CODES:
            raise InvalidArgumentError(
                f"{label} is {value.dtype}; it must be bfloat16, float16, float32, float64, "
                "complex64 or complex128"
            )
        if value.layout != torch.strided or value.is_nested:
            raise InvalidArgumentError(f"{label} is sparse or nested; it must be dense")
        is_wrapped = is_wrapper(value)
        if not is_wrapped:
            check_memory(value, label)
        if not (value.is_cpu or value.is_cuda):
            raise InvalidArgumentError(f"{label} is on {value.device}, not the cpu or a CUDA GPU")
        self.is_empty = value.numel() == 0
        self.device, self.strides = value.device, dense_strides(value)
        is_direct = not is_wrapped and is_laid_out(value, self.strides, at_any_address=value.is_cpu)
        if not (self.is_empty or is_direct):
            if is_broadcast(value):
                raise InvalidArgumentError(f"{label} is broadcast, but has to be written")
            with torch.inference_mode(False):
                self.stand_in = self._empty(value.dtype)
            if is_wrapped:
                _check_can_be_copied(value, self.stand_in, label)

    def _empty(self, dtype: torch.dtype) -> Tensor:
        shape = local(self.parameter).shape
        return torch.empty_strided(shape, self.strides, dtype=dtype, device=self.device)

    def fill_stand_in(self) -> None:
        assert self.stand_in is not None
        self.stand_in.untyped_storage().resize_(self.stand_in.nbytes)
        self.stand_in.copy_(local(self.parameter).detach())

    def write_stand_in_back(self) -> None:
        if self.stand_in is not None:
            local(self.parameter).detach().copy_(self.stand_in)

    def free_stand_in(self) -> None:
        assert self.stand_in is not None
        self.stand_in.untyped_storage().resize_(0)

    @property
    def value(self) -> Tensor:
        """The tensor that librift writes."""
        return local(self.parameter) if self.stand_in is None else self.stand_in

    def gradient_layout(self) -> bytes:
        """What the reader is to require of a gradient that need not go through `flat_gradient`."""
        if is_distributed(value := self.parameter):
            return NO_LAYOUT
        device = HOST if self.ordinal < 0 else native_device(self.device)
        return pack_layout(device, value.shape, self.strides, is_complex=value.is_complex())

    def flat_gradient(self, gradient: Tensor, takes_sparse: bool) -> Tensor:
        """The gradient's local part, or a copy that lists its elements as the value does."""
        label = f"the gradient of {self.name!r}"
        check_matches(self.parameter, gradient, label)
        value, gradient = self.value, local(gradient)
        if gradient.device != value.device:
            raise InvalidArgumentError(f"{label} is on {gradient.device}, not {value.device}")
        if gradient.layout != torch.strided:
            if not takes_sparse:
                raise RuntimeError(
                    f"{label} is sparse, and this rule does not support sparse gradients"
                )
            gradient = for_summing(gradient).to_dense()
        is_wrapped = is_wrapper(gradient)
        if not is_wrapped:
            check_memory(gradient, label)
        is_native = gradient.dtype in TYPE_CODES and gradient.is_complex() == value.is_complex()
        if is_native and not is_wrapped and is_laid_out(gradient, self.strides):
            return gradient
        copy = self._empty(gradient.dtype if is_native else value.dtype)
        copy.copy_(gradient.detach())
        return copy


def _check_can_be_copied(value: Tensor, stand_in: Tensor, label: str) -> None:
    """Tries both ways on a clone, since a failure after the step would leave it half made."""
    try:
        stand_in.copy_(value.detach())
        value.detach().clone().copy_(stand_in)
    except Exception as error:
        raise InvalidArgumentError(
            f"{label} is a {type(value).__name__}, which cannot be copied to and from a plain "
            f"tensor ({error}); train it with torch's optimizer, inside pyrift.torch.Guarded"
        ) from error


def check_stand_ins_apart(members: Sequence[Member]) -> None:
    """Refuses overlap with a value of which librift sees only a copy."""
    for device in {member.device for member in members if member.stand_in is not None}:
        own = [m for m in members if m.device == device and has_memory(local(m.parameter))]
        if pair := find_overlap([footprint(local(member.parameter)) for member in own]):
            a, b = (own[index].name for index in pair)
            raise InvalidArgumentError(f"the values of {a!r} and {b!r} share memory")


def check_matches(parameter: Tensor, tensor: Any, label: str) -> None:
    """Refuses a gradient or a slot that does not cover the same elements as the value."""
    if not isinstance(tensor, Tensor):
        raise InvalidArgumentError(f"{label} is a {type(tensor).__name__}, not a tensor")
    placement, pairs = placement_of(parameter), [(tensor, parameter)]
    if placement_of(tensor) != placement:
        raise InvalidArgumentError(
            f"{label} is distributed as {placement_of(tensor)}, not {placement}"
        )
    if placement is not None:
        pairs.append((local(tensor), local(parameter)))
    for own, expected in pairs:
        if own.shape != expected.shape:
            raise InvalidArgumentError(
                f"{label} has shape {tuple(own.shape)}, not {tuple(expected.shape)}"
            )
    if tensor.is_complex() and not parameter.is_complex():
        raise InvalidArgumentError(f"{label} is complex, but its value is real")
