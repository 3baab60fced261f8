"""Runs the GELU that GPT-2, Phi and their kin spell out in eight operations as torch's one.

Spelled out, it keeps four tensors of the widest layer's size for the backward pass, and not one.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.nn import Module, functional
from transformers import Trainer
from transformers.activations import NewGELUActivation

from pyrift.transformers._patching import is_compiled, replaced

_GELU = partial(functional.gelu, approximate="tanh")


class ActivationFusion:
    """Covers the backward pass too, since checkpointing must recompute what it first computed."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._training_step = trainer.training_step

    def install(self) -> None:
        self._trainer.training_step = self.training_step

    def training_step(self, model: Module, *arguments: Any, **options: Any) -> Any:
        found = [each for each in model.modules() if type(each) is NewGELUActivation]
        with ExitStack() as stack:
            if found and not is_compiled(model):
                model.train()  # a change of mode may give modules another `forward`
                for each in found:
                    if "forward" not in vars(each):
                        stack.enter_context(replaced(each, "forward", _GELU))
            return self._training_step(model, *arguments, **options)
