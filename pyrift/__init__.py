"""Optimizer steps that are all or nothing, and fast."""

from pyrift import losses, schedules
from pyrift._arrays.sparse import SparseRows
from pyrift._checkpoint.checkpoint import TrainingCheckpoint, load_checkpoint, save_checkpoint
from pyrift._ffi import native as _native
from pyrift._ffi.runtime import backend_available, instruction_set, set_thread_count, thread_count
from pyrift._gradients.accumulator import GradientAccumulator
from pyrift._gradients.clipping import clip_gradient_norm, clip_gradient_value, global_gradient_norm
from pyrift._optimizer import rules as _rules
from pyrift._optimizer.joint import JointOptimizer
from pyrift._optimizer.muon_with_adamw import muon_with_adamw
from pyrift._optimizer.optimizer import Optimizer
from pyrift._optimizer.parameters import Group, Parameter
from pyrift._optimizer.rules import *  # noqa: F403
from pyrift._optimizer.stats import StepStats
from pyrift._optimizer.together import step_together
from pyrift._public import claim_exports as _claim_exports
from pyrift.errors import (
    BackendUnavailableError,
    CheckpointError,
    DeviceError,
    InvalidArgumentError,
    NonFiniteError,
    RiftError,
)

__version__ = _native.decode(_native.lib.rt_version())

__all__ = [
    "BackendUnavailableError",
    "CheckpointError",
    "DeviceError",
    "GradientAccumulator",
    "Group",
    "InvalidArgumentError",
    "JointOptimizer",
    "NonFiniteError",
    "Optimizer",
    "Parameter",
    "RiftError",
    "SparseRows",
    "StepStats",
    "TrainingCheckpoint",
    "backend_available",
    "clip_gradient_norm",
    "clip_gradient_value",
    "global_gradient_norm",
    "instruction_set",
    "load_checkpoint",
    "losses",
    "muon_with_adamw",
    "save_checkpoint",
    "schedules",
    "set_thread_count",
    "step_together",
    "thread_count",
]
__all__ += _rules.__all__

_claim_exports(__name__)
