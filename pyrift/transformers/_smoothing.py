"""Trainer's label smoothing, which takes the labels away from the model, on deferred logits."""

from typing import Any, Self

from torch import Tensor
from torch.nn import Module, functional
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

from pyrift.transformers._patching import base_of


class FusedSmoother:
    """Computes the loss at the end of the model's forward pass, while the weight is whole.

    The loss leaves the model in the place of the logits, so DDP and FSDP follow it as usual.
    """

    def __init__(self, theirs: LabelSmoother, labels: Tensor) -> None:
        self._theirs, self._targets = theirs, labels[..., 1:]
        self._count = (self._targets != theirs.ignore_index).sum()
        self._has_loss = False

    @classmethod
    def of(cls, trainer: Any, model: Module, inputs: Any) -> Self | None:
        """None unless Trainer is going to smooth the shifted labels of a causal model."""
        if type(trainer.label_smoother) is not LabelSmoother or "labels" not in inputs:
            return None
        is_causal = base_of(model).__class__.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        return cls(trainer.label_smoother, inputs["labels"]) if is_causal else None

    def take(self, logits: Tensor) -> Tensor:
        self._has_loss = True
        total = functional.cross_entropy(
            logits[..., :-1, :].float().flatten(0, -2),
            self._targets.flatten().to(logits.device),
            ignore_index=self._theirs.ignore_index,
            reduction="sum",
            label_smoothing=self._theirs.epsilon,
        )
        return total / self._count.clamp(min=1).to(total.device)

    def __call__(self, output: Any, labels: Tensor, **options: Any) -> Any:
        if not self._has_loss:
            return self._theirs(output, labels, **options)
        mean = output["logits" if isinstance(output, dict) else 0].float()
        divisor = options.get("num_items_in_batch")
        return mean * (self._count / (self._count if divisor is None else divisor))
