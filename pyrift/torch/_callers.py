"""Recognises the wrappers that change what a call means, and say so in no other way.

Only the call stack tells that ZeRO has handed over a share of a model, or that a step is not one of
the run's. A wrapper that is not recognised is treated as any other caller.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal

_CHECKPOINTING = "torch.distributed.checkpoint.state_dict"
_DEEPSPEED_SHARDERS = tuple(
    f"deepspeed.runtime.{name}"
    for name in ("zero", "bf16_optimizer", "reflow", "superoffload", "zenflow")
)


def _frames() -> Iterator[tuple[FrameType, str]]:
    """Each frame and the name of its module, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame, str(frame.f_globals.get("__name__"))
        frame = frame.f_back


def _selves_in(modules: str | tuple[str, ...]) -> Iterator[Any]:
    # Reading f_locals keeps a copy of them alive, so other modules' frames are left alone.
    frames = (frame for frame, module in _frames() if module.startswith(modules))
    return (frame.f_locals["self"] for frame in frames if "self" in frame.f_locals)


def enclosing_zero() -> Any:
    """The ZeroRedundancyOptimizer that is making an optimizer for its rank's share, or None."""
    # The package is slow to import, and whoever uses the class has imported it.
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    return zero and next((c for c in _selves_in(zero.__module__) if isinstance(c, zero)), None)


def enclosing_deepspeed() -> Any:
    """The DeepSpeed optimizer that is stepping one group of its rank's shard, or None."""
    return next(_selves_in(_DEEPSPEED_SHARDERS), None) if "deepspeed" in sys.modules else None


def is_stepping_deepspeeds_copies() -> bool:
    """Even without ZeRO, DeepSpeed gives the optimizer float32 copies of a 16-bit model."""
    copiers = *_DEEPSPEED_SHARDERS, "deepspeed.runtime.fp16"
    return "deepspeed" in sys.modules and any(module.startswith(copiers) for _, module in _frames())


def is_making_state() -> bool:
    """Whether torch.distributed.checkpoint is taking a step only to have the state allocated.

    It does so on the ranks that have no state yet, and the others take no part.
    """
    return any(module == _CHECKPOINTING for _, module in _frames())


def purpose_of_state_dict() -> Literal["parts", "whole", "to be filled in", None]:
    """What torch.distributed.checkpoint wants a `state_dict` for, if it is the one that asks.

    `get_state_dict` passes it on in "parts", or gathers it into a "whole". `set_state_dict` asks
    for one "to be filled in" from such a whole.
    """
    if state_dict_being_set() is not None:
        return "to be filled in"
    frames = [frame for frame, module in _frames() if module == _CHECKPOINTING]
    if any(getattr(frame.f_locals.get("info"), "full_state_dict", False) for frame in frames):
        return "whole"
    return "parts" if frames else None


def state_dict_being_set() -> Any:
    """What torch.distributed.checkpoint's `set_state_dict` was given, or None outside it."""
    frames = (frame for frame, module in _frames() if module == _CHECKPOINTING)
    loads = (frame for frame in frames if frame.f_code.co_name == "_load_optim_state_dict")
    return next((frame.f_locals.get("state_dict", {}) for frame in loads), None)


def is_asked_by_grad_scaler() -> bool:
    """Whether the nearest caller outside pyrift is GradScaler itself."""
    outside = (module for _, module in _frames() if not module.startswith("pyrift."))
    return next(outside, None) == "torch.amp.grad_scaler"


def depth_of_user() -> int:
    """The `stacklevel` at which a warning from the calling function names the user's line."""
    for depth, (_, module) in enumerate(_frames()):
        if not module.startswith(("pyrift.", "torch.")):
            return depth
    return 1
