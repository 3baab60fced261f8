"""What version 0.1 stored goes on exactly as it did there."""

import io
import lzma
import pickle
import platform
from pathlib import Path

import pytest
import torch

import pyrift
import pyrift.torch
from tests.reference import make_torch_fixtures as maker
from tests.torch.twins import assert_same

every_case = pytest.mark.parametrize("case", maker.CASES, ids="-".join)


@pytest.fixture(scope="module")
def stored():
    lacks_fma = (platform.machine(), pyrift.instruction_set()) == ("x86_64", "baseline")
    name = "torch-0.1-no-fma.pickle.xz" if lacks_fma else "torch-0.1-fma.pickle.xz"
    with lzma.open(Path(maker.__file__).with_name("fixtures") / name) as file:
        return pickle.load(file)


def read(data):
    return torch.load(io.BytesIO(data), weights_only=True)


@every_case
def test_a_state_dict_resumes(stored, case):
    optimizer, saved = maker.start(*case), read(stored[case]["state_dict"])
    for value, source in zip(maker.values_of(optimizer), saved["values"], strict=True):
        value.detach().copy_(source)
    optimizer.load_state_dict(saved["optimizer"])
    assert_same(maker.train(optimizer, maker.LATER_STEPS), read(stored[case]["later"]))


@every_case
def test_a_pickled_optimizer_resumes(stored, case):
    optimizer = pickle.loads(stored[case]["pickle"])
    assert (optimizer.last_step.step, optimizer.skipped_step_count) == (3, 1)
    assert_same(maker.train(optimizer, maker.LATER_STEPS), read(stored[case]["later"]))
    assert (optimizer.last_step.step, optimizer.max_grad_norm) == (6, 100)


def test_a_blank_state_asks_a_distributed_checkpoint_for_no_new_key():
    """torch.distributed.checkpoint fills in the state_dict of a step with zero gradients."""
    weight = torch.zeros(3)
    weight.grad = torch.zeros(3)
    optimizer = pyrift.torch.SGD([weight], momentum=0.9, state_precision="int8")
    optimizer.step()
    blank = optimizer.state_dict()
    stored = {"step", "block_order", "momentum_buffer_codes", "momentum_buffer_scale"}
    assert (blank.keys(), blank["state"][0].keys()) == ({"state", "param_groups"}, stored)
