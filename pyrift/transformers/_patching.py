"""What the parts of `prepare` share: replacing methods, and telling the user what was left."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from accelerate.utils import is_compiled_module
from torch.nn import Module
from transformers import Trainer

from pyrift._arrays.torch_private import is_compiled_in_place

T = TypeVar("T")


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives one object another attribute for a while, and leaves no trace in it."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if attributes.get(name) is value:  # or other code has changed it since, and that stands
            del attributes[name]
            attributes.update(before)


def installed(method: Any, kind: type[T]) -> T | None:
    """The object of this kind that `method` is bound to, if it is."""
    owner = getattr(method, "__self__", None)
    return owner if isinstance(owner, kind) else None


def is_trainers_own(trainer: Trainer, name: str) -> bool:
    """Whether Trainer has this method, and neither a subclass nor the user has replaced it."""
    function = getattr(getattr(trainer, name, None), "__func__", None)
    return function is not None and function is getattr(Trainer, name, None)


def base_of(model: Module) -> Module:
    """The model inside PEFT's wrapper, or `model` itself."""
    return getattr(model, "get_base_model", lambda: model)()


def is_compiled(model: Module) -> bool:
    """Whether any part is. A change to such a part would have it compiled again."""
    return any(is_compiled_module(each) or is_compiled_in_place(each) for each in model.modules())


def tell(trainer: Trainer, what: str) -> None:
    if trainer.is_world_process_zero():
        warnings.warn(f"pyrift {what}", stacklevel=2)
