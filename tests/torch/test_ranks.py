"""Two real processes, on gloo over loopback."""

import importlib.util

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import pyrift.torch
from tests.support.programs import on_two_ranks
from tests.torch.ranks import checkpoints, compact, find_scenarios, runs
from tests.torch.twins import assert_same


@pytest.fixture(scope="module")
def two_ranks(request, tmp_path_factory):
    """Their folder and their outputs. Starting them is slow, so they play every chosen scenario."""
    folder = tmp_path_factory.mktemp("ranks")
    chosen = (item for item in request.session.items if "two_ranks" in item.fixturenames)
    names = dict.fromkeys(item.callspec.params["scenario"] for item in chosen)
    (folder / "scenarios").write_text("\n".join(names))
    return folder, on_two_ranks("tests.torch.ranks", folder)


def test_under_deepspeed(tmp_path):
    if not importlib.util.find_spec("deepspeed"):  # importing it would patch this process's torch
        pytest.skip("needs deepspeed")
    outputs = on_two_ranks("tests.torch.deepspeed_ranks", tmp_path)
    if not all("stage 3 passed" in output for output in outputs):
        pytest.fail("\n".join(outputs), pytrace=False)


@pytest.mark.parametrize("scenario", find_scenarios())
def test_on_two_ranks(two_ranks, scenario):
    outputs = two_ranks[1]
    if not all(f"{scenario} passed" in output.splitlines() for output in outputs):
        pytest.fail("\n".join(outputs), pytrace=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("package", [pyrift.torch, torch.optim], ids=["pyrift", "torch"])
@pytest.mark.parametrize("scenario", ["checkpoint"])
def test_a_checkpoint_from_two_ranks_resumes_on_one(two_ranks, scenario, package):
    model = runs.network()
    optimizer = package.AdamW(model.parameters())
    checkpoints.load_checkpoint(model, optimizer, two_ranks[0])
    for step in range(3, 6):
        runs.backward(model, step)
        torch.nn.utils.clip_grad_norm_(model.parameters(), runs.LIMIT)
        optimizer.step()
    runs.assert_matches_single_process(model, 6)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("scenario", ["bfloat16_shards"])
def test_bfloat16_shards_resume_on_one_rank_bit_for_bit(two_ranks, scenario):
    resumed, _ = checkpoints.bfloat16_run(range(5, 12), False, two_ranks[0] / "bfloat16")
    unbroken, _ = checkpoints.bfloat16_run(range(12), False)
    assert_same(runs.whole(resumed), runs.whole(unbroken))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("scenario", ["int8_checkpoint"])
def test_int8_shards_load_into_a_model_that_is_not_sharded(two_ranks, scenario):
    model = torch.nn.ParameterList(torch.zeros(shape).bfloat16() for shape in compact.SHAPES)
    options = compact.RULES["AdamW"]
    optimizer = pyrift.torch.AdamW(model.parameters(), **options, state_precision="bfloat16")
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=two_ranks[0] / "int8")
    set_optimizer_state_dict(model, optimizer, state)
    for value, expected in zip(model, torch.load(two_ranks[0] / "int8.0.pt"), strict=True):
        found = optimizer.state[value]
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)
