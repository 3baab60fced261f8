"""Two ranks whose emulated GPUs decide each step between them, against two that wait."""

import contextlib
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

import pyrift.torch
from tests.torch import gpus
from tests.torch.rank_group import joined
from tests.torch.twins import assert_same, randn, snapshot


def train(rank, *, capturable):
    value = randn((5 + rank, 3), rank)
    options = {"max_grad_norm": 1.0, "shard_group": dist.group.WORLD, "capturable": capturable}
    optimizer = pyrift.torch.AdamW([value], **options)
    for step in range(6):
        value.grad = randn(value.shape, 10 * step + rank)
        if (step, rank) == (2, 1):
            value.grad[0, 0] = torch.nan
        if (step, rank) == (4, 0):  # so that only this rank makes a new plan
            value.data = value.data.T.contiguous().T
        optimizer.step()
    assert (optimizer.last_step.step, optimizer.skipped_step_count) == (5, 1)

    before = snapshot(optimizer)
    optimizer.param_groups[0]["eps"] = -rank or 1e-8
    with pytest.raises(pyrift.RiftError, match="eps" if rank else "another participant"):
        optimizer.step()
        optimizer.last_step  # noqa: B018
    assert_same(snapshot(optimizer), before)

    # Here rank 0 hears of the failure from its next step, which rank 1 must not fail in turn.
    for step in range(4):
        optimizer.param_groups[0]["eps"] = -1 if (step, rank) == (0, 1) else 1e-8
        is_told = step == (capturable and rank == 0)
        with pytest.raises(pyrift.RiftError) if is_told else contextlib.nullcontext():
            if capturable or step != 1:
                optimizer.step()
    assert optimizer.last_step.step == 7
    return snapshot(optimizer)


def main(rank, folder):
    warnings.simplefilter("ignore")
    with joined(rank, folder), gpus.Emulated().in_use():
        assert_same(train(rank, capturable=True), train(rank, capturable=False))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
    print("agreed")
