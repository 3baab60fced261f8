"""The keywords that pyrift adds to torch's: as attributes, in groups, in signatures and in docs."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar, cast

from pyrift.errors import InvalidArgumentError
from pyrift.torch._settings import DEFAULT_EXTRAS, GROUP_EXTRAS, Extras

Keywords = dict[str, Any]
T = TypeVar("T")

has_no_keyword = frozenset(DEFAULT_EXTRAS).isdisjoint

_DESCRIPTION = """
These keywords are also attributes, which can be set between steps:

ema_decay=0: above 0, keep a moving average of the parameters, for `averaged_parameters()`. A group
    may have its own.
max_grad_norm=None: clip by the global L2 norm, inside the step. `.grad` stays unclipped.
spike_factor=20: without max_grad_norm, scale a step down when its norm is so many times the
    largest recent one. None turns that off.
on_nonfinite="skip": or "raise", for a bad gradient or an overflow. Either changes nothing.
max_consecutive_skips=50: raise NonFiniteError rather than skip more in a row. None for no limit.
model=None: the module. Its buffers, such as BatchNorm's statistics, are put back after a bad
    batch, and its parameters' names are used in messages.
validation="gradients": or "full", which also looks for values that are already non-finite; or
    "none", one pass with no guarantee and no clipping.
shard_group=None: the ranks that each hold other parameters of one model, where neither DTensors
    nor ZeroRedundancyOptimizer say so.
state_precision="float32": or "bfloat16" or "int8", for smaller state that is rounded at random.
state_spill=None: a directory to hold the state of CPU parameters, or "host" for CUDA ones.

With capturable=True, an option of the groups, a CUDA GPU decides each step after the first. The
step then never waits, and a CUDA graph can capture it. `lr` may be a tensor on that GPU.
"""


class Keyword(Generic[T]):
    """An attribute that lives in the optimizer's `_keywords`.

    Lightning's wrapper is a subclass that forwards only reads. Through this dict, a write to the
    wrapper reaches the optimizer too.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type) -> T:
        return cast("T", self if optimizer is None else optimizer._keywords[self._name])

    def __set__(self, optimizer: Any, value: T) -> None:
        if not hasattr(optimizer, "_keywords"):  # a subclass may set one before our constructor
            optimizer._keywords = {}
        if hasattr(optimizer, "_history") and value != optimizer._keywords[self._name]:
            optimizer._history.check_no_graph(f"a change to {self._name}")
        optimizer._keywords[self._name] = value
        for group in optimizer._groups_with_keywords() if hasattr(optimizer, "defaults") else ():
            if self._name in group:
                group[self._name] = value


def agreed_in(groups: Sequence[Mapping[str, Any]], keywords: Keywords) -> Keywords:
    """The keywords to which all the groups give a new value. Refuses groups that disagree."""
    agreed = {}
    for name, current in keywords.items():
        first, *others = [group.get(name, current) for group in groups] or [current]
        if any(other != first for other in others):
            raise InvalidArgumentError(
                f"{name} covers all groups, but they differ in it: pass it to the optimizer, or "
                "give every group the same"
            )
        if first != current:
            agreed[name] = first
    return agreed


def publish(optimizer_class: type) -> None:
    """Spells out a constructor's `**extras` for `help`, editors and tools that read signatures."""
    constructor: Any = vars(optimizer_class).get("__init__")
    if constructor is None:
        return
    signature = inspect.signature(constructor)
    *own, last = signature.parameters.values()
    if (last.name, last.kind) != ("extras", last.VAR_KEYWORD):
        return
    types = Extras.__annotations__
    added = [
        inspect.Parameter(name, last.KEYWORD_ONLY, default=default, annotation=types[name])
        for name, default in (GROUP_EXTRAS | DEFAULT_EXTRAS).items()
        if name not in signature.parameters
    ]
    constructor.__signature__ = signature.replace(parameters=[*own, *added])
    optimizer_class.__doc__ = f"{inspect.cleandoc(optimizer_class.__doc__ or '')}\n{_DESCRIPTION}"
