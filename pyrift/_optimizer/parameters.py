"""Parameters and groups, and the forms in which callers list them."""

import functools
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, ClassVar, NamedTuple, final

from pyrift._arrays.libraries import is_array, library_of, view_of
from pyrift._arrays.views import HOST, NATIVE_TYPES, View
from pyrift._ffi.native import lib, shown
from pyrift.errors import InvalidArgumentError

_DEFAULT: Any = object()
_MOST_PARAMETERS = lib.RT_MOST_PARAMETERS


class Parameter:
    """An array to train in place, and the gradient that `step()` reads and then zeroes.

    Both are borrowed, and either may be reassigned between steps. The gradient defaults to zeros
    for a host array and to None for a device array; while it is None, steps leave the value alone.

    The default gradient of a torch tensor is its `.grad`, whichever tensor that is at each step,
    until you assign another.
    """

    __slots__ = ("_follows_grad", "_gradient", "_value")

    # A token that is replaced whenever any parameter's array is reassigned. While it is the same
    # object, an optimizer need not look at each of its parameters.
    _epoch: ClassVar[object] = object()

    def __init__(self, value: Any, gradient: Any = _DEFAULT) -> None:
        self._value = value
        self._follows_grad = gradient is _DEFAULT and _has_grad(value)
        if self._follows_grad and (value.requires_grad or value.grad is not None):
            if value.grad is None and value.is_floating_point():  # others are refused later
                value.grad = _default_gradient(value)
            gradient = None
        # For a parameter that follows `.grad`, this stands in while that is None.
        self._gradient = _default_gradient(value) if gradient is _DEFAULT else gradient

    @property
    def value(self) -> Any:
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        if value is not self._value:
            self._follows_grad = self._follows_grad and _has_grad(value)
            self._value = value
            Parameter._epoch = object()

    @property
    def gradient(self) -> Any:
        if self._follows_grad and (gradient := self._value.grad) is not None:
            return gradient
        return self._gradient

    @gradient.setter
    def gradient(self, gradient: Any) -> None:
        # `parameter.gradient *= 2` assigns the same array, and must not end the following.
        is_other = gradient is not self.gradient
        if is_other or gradient is not self._gradient:
            self._follows_grad = self._follows_grad and not is_other
            self._gradient = gradient
            Parameter._epoch = object()

    def __repr__(self) -> str:
        return f"Parameter({self._value!r}, {self.gradient!r})"


def _has_grad(value: Any) -> bool:
    if not library_of(value).has_autograd:
        return False
    if not value.is_leaf:
        raise InvalidArgumentError(
            "a parameter's value was computed from another tensor, so backward() gives it no "
            ".grad: use the tensor that it came from, or pass a gradient"
        )
    return True


def _default_gradient(value: Any) -> Any:
    view = view_of(value, "a parameter's value")
    if view.device != HOST:
        return None
    library = library_of(value)
    gradient = library.empty(view, view.dtype if view.dtype in NATIVE_TYPES else "float32")
    library.assign(gradient, 0)
    return gradient


Parameters = Mapping[str, Any] | Iterable[Any] | Parameter


@final
class Group:
    """Parameters that override some of the rule's options, such as `weight_decay=0`.

    A group's rate is `learning_rate_scale` times the optimizer's, so a schedule keeps the ratios.
    """

    __slots__ = ("overrides", "parameters")

    def __init__(self, parameters: Parameters, **overrides: float | bool) -> None:
        self.parameters = _listed(parameters)
        self.overrides = overrides


def check_count(count: int) -> None:
    """librift refuses this too, but examining so many arrays first would take minutes."""
    if count > _MOST_PARAMETERS:
        raise InvalidArgumentError(f"there can be at most {_MOST_PARAMETERS} parameters or groups")


def _listed(parameters: Parameters) -> dict[str, Any] | list[Any]:
    if isinstance(parameters, list):
        return parameters.copy()
    if isinstance(parameters, dict | Mapping):
        return dict(parameters)
    if isinstance(parameters, Parameter) or is_array(parameters):
        return [parameters]
    if isinstance(parameters, Iterable) and not isinstance(parameters, str | set | frozenset):
        return list(islice(parameters, _MOST_PARAMETERS + 1))  # it may be endless
    raise InvalidArgumentError(
        f"parameters must be a mapping or a sequence, not a {type(parameters).__name__}"
    )


class Collected(NamedTuple):
    names: list[str]
    items: list[Any]  # Parameters and bare arrays, as they were given
    group_indices: list[int]
    groups: list[Group]


@functools.lru_cache(maxsize=8)
def _positions(start: int, count: int) -> tuple[str, ...]:
    return tuple(map(str, range(start, start + count)))


def collect(parameters: Parameters | Group) -> Collected:
    """Flattens a mapping, a sequence or a list of groups. Unnamed items take their position."""
    whole = Group([parameters] if isinstance(parameters, Group) else parameters)
    check_count(len(whole.parameters))
    kinds = set(map(type, whole.parameters))
    if Group in kinds and len(kinds) > 1:
        raise InvalidArgumentError("a list of parameters must hold only groups, or none")
    groups: list[Any] = list(whole.parameters) if Group in kinds else [whole]
    if Group in kinds:
        check_count(sum(len(group.parameters) for group in groups))
    names: list[str] = []
    items: list[Any] = []
    group_indices: list[int] = []
    for index, group in enumerate(groups):
        members = group.parameters
        named = isinstance(members, dict)
        names += members if named else _positions(len(names), len(members))
        items += members.values() if named else members
        group_indices += [index] * len(members)
    return Collected(names, items, group_indices, groups)


def value_of(item: Any) -> Any:
    return item.value if isinstance(item, Parameter) else item


def view_of_value(array: Any, name: str) -> View:
    """The view of an array that can be updated in place."""
    label = f"the value of {shown(name)}"
    view = view_of(array, label)
    if view.dtype not in NATIVE_TYPES:
        raise InvalidArgumentError(
            f"{label} is {view.dtype}; it must be float32, float64, bfloat16 or float16"
        )
    if not view.writable:
        raise InvalidArgumentError(f"{label} is read-only")
    if not view.is_dense_in(view.order):
        raise InvalidArgumentError(
            f"{label} is not dense (shape {view.shape}, strides {view.strides}); train a copy"
        )
    if not view.is_aligned:
        raise InvalidArgumentError(f"{label} is not aligned to its element size")
    return view
