"""The weight average against torch's AveragedModel, and Schedule-Free against its package."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import schedulefree  # type: ignore[import-untyped]
import torch
from torch.optim import swa_utils

import pyrift.torch
from floors import Traffic
from harness import Bench, Result, check_agreement
from steps import Field

DECAY = 0.999
AVERAGE_BYTES = 8  # read and written, per element


def _add_ours(field: Field, name: str, rule: Any, **options: Any) -> Any:
    made = []

    def make(parameters: list[Any]) -> Any:
        made.append(rule(parameters, max_grad_norm=1, **options))
        return made[0]

    field.add_torch(name, make, clips=False, zeroes=False)
    return made[0]


def _beside_plain(field: Field, name: str, plain_bytes: int) -> Result:
    """The average may add the time of its own bytes, and no more."""
    return field.result(name, "ours without", plain_bytes / (plain_bytes + AVERAGE_BYTES))


def fused_with_average(averages: list[Any], parameters: list[Any]) -> Any:
    """torch's AdamW, whose steps update an AveragedModel. That is added to `averages`."""
    model, optimizer = torch.nn.ParameterList(parameters), torch.optim.AdamW(parameters, fused=True)
    blend = swa_utils.get_ema_multi_avg_fn(DECAY)  # type: ignore[no-untyped-call]
    averages.append(averaged := swa_utils.AveragedModel(model, multi_avg_fn=blend))
    optimizer.register_step_post_hook(lambda *_: averaged.update_parameters(model))
    return optimizer


def average(bench: Bench, workload: str) -> Iterator[Result]:
    field, peer = Field(bench, workload), "torch clip + fused + AveragedModel"
    name, averages = "torch.AdamW(max_grad_norm=1, ema_decay)", list[Any]()
    field.add_torch(peer, partial(fused_with_average, averages), zeroes=False)
    _add_ours(field, "ours without", pyrift.torch.AdamW)
    ours = _add_ours(field, name, pyrift.torch.AdamW, ema_decay=DECAY)
    field.race()
    with ours.averaged_parameters():
        check_agreement(ours.param_groups[0]["params"], list(averages[0].parameters()), 1e-3)
    yield field.result(name, peer, 1.7 if bench.device == "cpu" else 1.25)
    yield _beside_plain(field, name, Traffic(surveyed=1, slots=2, clears=False).bytes_per_element)


def average_bfloat16(bench: Bench, workload: str) -> Iterator[Result]:
    field = Field(bench, workload, torch.Tensor.bfloat16)
    name = "torch.AdamW(max_grad_norm=1, ema_decay), bfloat16 values"
    _add_ours(field, "ours without", pyrift.torch.AdamW)
    _add_ours(field, name, pyrift.torch.AdamW, ema_decay=DECAY)
    field.race(tolerance=0)
    # The gradient is read twice; the value, its remainder and two moments are read and written.
    yield _beside_plain(field, name, 2 * 2 + 2 * (2 + 2 + 4 + 4))


def in_train_mode(rule: Any, parameters: list[Any], **options: Any) -> Any:
    optimizer = rule(parameters, **options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def schedule_free(bench: Bench, workload: str) -> Iterator[Result]:
    field, name = Field(bench, workload), "torch.AdamWScheduleFree(max_grad_norm=1)"
    theirs = partial(in_train_mode, schedulefree.AdamWScheduleFree)
    peers = {"torch clip + schedulefree": True, "torch clip + schedulefree loop": False}
    for peer, foreach in peers.items():
        field.add_torch(peer, partial(theirs, foreach=foreach), zeroes=False)
    _add_ours(field, name, partial(in_train_mode, pyrift.torch.AdamWScheduleFree))
    field.race(traffic := Traffic(surveyed=1, slots=2, clears=False))
    yield field.result(name, min(peers, key=field.times.__getitem__), 4, traffic)
