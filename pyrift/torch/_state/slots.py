"""The tensors of a parameter's state: their types, layouts and memory, and how to convert them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrift._arrays.views import Row, inverse
from pyrift._ffi.memory import WORTH_HUGE_PAGES, advise_huge_pages
from pyrift._optimizer.options import Precision, spill_place
from pyrift._optimizer.state import decode_blocks
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.handle import Handle
from pyrift.torch._optimizer.member import Member, check_matches
from pyrift.torch._settings import DEFAULT_EXTRAS, Rule, Setting
from pyrift.torch._state.factors import check_factorable, twin_for
from pyrift.torch._state.fields import CODES, ORDER, REMAINDER, SCALE, Field, fields_of
from pyrift.torch._state.portable import narrowed, remainder_in
from pyrift.torch._state.spill import Spill, is_spilled_to
from pyrift.torch._state.watch import Entry
from pyrift.torch._tensors import (
    PLAIN_CLASSES,
    TYPE_CODES,
    check_memory,
    dense_strides,
    is_laid_out,
    local,
    memory_order,
    row_of,
)


def keys_of(rule: Rule) -> set[str]:
    """The keys that an entry's fields can have, in any format."""
    of_slots = (slot + end for slot in rule.slots for end in ("", CODES, SCALE))
    return {ORDER, REMAINDER, *rule.factors, *of_slots}


def has_slot(entry: Entry, slot: str) -> bool:
    return entry.get(slot) is not None or entry.get(slot + CODES) is not None


def rows_of(fields: Entry, name: str) -> dict[str, Row]:
    """The fields under librift's keys."""
    return {
        f"{key.removesuffix(CODES)}.{name}": row_of(local(tensor))
        for key, tensor in fields.items()
        if key != ORDER
    }


def decoded(entry: Entry, slot: str) -> Tensor:
    """This rank's numbers of an int8 slot, on the host. Even bfloat16 holds them exactly."""
    order = tuple(entry[ORDER].tolist())
    codes = local(entry[slot + CODES]).permute(order).numpy(force=True)
    numbers = decode_blocks(codes, entry[slot + SCALE].short().numpy(force=True))
    return torch.from_numpy(numbers).permute(inverse(order))


class _Form(NamedTuple):
    dtype: torch.dtype
    length: int | None = None  # of a flat field; the others are laid out as the parameter is


_length_of = attrgetter("length")


def _form_of(field: Field, parameter: Tensor) -> _Form:
    if field.block_size == 1:
        return _Form(field.dtype)
    return _Form(field.dtype, math.ceil(local(parameter).numel() / field.block_size))


class SlotMaker:
    """Makes the tensors of an optimizer's state, in the format and the place that it asks for.

    Each tensor has its own memory, but all share the version counter of the empty tensor `witness`.
    So reading that one counter tells whether torch has written to any of them.
    """

    def __init__(self, rule: Rule, precision: Precision, spill: object) -> None:
        self.options = precision, spill
        self._rule, self._precision, self.place = rule, precision, spill_place(spill)
        self._spill = None if self.place is None else Spill(self.place)
        self.keys = keys_of(rule)
        self._known_forms: dict[tuple[torch.dtype, tuple[str, ...]], Mapping[str, _Form]] = {}
        # Random rounding draws on the count, so then even SGD has to keep one.
        self.keeps_count = rule.keeps_count or precision != "float32"
        with torch.inference_mode(False):
            self.witness = torch.empty(0, device="cpu")

    def precision_of(self, parameter: Tensor) -> Precision:
        return "float32" if parameter.is_complex() else self._precision

    def _forms(self, parameter: Tensor, slots: tuple[str, ...]) -> Mapping[str, _Form]:
        if known := self._known_forms.get((parameter.dtype, slots)):
            return known
        precision = self.precision_of(parameter)
        fields = fields_of(self._rule.name, parameter.dtype, precision)
        forms = {
            key: _form_of(field, parameter)
            for key, field in fields.items()
            if field.slot is None or field.slot in slots
        }
        first = next(iter(self._rule.slots))
        forms |= {key: _Form(fields[first].dtype) for key in self._rule.factors if key in slots}
        if precision == "int8":
            if slots:
                forms[ORDER] = _Form(torch.int64, parameter.dim())
        else:  # only int8's depend on the shape
            self._known_forms[parameter.dtype, slots] = forms
        return forms

    def reserve(self, parameters: Iterable[tuple[Tensor, Setting]]) -> None:
        """Sets aside room for spilled state, and refuses a format or a place that cannot work."""
        if not self._spill and self._precision != "int8":
            return
        sizes: dict[torch.device, list[int]] = defaultdict(list)
        for parameter, setting in parameters:
            value = local(parameter)
            if value.dtype in TYPE_CODES and value.device.type in ("cpu", "cuda"):
                is_trained = parameter.requires_grad or parameter.grad is not None
                slots = self._rule.stored_slots(setting.slots, parameter)
                forms = self._forms(parameter, slots) if is_trained else {}
                sizes[value.device] += [
                    dtype.itemsize * (twin_for(key, value).numel() if length is None else length)
                    for key, (dtype, length) in forms.items()
                    if key != ORDER
                ]
        if self._spill:
            for device in [device for device in sizes if sizes[device]] or sizes:
                self._spill.reserve(device, sizes[device])

    def new(self, parameter: Tensor, name: str, setting: Setting, unzeroed: list[Tensor]) -> Entry:
        """`fit` for an empty entry. It may leave the caller to zero fields, by listing them."""
        if self._rule.factors:
            return self.fit(parameter, name, {}, setting, is_saved=False)
        forms = self._forms(parameter, setting.slots)
        is_usual = type(parameter) in PLAIN_CLASSES and parameter.numel() < WORTH_HUGE_PAGES
        is_like_value = is_usual and not any(map(_length_of, forms.values()))
        if not is_like_value or ORDER in forms or self._spill or torch.is_inference_mode_enabled():
            return self.fit(parameter, name, {}, setting, is_saved=False)
        fields = {}
        for key, (dtype, _) in forms.items():
            field = fields[key] = self.witness.detach()
            field.data = torch.empty_like(parameter, dtype=dtype)
        unzeroed += fields.values()
        return fields

    def fit(
        self, parameter: Tensor, name: str, entry: Entry, setting: Setting, *, is_saved: bool
    ) -> Entry:
        """The fields of `entry`, in the types and layouts that librift needs.

        A saved entry is always copied. A live one keeps each tensor that already fits, and gets
        zeros for the slots that `setting` newly needs.
        """
        if torch.is_inference_mode_enabled():  # tensors made in it have no version counter
            with torch.inference_mode(False):
                return self.fit(parameter, name, entry, setting, is_saved=is_saved)
        value, rule = local(parameter), self._rule
        if rule.factors:
            check_factorable(rule.name, parameter, name)
        sources = self._sources(parameter, name, entry, is_saved) if entry else {}
        needed = () if is_saved else rule.stored_slots(setting.slots, parameter)
        if sources:
            every = rule.stored_slots(rule.slots, parameter)
            needed = tuple(slot for slot in every if slot in needed or has_slot(sources, slot))
        forms = self._forms(parameter, needed)
        order = memory_order(value) if ORDER in forms else None
        if ORDER in sources and (ORDER not in forms or tuple(sources[ORDER].tolist()) != order):
            self._decode(sources)

        fields, to_convert = {}, []
        if ORDER in forms:  # only Python reads it, so it is never on a GPU or spilled
            kept = None if is_saved else sources.get(ORDER)
            fields[ORDER] = (
                torch.tensor(order, dtype=torch.int64, device="cpu") if kept is None else kept
            )
        for key, form in forms.items():
            if key == ORDER:
                continue
            source, twin = sources.get(key), twin_for(key, parameter)
            if source is not None and not is_saved and self._fits(source, local(twin), form):
                fields[key] = source
                continue
            fields[key] = self._empty(twin, form)
            if source is not None and (key != REMAINDER or source.dtype == form.dtype):
                local(fields[key]).copy_(local(source).detach())
                continue
            if not self._spill:  # spilled memory is zeroed already
                local(fields[key]).zero_()
            if key.removesuffix(CODES) in sources:
                to_convert.append(key)
        if to_convert and value.numel():
            self._convert(Member(parameter, name, 0, 0), setting, to_convert, fields, sources)
        return fields

    def _sources(self, parameter: Tensor, name: str, entry: Entry, is_saved: bool) -> Entry:
        """The fields of an entry that are to be used, checked."""

        def take(key: str, item: Any, *dtypes: torch.dtype, length: int | None = None) -> None:
            label = f"the {key} of {name!r}"
            if length is None:
                check_matches(twin_for(key, parameter), item, label)
            elif not isinstance(item, Tensor) or item.shape != (length,):
                raise InvalidArgumentError(f"{label} must be a tensor of shape ({length},)")
            is_number = item.is_floating_point() or item.is_complex()
            if not (item.dtype in dtypes if dtypes else is_number):
                expected = " or ".join(map(str, dtypes)) or "of a float type"
                raise InvalidArgumentError(f"{label} is {item.dtype}, not {expected}")
            if not parameter.is_meta:
                check_memory(local(item), label)
            sources[key] = item

        sources: Entry = {}
        for slot in self._rule.stored_slots(self._rule.slots, parameter):
            numbers, codes = entry.get(slot), entry.get(slot + CODES)
            # SGD saves int8 momentum both ways. The codes hold unless torch's SGD has cast them.
            is_coded = is_saved and not self._rule.keeps_count and is_integer(codes)
            if numbers is not None and not is_coded:
                take(slot, numbers)
            elif codes is not None:
                for key, field in fields_of(self._rule.name, torch.float32, "int8").items():
                    if field.slot == slot:
                        dtype, length = _form_of(field, parameter)
                        take(key, narrowed(entry.get(key)), dtype, length=length)
                take(ORDER, entry.get(ORDER), torch.int64, length=parameter.dim())
                if sorted(sources[ORDER].tolist()) != list(range(parameter.dim())):
                    raise InvalidArgumentError(f"the {ORDER} of {name!r} must list its axes")
        if (remainder := remainder_in(parameter, entry)) is not None:
            take(REMAINDER, remainder, torch.int16, torch.int8)
        return sources

    def _decode(self, sources: Entry) -> None:
        """Replaces int8 slots by their numbers."""
        for slot in self._rule.slots:
            if slot + CODES in sources:
                sources[slot] = decoded(sources, slot)
                del sources[slot + CODES], sources[slot + SCALE]
        del sources[ORDER]

    def _convert(
        self, member: Member, setting: Setting, keys: list[str], fields: Entry, sources: Entry
    ) -> None:
        """Has librift encode int8 slots and resize remainders, which a cast cannot do."""
        order, flats = memory_order(member.value), {}
        targets: Entry = {}
        for key in keys:
            slot = key.removesuffix(CODES)
            targets |= {each: fields[each] for each in (key, slot + SCALE) if each in fields}
            source = local(sources[slot]).detach().permute(order)
            flats[slot] = source.to("cpu", memory_format=torch.contiguous_format, copy=True)
        extras = DEFAULT_EXTRAS | {"state_precision": self._precision, "state_spill": self.place}
        handle = Handle([member], {0: setting}, extras, [False])
        count, number = (
            torch.zeros((), dtype=t, device="cpu") for t in (torch.int64, torch.float64)
        )
        handle.bind_state(rows_of(targets, member.name))
        # A load wants a whole state, though only the arrays of this one will be used.
        flats |= dict.fromkeys(self._rule.running[1:], number)
        counts = ["step", "mode"] if self._rule.has_modes else ["step"]
        handle.load_state(rows_of(flats, member.name) | dict.fromkeys(counts, row_of(count)))

    def _fits(self, tensor: Tensor, value: Tensor, form: _Form) -> bool:
        own = local(tensor)
        if own.dtype != form.dtype or own.is_inference():
            return False
        strides = dense_strides(value) if form.length is None else (1,)
        is_in_place = is_spilled_to(self.place, own) and (self._spill or own.device == value.device)
        return not own.numel() or bool(is_in_place and is_laid_out(own, strides))

    def _empty(self, parameter: Tensor, form: _Form) -> Tensor:
        value, (dtype, length) = local(parameter), form
        shape, strides = (
            (value.shape, dense_strides(value)) if length is None else ((length,), (1,))
        )
        count = value.numel() if length is None else length
        if self._spill and count and not value.is_meta:
            made = self._spill.zeros(value.device, count, dtype).as_strided(shape, strides)
        else:
            made = torch.empty_strided(shape, strides, dtype=dtype, device=value.device)
            if count >= WORTH_HUGE_PAGES and made.is_cpu:
                advise_huge_pages(made, made.data_ptr())
        if value is not parameter and length is None:  # scales are each rank's own
            tensor = torch.empty_like(parameter, dtype=dtype, device=made.device)
            local(tensor).data = made
        elif made.is_meta:
            tensor = made
        else:
            tensor = self.witness.detach()
            tensor.data = made
        return tensor


def is_integer(item: object) -> bool:
    return isinstance(item, Tensor) and not item.is_floating_point()
