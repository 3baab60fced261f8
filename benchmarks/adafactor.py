"""Adafactor against torch's, with clipping."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import pyrift
import pyrift.torch
from harness import Bench, Result
from steps import Field

TARGET = 10


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def _race(
    bench: Bench, workload: str, suffix: str, form: Callable[[Tensor], Tensor]
) -> Iterator[Result]:
    """The loop is torch's default on every device: `foreach` needs a second copy of the model."""
    field, peer = Field(bench, workload, form), "torch clip + loop"
    core, dropin = f"Adafactor{suffix}", f"torch.Adafactor{suffix}"
    field.add_torch(peer, torch.optim.Adafactor, zeroes=False)
    field.add_pyrift(core, pyrift.Adafactor, passed=True, maximum_gradient_norm=1)
    field.add_torch(
        dropin,
        lambda each: pyrift.torch.Adafactor(each, max_grad_norm=1),
        clips=False,
        zeroes=False,
    )
    field.race()
    yield field.result(core, peer, TARGET)
    yield field.result(dropin, peer, TARGET)


def adafactor(bench: Bench, workload: str) -> Iterator[Result]:
    yield from _race(bench, workload, "", Tensor.float)


def adafactor_channels_last(bench: Bench, workload: str) -> Iterator[Result]:
    yield from _race(bench, workload, ", channels_last", _channels_last)
