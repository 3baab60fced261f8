"""Optimizer steps that are all or nothing, and fast."""

from pyrift import _native, losses, schedules
from pyrift._accumulator import GradientAccumulator
from pyrift._checkpoint import TrainingCheckpoint, load_checkpoint, save_checkpoint
from pyrift._gradients import clip_gradient_norm, clip_gradient_value, global_gradient_norm
from pyrift._optimizer import Optimizer, StepStats
from pyrift._parameters import Group, Parameter
from pyrift._rules import SGD, Adam, AdamW, RMSProp
from pyrift._runtime import backend_available, instruction_set, set_thread_count, thread_count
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
    "SGD",
    "Adam",
    "AdamW",
    "BackendUnavailableError",
    "CheckpointError",
    "DeviceError",
    "GradientAccumulator",
    "Group",
    "InvalidArgumentError",
    "NonFiniteError",
    "Optimizer",
    "Parameter",
    "RMSProp",
    "RiftError",
    "StepStats",
    "TrainingCheckpoint",
    "backend_available",
    "clip_gradient_norm",
    "clip_gradient_value",
    "global_gradient_norm",
    "instruction_set",
    "load_checkpoint",
    "losses",
    "save_checkpoint",
    "schedules",
    "set_thread_count",
    "thread_count",
]
