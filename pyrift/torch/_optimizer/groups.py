"""Follows the changes that schedulers and callers make to an optimizer's groups."""

from collections.abc import Sequence
from typing import Any

from pyrift._arrays.reader import are_identical
from pyrift.torch._optimizer.handle import Handle
from pyrift.torch._settings import ParamGroup, Rule


def _frozen(value: Any) -> Any:
    """Plain numbers, which stay as they are when a tensor or a list is changed in place."""
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    return value.item() if hasattr(value, "item") else value


class Group:
    """One of torch's groups, as the handles last heard of it."""

    def __init__(self, rule: Rule, group: ParamGroup, index: int, defaults: ParamGroup) -> None:
        self._rule, self._index = rule, index
        self._parameters, self.setting = list(group["params"]), rule.read(group)
        switches = (key for key, value in defaults.items() if isinstance(value, bool))
        self._keys = list(dict.fromkeys(("lr", "ema_decay", *rule.numbers, *rule.flags, *switches)))
        self._values = list(map(_frozen, map(group.get, self._keys)))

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
