"""Two ranks under DeepSpeed's ZeRO, beside torch's optimizer under the same."""

import json
import math
import os
import sys
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist

import pyrift
import pyrift.torch
from tests.support.builds import ROOT
from tests.support.programs import snippets
from tests.torch.rank_group import joined
from tests.torch.twins import assert_same, randn

MANUALS_CONFIG = json.loads(snippets(ROOT / "docs" / "distributed.md", "json")[0])


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)).to(dtype)


def engine_with(package, stage, clipping, dtype=torch.float32, **extras):
    model = network(dtype)
    groups = [{"params": list(layer.parameters())} for layer in model]
    return engine_of(model, package.AdamW(groups, 0.01, eps=1e-3, **extras), stage, clipping)


def engine_of(model, optimizer, stage, clipping):
    config = MANUALS_CONFIG | {
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        "gradient_clipping": clipping,
        "bf16": {"enabled": model[0].weight.dtype == torch.bfloat16},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, factors):
    """A factor scales the gradient of one output, and so reaches only some shards of a group."""
    for step, factor in enumerate(factors):
        inputs = randn((4, 4), 2 * step + dist.get_rank()).to(engine.module[0].weight.dtype)
        engine.backward((engine(inputs).float().square() * torch.tensor([factor, 1])).mean())
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return [parameter.detach().clone() for parameter in engine.parameters()]


def follows_torch(stage, dtype):
    """The factor of 1e4 would be a spike to a guard that saw only one group's shard."""
    factors = [1] * 12 + [1e4, 1]
    for clipping in (0.1, 0.0):
        ours, theirs = (
            train(engine_with(package, stage, clipping, dtype), factors)
            for package in (pyrift.torch, torch.optim)
        )
        torch.testing.assert_close(ours, theirs)


def skips_whole(stage):
    for clipping in (1.0, 0.0):
        engine = engine_with(pyrift.torch, stage, clipping)
        before = train(engine, [1, 1])
        assert_same(train(engine, [math.nan]), before)
        assert all(value.isfinite().all() for value in train(engine, [1]))


def refuses_to_clip(stage):
    with pytest.raises(pyrift.InvalidArgumentError, match="gradient_clipping"):
        train(engine_with(pyrift.torch, stage, 0.0, max_grad_norm=1), [1])


def refuses_muon(stage):
    for make in (lambda m: pyrift.torch.Muon([m[0].weight]), pyrift.torch.muon_with_adamw):
        model = network()
        with pytest.raises(pyrift.InvalidArgumentError, match="DeepSpeed's ZeRO"):
            train(engine_of(model, make(model), stage, 0.0), [1])


def refuses_an_average(stage):
    with pytest.raises(pyrift.InvalidArgumentError, match="never reach the model"):
        train(engine_with(pyrift.torch, stage, 0.0, torch.bfloat16, ema_decay=0.5), [1])


def main(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    with joined(rank, folder):
        # Otherwise DeepSpeed compiles it, for a minute.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        refuses_an_average(0)
        for stage in (1, 2, 3):
            follows_torch(stage, torch.bfloat16 if stage == 1 else torch.float32)
            skips_whole(stage)
            refuses_to_clip(stage)
            refuses_muon(stage)
            refuses_an_average(stage)
            print(f"stage {stage} passed", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
