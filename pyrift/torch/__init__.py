"""torch.optim's optimizers on pyrift's step: change the import, and keep the rest."""

from pyrift.torch import functional
from pyrift.torch._clipping import clip_grad_norm_
from pyrift.torch._optimizer.guarded import Guarded
from pyrift.torch._optimizer.optimizer import Optimizer
from pyrift.torch._rules import SGD, Adam, AdamW, RMSprop

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Guarded",
    "Optimizer",
    "RMSprop",
    "clip_grad_norm_",
    "functional",
]
