"""The rules over JAX pytrees, on any platform: values and state are mirrored on the host."""

from pyrift._public import claim_exports as _claim_exports
from pyrift.jax._optimizer import Optimizer, step_together
from pyrift.jax._rules import SGD, Adam, AdamW, RMSProp
from pyrift.jax._trees import Group

__all__ = ["SGD", "Adam", "AdamW", "Group", "Optimizer", "RMSProp", "step_together"]

_claim_exports(__name__)
