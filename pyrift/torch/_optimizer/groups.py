"""Follows the changes that schedulers and callers make to an optimizer's groups."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyrift._arrays.reader import are_identical
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.handle import Handle
from pyrift.torch._settings import GROUP_EXTRAS, ParamGroup, Rule
from pyrift.torch._tensors import REAL_TYPES, is_on_gpu


def _frozen(value: Any) -> Any:
    """Plain numbers, which stay as they are when a tensor or a list is changed in place."""
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    return value.item() if hasattr(value, "item") else value


def rate_on_gpu(group: ParamGroup) -> Tensor | None:
    """The group's rate, if a queued step can read it where it is."""
    rate = group["lr"]
    is_there = isinstance(rate, Tensor) and is_on_gpu(rate.device) and rate.dtype in REAL_TYPES
    return rate if is_there else None


def check_can_be_captured(group: ParamGroup) -> None:
    """Refuses numbers that are meant to change, and that a replay would not read."""
    for key, value in group.items():
        items = value if key == "betas" else [value]
        is_own = key not in ("lr", "initial_lr", "max_lr", "min_lr")
        if is_own and any(isinstance(item, Tensor) for item in items):
            raise InvalidArgumentError(f"a CUDA graph would freeze {key}: make it a plain number")
    if rate_on_gpu(group) is None and ("initial_lr" in group or isinstance(group["lr"], Tensor)):
        raise InvalidArgumentError(
            "a CUDA graph would freeze lr, which is scheduled or is a tensor on the CPU: make it a "
            "tensor on the parameters' GPU"
        )


class Group:
    """One of torch's groups, as the handles last heard of it."""

    def __init__(self, rule: Rule, group: ParamGroup, index: int, defaults: ParamGroup) -> None:
        self._rule, self._index = rule, index
        self._parameters, self.setting = list(group["params"]), rule.read(group)
        switches = (key for key, value in defaults.items() if isinstance(value, bool))
        self._keys = list(
            dict.fromkeys(("lr", *GROUP_EXTRAS, *rule.numbers, *rule.flags, *switches))
        )
        self._values = list(map(_frozen, map(group.get, self._keys)))

    def without_rate_on_gpu(self, group: ParamGroup) -> ParamGroup:
        """The group, with the last known rate in place of one on the GPU: reading that waits."""
        return group if rate_on_gpu(group) is None else {**group, "lr": self._values[0]}

    def changed_key(self, group: ParamGroup) -> str | None:
        """A key of the group whose value has changed since the handles were last told."""
        if not are_identical(list(group["params"]), self._parameters):
            return "params"
        now = map(_frozen, map(self.without_rate_on_gpu(group).get, self._keys))
        rows = zip(self._keys, now, self._values, strict=True)
        return next((key for key, value, heard in rows if value != heard), None)

    def follow(self, group: ParamGroup, handles: Sequence[Handle]) -> bool:
        """Passes new numbers on to the handles. False after any other change."""
        parameters = group["params"]
        if not are_identical(
            parameters if type(parameters) is list else list(parameters), self._parameters
        ):
            return False
        values, old = list(map(group.get, self._keys)), self.setting
        if values == self._values:
            return True
        rate = values[0]
        if type(rate) is float and rate >= 0 and values[1:] == self._values[1:]:  # most schedulers
            self._values = [rate, *self._values[1:]]
            changed = {"learning_rate_scale": rate}
            old.numbers.update(changed)
        else:
            new = self.setting = self._rule.read(group)
            self._values = list(map(_frozen, values))
            if new._replace(numbers=old.numbers) != old or new.numbers.keys() != old.numbers.keys():
                return False
            changed = dict(new.numbers.items() - old.numbers.items())
        return all(
            handle.set_number(self._index, name, value)
            for name, value in changed.items()
            for handle in handles
        )
