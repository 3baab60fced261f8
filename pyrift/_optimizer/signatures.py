"""Shows a rule's options by name: as attributes, in its signature and docstring, and to mypy."""

import inspect
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, dataclass_transform

from pyrift._optimizer.options import OnNonfinite, Precision, RuleOptions, Validation
from pyrift._optimizer.parameters import Parameters

T = TypeVar("T")

OPTION: Any = None
"""Stands for the default of an option, which librift has."""

# Type checkers read a rule as a dataclass. Its fields give the constructor's keywords and the
# attributes, and an InitVar gives a keyword alone.
if TYPE_CHECKING:
    from dataclasses import KW_ONLY, InitVar, dataclass

    @dataclass(eq=False, repr=False)
    class Keywords:
        parameters: InitVar[Parameters]
        _: KW_ONLY
        learning_rate: float = OPTION
        weight_decay: float = OPTION
        maximize: bool = OPTION
        maximum_gradient_norm: float | None = OPTION
        ema_decay: float = OPTION
        spike_factor: float | None = OPTION
        max_consecutive_skips: int | None = OPTION
        on_nonfinite: InitVar[OnNonfinite] = OPTION
        validation: InitVar[Validation] = OPTION
        state_storage: InitVar[Literal["contiguous", "paged"]] = OPTION
        page_size: InitVar[int] = OPTION
        state_precision: InitVar[Precision] = OPTION
        state_spill: InitVar[str | os.PathLike[str] | None] = OPTION
        seed: InitVar[int] = OPTION
        stream: InitVar[Any] = OPTION
        capturable: InitVar[bool] = OPTION

else:

    class Keywords:
        __slots__ = ()


@dataclass_transform(kw_only_default=True, eq_default=False)
def rule(cls: type[T]) -> type[T]:
    """Makes an optimizer's class stand for librift's rule of the same name."""
    described = RuleOptions(cls.__name__)
    for name, member in {"_rule": described, **described.of_optimizer}.items():
        setattr(cls, name, member)
    show_keywords(cls, described.defaults | {"stream": None, "capturable": False})
    return cls


def show_keywords(cls: Any, defaults: Mapping[str, Any]) -> None:
    """Lists the keywords that the constructor passes on, for `inspect.signature` and `help`."""

    def construct(self: Any, parameters: Any, **options: Any) -> None:
        super(cls, self).__init__(parameters, **options)

    kind = inspect.Parameter
    leading = [kind(name, kind.POSITIONAL_OR_KEYWORD) for name in ("self", "parameters")]
    keywords = [kind(name, kind.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
    vars(construct)["__signature__"] = inspect.Signature(leading + keywords)
    construct.__name__, construct.__qualname__ = "__init__", f"{cls.__qualname__}.__init__"
    cls.__init__ = construct
    listed = "".join(f"\n    {keyword}" for keyword in keywords)
    cls.__doc__ = (
        f"{inspect.cleandoc(cls.__doc__ or '')}\n\n"
        f"Options and their defaults. `pyrift.Optimizer` explains those of every rule.\n{listed}"
    )
