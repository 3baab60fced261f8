"""Two real processes, on gloo over loopback."""

import importlib.util

import pytest
import torch

import pyrift.torch
from tests.support.programs import on_two_ranks
from tests.torch import ranks


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """Their folder and their outputs. Starting them is slow, so they play every scenario."""
    folder = tmp_path_factory.mktemp("ranks")
    return folder, on_two_ranks(ranks.__name__, folder)


def test_under_deepspeed(tmp_path):
    if not importlib.util.find_spec("deepspeed"):  # importing it would patch this process's torch
        pytest.skip("needs deepspeed")
    outputs = on_two_ranks("tests.torch.deepspeed_ranks", tmp_path)
    if not all("stage 3 passed" in output for output in outputs):
        pytest.fail("\n".join(outputs), pytrace=False)


@pytest.mark.parametrize("scenario", ranks.SCENARIOS)
def test_on_two_ranks(two_ranks, scenario):
    outputs = two_ranks[1]
    if not all(f"{scenario} passed" in output.splitlines() for output in outputs):
        pytest.fail("\n".join(outputs), pytrace=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("package", [pyrift.torch, torch.optim], ids=["pyrift", "torch"])
def test_a_checkpoint_from_two_ranks_resumes_on_one(two_ranks, package):
    model = ranks.network()
    optimizer = package.AdamW(model.parameters())
    ranks.load_checkpoint(model, optimizer, two_ranks[0])
    for step in range(3, 6):
        ranks.backward(model, step)
        torch.nn.utils.clip_grad_norm_(model.parameters(), ranks.LIMIT)
        optimizer.step()
    ranks.assert_matches_single_process(model, 6)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_bfloat16_shards_resume_on_one_rank_bit_for_bit(two_ranks):
    resumed, _ = ranks.bfloat16_run(range(5, 12), False, two_ranks[0] / "bfloat16")
    unbroken, _ = ranks.bfloat16_run(range(12), False)
    ranks.assert_same(ranks.whole(resumed), ranks.whole(unbroken))
