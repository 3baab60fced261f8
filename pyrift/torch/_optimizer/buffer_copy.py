"""The copy of one of a model's buffers, from when it was last known to be good."""

import functools

import torch
from torch import Tensor
from torch.nn import Module

from pyrift._arrays.torch_private import version_of
from pyrift.torch._tensors import is_broadcast, local

# A write through `.data` leaves the version counter as it was. So a buffer up to this size is
# copied after every step, and a larger one is sampled.
_SMALL = 1 << 14
_SAMPLE_SIZE = 1 << 8
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STATISTICS = "running_mean", "running_var", "num_batches_tracked"


class BufferCopy:
    def __init__(self, module: Module, name: str, buffer: Tensor) -> None:
        self.module, self.name, self.buffer = module, name, buffer
        self.copy: Tensor | None = None  # until the buffer is known to be good
        self.is_statistic = name in _STATISTICS
        self._version: int | None = None  # None once the module has been given another tensor
        self._was_written: bool | None = None  # before the last good step, if there has been one
        self._changes_unseen = False

    def follow(self, buffer: Tensor) -> None:
        if buffer is not self.buffer:
            self.buffer, self._version = buffer, None

    def fits(self) -> bool:
        own, copy = local(self.buffer), self.copy
        form = own.shape, own.dtype, own.device
        return copy is not None and form == (copy.shape, copy.dtype, copy.device)

    def differs(self) -> bool:
        """Whether the copy fits, and has other bits than the buffer."""
        if self.copy is None or not self.fits():
            return False
        return not _bits(local(self.buffer)).equal(_bits(self.copy))

    def copy_anew(self) -> None:
        with torch.inference_mode(False):
            self.copy = local(self.buffer).detach().clone()

    def retake(self) -> None:
        """Accepts a change that no batch has made."""
        self.copy_anew()
        self._version = _version(self.buffer)

    def note_good_step(self) -> bool:
        """Returns whether the buffer has to be copied. The copy must fit."""
        version, own = _version(self.buffer), local(self.buffer)
        self._was_written, self._version = version != self._version, version
        if self._was_written or self._changes_unseen or own.numel() <= _SMALL:
            return True
        assert self.copy is not None
        self._changes_unseen = not _sample(own).equal(_sample(self.copy))
        return self._changes_unseen

    def put_back(self, is_routine: bool) -> None:
        own, copy = local(self.buffer), self.copy
        if copy is None:  # the buffer is newer than the last good step
            if not _is_finite(own):
                getattr(self.module, "reset_running_stats", lambda: None)()
        elif self.fits() and _bits(own).equal(_bits(copy)):  # it may be read-only
            self._version = _version(self.buffer)
        elif self._seems_edited(copy, is_routine) and _is_as_finite(own, copy):
            self.retake()
        else:
            self._restore(copy)

    def _seems_edited(self, copy: Tensor, is_routine: bool) -> bool:
        """Whether the change is the caller's, such as a new mask, rather than the batch's.

        A batch changes what the batch before it did. Before the first good step nothing tells, and
        the batch is blamed unless the skip is a routine one.
        """
        if local(self.buffer).shape != copy.shape:
            return True
        is_usual = not is_routine if self._was_written is None else self._was_written
        return not (self.is_statistic or is_usual) and _version(self.buffer) != self._version

    def _restore(self, copy: Tensor) -> None:
        buffer = self.buffer
        is_resized = local(buffer).shape != copy.shape
        # A tensor that the forward pass has put here may be part of the caller's batch.
        if self._version is None or is_resized or is_broadcast(local(buffer)):
            with torch.inference_mode(False):
                self.buffer = (
                    buffer.new_empty(copy.shape) if is_resized else buffer.detach().clone()
                )
            setattr(self.module, self.name, self.buffer)
        with torch.inference_mode():  # which may write to any tensor
            local(self.buffer).copy_(copy)
        self._version = _version(self.buffer)


def _version(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else version_of(buffer)


def _bits(tensor: Tensor) -> Tensor:
    """NaN equals itself in these, and torch has more operations for them than for float8."""
    return tensor if tensor.is_complex() else tensor.view(_INTEGERS[tensor.itemsize])


def _numbers(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize == 1 else tensor


def _is_finite(tensor: Tensor) -> bool:
    return bool(_numbers(tensor).isfinite().all())


def _is_as_finite(tensor: Tensor, before: Tensor) -> bool:
    """A mask may hold infinities."""
    return _is_finite(tensor) or not (_is_finite(before) or _numbers(tensor).isnan().any())


def _sample(tensor: Tensor) -> Tensor:
    return _bits(tensor).take(_sample_places(tensor.numel(), tensor.device))


@functools.lru_cache(maxsize=64)
def _sample_places(size: int, device: torch.device) -> Tensor:
    """Scattered by the golden ratio, so that they follow no row or column."""
    with torch.inference_mode(False):
        steps = torch.arange(_SAMPLE_SIZE, dtype=torch.float64, device="cpu") * (5**0.5 - 1) / 2
        return (steps.frac() * size).long().to(device)
