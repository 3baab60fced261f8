"""One call that moves a Hugging Face Trainer to pyrift's optimizer and fused head."""

from typing import TypeVar, Unpack

from transformers import Trainer

from pyrift.errors import InvalidArgumentError
from pyrift.torch._settings import Extras
from pyrift.transformers._activations import ActivationFusion
from pyrift.transformers._head import HeadFusion
from pyrift.transformers._patching import installed, tell
from pyrift.transformers._stepping import Stepping, check_keywords

__all__ = ["prepare"]

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def prepare(
    trainer: AnyTrainer,
    *,
    muon: bool = False,
    wait: bool = True,
    **optimizer_keywords: Unpack[Extras],
) -> AnyTrainer:
    """Makes `trainer` step with pyrift, and compute its training loss without holding the logits.

    Call it before `train()`. The rule, its options and the clipping stay those of the
    TrainingArguments. `optimizer_keywords` are the ones that `pyrift.torch` adds to torch's, such
    as `state_precision="int8"`. Whatever cannot be taken over is left as it is, with a warning
    that says why. With `wait=False` the fused head does not wait for a GPU to check the labels: a
    bad one gives NaN, and so a skipped step. With `muon=True` the hidden matrices are
    stepped by Muon in place of AdamW, as by `muon_with_adamw`. Returns `trainer`.
    """
    if not isinstance(trainer, Trainer):
        raise InvalidArgumentError(f"prepare takes the Trainer, and not a {type(trainer).__name__}")
    check_keywords(optimizer_keywords)
    if stepping := installed(trainer.create_optimizer, Stepping):
        stepping.keywords.update(optimizer_keywords)
    elif trainer.args.device.type in ("cpu", "cuda"):
        Stepping(trainer, dict(optimizer_keywords)).install()
        HeadFusion(trainer).install()
        ActivationFusion(trainer).install()
    else:
        tell(trainer, f"left the trainer alone: it does not run on {trainer.args.device.type}")
    if muon and (stepping := installed(trainer.create_optimizer, Stepping)):
        stepping.wants_muon = True
    if not wait and (fusion := installed(trainer.compute_loss, HeadFusion)):
        fusion.waits = False
    return trainer
