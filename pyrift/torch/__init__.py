"""torch.optim's optimizers on pyrift's step: change the import, and keep the rest."""

from pyrift._public import claim_exports as _claim_exports
from pyrift.torch import _rules, functional
from pyrift.torch._clipping import clip_grad_norm_
from pyrift.torch._muon.joint import muon_with_adamw
from pyrift.torch._muon.rule import Muon
from pyrift.torch._optimizer.guarded import Guarded
from pyrift.torch._optimizer.optimizer import Optimizer
from pyrift.torch._rules import *  # noqa: F403
from pyrift.torch._schedule_free import AdamWScheduleFree

__all__ = ["AdamWScheduleFree", "Guarded", "Optimizer", "clip_grad_norm_", "functional"]
__all__ += ["Muon", "muon_with_adamw"]
__all__ += _rules.__all__

_claim_exports(__name__)
