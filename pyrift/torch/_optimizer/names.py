"""The parameters of some groups, and what they are called in messages."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor
from torch.nn import Module

from pyrift._ffi.native import lib
from pyrift.errors import InvalidArgumentError
from pyrift.torch._settings import ParamGroup

_MOST_NAME_LENGTH = lib.RT_MOST_NAME_BYTES // 4  # a character takes up to 4 bytes


def parameters_in(groups: Sequence[ParamGroup]) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def named_parameters(
    groups: Sequence[ParamGroup], known: Mapping[int, str] | None = None
) -> Iterator[tuple[Tensor, str, int]]:
    """Each with its name and its group's index. Refuses one that is listed twice.

    `known` has names by id, for unnamed groups.
    """
    names: dict[int, str] = {}
    taken: set[str] = set()
    for index, group in enumerate(groups):
        parameters, given = group["params"], group.get("param_names", ())
        if len(given) != len(parameters):
            given = [(known or {}).get(id(parameter), "") for parameter in parameters]
        for place, (parameter, name) in enumerate(zip(parameters, given, strict=True)):
            if not name or name in taken or len(name) > _MOST_NAME_LENGTH:
                name = f"param_groups[{index}][{place}]"
            if id(parameter) in names:
                raise InvalidArgumentError(
                    f"one parameter is listed twice, as {names[id(parameter)]!r} and {name!r}"
                )
            names[id(parameter)] = name
            taken.add(name)
            yield parameter, name, index


def names_in_model_order(groups: Sequence[ParamGroup], model: Module | None) -> dict[int, str]:
    """Every parameter's name, by id. Those that the model lacks come last."""
    known = {} if model is None else {id(each): name for name, each in model.named_parameters()}
    names = {id(parameter): name for parameter, name, _ in named_parameters(groups, known)}
    return {key: names[key] for key in known | names if key in names}
