"""The rules over JAX pytrees, on any platform: values and state are mirrored on the host."""

from pyrift._public import claim_exports as _claim_exports
from pyrift.jax import _rules
from pyrift.jax._muon_with_adamw import muon_with_adamw
from pyrift.jax._optimizer import Optimizer, step_together
from pyrift.jax._rules import *  # noqa: F403
from pyrift.jax._trees import Group

__all__ = ["Group", "Optimizer", "muon_with_adamw", "step_together"]
__all__ += _rules.__all__

_claim_exports(__name__)
