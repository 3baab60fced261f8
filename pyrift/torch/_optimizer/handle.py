"""One rt_adam, which steps the parameters that share a device and a rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import pyrift
from pyrift._arrays.views import ABSENT, Row
from pyrift._ffi.native import check, ffi, lib
from pyrift._optimizer.binding import Shape, create_native
from pyrift._optimizer.multiplier import Multiplier
from pyrift._optimizer.options import NativeOptions
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.member import Member
from pyrift.torch._settings import (
    STORAGE_KEYWORDS,
    Setting,
    Unasked,
    in_torch_terms,
)
from pyrift.torch._tensors import TORCH, is_on_gpu, native_device, row_of

_NO_GRADIENTS = ffi.new("rt_array[]", 1)
IDLE = Setting(pyrift.SGD, (), {}, {"learning_rate_scale": 0.0})  # changes no value


class Handle:
    def __init__(
        self,
        members: Sequence[Member],
        settings: Mapping[int, Setting],
        extras: Mapping[str, Any],
        replicas: Sequence[bool],
    ) -> None:
        """`settings` are those of the members' groups, by their index among torch's."""
        self.members, self.count = members, len(members)
        self.parameters = [member.parameter for member in members]
        self.names = [member.name for member in members]
        self.gradients, self.rates = _NO_GRADIENTS, ffi.NULL
        self.slot_of_group = {group: slot for slot, group in enumerate(settings)}
        device = members[0].device
        self.gpu = native_device(device) if is_on_gpu(device) else None
        self.is_capturable = extras.get("capturable") or any(
            setting.is_capturable for setting in settings.values()
        )
        spill = None if members[0].is_empty else extras["state_spill"]
        self._has_state_on_host = self.gpu is not None and spill is not None
        parameters = (
            (
                each.name or "-",
                row_of(each.value),
                ABSENT,
                self.slot_of_group[each.group],
                replica,
                _shape_of(each),
            )
            for each, replica in zip(members, replicas, strict=True)
        )
        try:
            options = _native_options(list(settings.values()), {**extras, "state_spill": spill})
            options.struct.capturable = self.is_capturable
            options.struct.stream = self._current_stream()
            made = create_native(native_device(device), parameters, options.struct)
        except InvalidArgumentError as error:
            raise in_torch_terms(error) from None
        self.pointer = ffi.gc(made, lib.rt_adam_release)
        if next(iter(settings.values())).native is pyrift.Muon:
            self._multiplier = Multiplier(TORCH, native_device(device))
            self._multiplier.attach(self.pointer)

    def norms(self) -> list[float]:
        """Of each gradient in the latest step."""
        norms = ffi.new("double[]", self.count)
        check(lib.rt_adam_gradient_norms(self.pointer, norms, self.count))
        return list(norms)

    def reword(self, message: str) -> str:
        """For a subclass that shows librift something else than the caller's gradients."""
        return message

    def mark_stepped(self, have_been: Sequence[bool]) -> None:
        """Gives each parameter a count of 1 or 0, for a rule whose state keeps none."""
        counts = ffi.new("int64_t[]", list(have_been))
        addresses = (int(ffi.cast("uintptr_t", counts + index)) for index in range(self.count))
        keys = (f"step.{name}" for name in self.names)
        self.bind_state({k: (at, 1, lib.RT_INT64) for k, at in zip(keys, addresses, strict=True)})

    def bind_state(self, rows: Mapping[str, Row]) -> None:
        self._hand_over(lib.rt_adam_bind_state, rows)

    def load_state(self, rows: Mapping[str, Row]) -> None:
        """Converts host arrays into the bound ones."""
        self._hand_over(lib.rt_adam_load_state, rows)

    def _hand_over(self, function: Any, rows: Mapping[str, Row]) -> None:
        check(function(self.pointer, *state_arguments(rows)))

    def finish(self) -> None:
        """torch reads a host tensor at once, whatever the GPU has yet to write to it."""
        if self._has_state_on_host:
            check(lib.rt_adam_synchronize(self.pointer))

    def rebind(self, values: Sequence[torch.Tensor]) -> bool:
        """False if librift refuses."""
        rows, absent = list(map(row_of, values)), ffi.new("rt_array[]", self.count)
        return not lib.rt_adam_rebind(self.pointer, ffi.new("rt_array[]", rows), absent, self.count)

    def set_number(self, group: int, name: str, value: float) -> bool:
        """False if librift refuses. Groups that have no member here are passed over."""
        slot = self.slot_of_group.get(group)
        return slot is None or not lib.rt_adam_set_option(self.pointer, slot, name.encode(), value)

    def follow_stream(self) -> None:
        if self.gpu is not None:
            check(lib.rt_adam_set_stream(self.pointer, self._current_stream()))

    def _current_stream(self) -> Any:
        if self.gpu is None:
            return ffi.NULL
        return ffi.cast("void*", TORCH.current_stream(self.gpu))


def norms_by_name(
    handles: Sequence[Handle], norms_of: Callable[[Handle], list[float]], names: Mapping[int, str]
) -> dict[str, float]:
    """`names` are by the parameters' ids. A parameter that no handle has gets 0."""
    by_id: dict[int, float] = {}
    for handle in handles:
        by_id.update(zip(map(id, handle.parameters), norms_of(handle), strict=True))
    return {name: by_id.get(key, 0.0) for key, name in names.items()}


def state_arguments(rows: Mapping[str, Row]) -> tuple[Any, Any, int]:
    """The keys, arrays and count that librift takes. It has already checked the names."""
    keys = list(map(ffi.from_buffer, map(str.encode, rows)))  # bytes end in a hidden NUL
    return keys, ffi.new("rt_array[]", list(rows.values())), len(keys)


def _shape_of(member: Member) -> Shape:
    """librift sees a complex value as a vector of twice as many real numbers."""
    value = member.value
    return ((), ()) if value.is_complex() else (value.shape, member.strides)


def _native_options(settings: list[Setting], extras: Mapping[str, Any]) -> NativeOptions:
    names = "spike_factor", "max_consecutive_skips", "on_nonfinite", "validation", *STORAGE_KEYWORDS
    given = {name: extras[name] for name in names}
    given |= {"learning_rate": 1.0, "maximum_gradient_norm": extras["max_grad_norm"]}
    if given["validation"] == "none" and isinstance(given["on_nonfinite"], Unasked):
        del given["on_nonfinite"]
    groups = [pyrift.Group([], **setting.numbers, **setting.flags) for setting in settings]
    options = NativeOptions(settings[0].native, given, groups)
    options.struct.state_storage = lib.RT_STATE_BOUND
    return options


def empty_handle(
    settings: Sequence[Setting], extras: Mapping[str, Any], device: torch.device | str = "cpu"
) -> Handle:
    """A handle with nothing to step, which can still check options and take part in a step."""
    nothing = Member(torch.empty(0, 0, dtype=torch.float32, device=device), "", 0, 0)
    return Handle([nothing], dict(enumerate(settings)), extras, [False])


def check_options(settings: Sequence[Setting], extras: Mapping[str, Any]) -> None:
    """The ranges are librift's, so it is asked."""
    empty_handle(settings, extras)


def check_keywords(extras: Mapping[str, Any]) -> Handle:
    """Gives the handle, which has nothing to step, that librift made of them."""
    return empty_handle([IDLE], extras)
