"""At the limits of memory and of size, a call works or is refused by cause."""

import copy
import functools
import itertools
import sys

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import pyrift
import pyrift.torch
from pyrift import Group, InvalidArgumentError
from tests.stress import trainers
from tests.support import builds

MOST_PARAMETERS = 2**24


def refused_under_a_cap(kinds, directory, rise):
    """The trainers' calls that lacked memory at first. Each changed nothing, and then succeeded."""
    if sys.platform != "linux":
        pytest.skip("needs a cap on the address space")
    names = (kind.__name__ for kind in kinds)
    command = sys.executable, "-m", "tests.stress.capped", directory, rise, *names
    # Without these, malloc keeps enough freed memory to get by on.
    output = builds.run(*command, MALLOC_MMAP_THRESHOLD_="65536", MALLOC_ARENA_MAX="1")
    print(output)
    lines = map(str.split, output.splitlines())
    return {(getattr(trainers, kind), call) for kind, call, count in lines if int(count)}


@pytest.mark.parametrize("kind", [trainers.Core, trainers.Torch])
def test_under_a_memory_cap_each_call_succeeds_or_changes_nothing(kind, tmp_path, size):
    refused = {call for _, call in refused_under_a_cap([kind], tmp_path, size(1024, 32))}
    assert refused >= {"make", "state", "load_checkpoint" if kind is trainers.Core else "step"}


def test_so_it_does_on_the_special_paths(tmp_path, size):
    refused = refused_under_a_cap(trainers.SPECIAL, tmp_path, size(2048, 256))
    stepping = trainers.CoreMuon, trainers.CoreSparse, trainers.TorchMuon, trainers.TorchLatecomers
    assert refused >= {(kind, "step") for kind in stepping}
    assert refused >= {(kind, "average") for kind in trainers.EVALUATING}
    assert (trainers.TorchHead, "head") in refused


@pytest.mark.parametrize(
    "take", [pyrift.SGD, pyrift.GradientAccumulator, pyrift.global_gradient_norm]
)
def test_too_many_parameters_are_refused_before_any_is_examined(take):
    half = Group([None] * (MOST_PARAMETERS // 2))
    for parameters in itertools.repeat(None), [half, half, Group([None])]:
        with pytest.raises(InvalidArgumentError, match=f"at most {MOST_PARAMETERS} parameters"):
            take(parameters)


def test_so_they_are_by_torch():
    with pytest.raises(InvalidArgumentError, match=f"at most {MOST_PARAMETERS} parameters"):
        pyrift.torch.SGD([None] * (MOST_PARAMETERS + 1))


def test_the_longest_name(tmp_path):
    parameters, path = {"é" * 2048: np.ones(1)}, tmp_path / "run.riftckpt"
    optimizer = pyrift.Adam(parameters)
    pyrift.save_checkpoint(path, parameters, optimizer)
    assert pyrift.load_checkpoint(path, parameters, optimizer).step == 0
    with pytest.raises(InvalidArgumentError, match="longer than 4096 bytes"):
        pyrift.Adam({"é" * 2048 + "e": np.ones(1)})


def test_torch_takes_a_name_of_any_length():
    parameter = torch.nn.Parameter(torch.ones(()))
    parameter.grad = torch.ones(())
    pyrift.torch.SGD([("é" * 5000, parameter)], lr=1).step()
    assert parameter.item() == 0


@pytest.mark.full
def test_a_checkpoint_whose_header_could_not_be_loaded_is_not_saved(tmp_path):
    path, parameters = tmp_path / "run.riftckpt", [np.ones(1)]
    pyrift.save_checkpoint(path, parameters)
    with pytest.raises(pyrift.CheckpointError, match="header"):
        pyrift.save_checkpoint(path, parameters, metadata={"text": "x" * 10**8})
    assert pyrift.load_checkpoint(path, parameters).metadata == {}


def calls_made_by(function):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(calls)


def use_core(count, path):
    values = [np.ones(2) for _ in range(count)]
    with pyrift.Adam([Group([value], weight_decay=0.1) for value in values]) as optimizer:
        optimizer.step([np.ones(2)] * count)
        for group in optimizer.groups:
            group.weight_decay = 0
        optimizer.load_state(optimizer.state())
        pyrift.save_checkpoint(path, values, optimizer)
        pyrift.load_checkpoint(path, values, optimizer)


def use_torch(count, _):
    parameters = [torch.nn.Parameter(torch.ones(2)) for _ in range(count)]
    optimizer = pyrift.torch.Adam([{"params": parameter} for parameter in parameters])
    for parameter in parameters:
        parameter.grad = torch.ones(2)
    for rate in (0.1, 0.2):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("use", [use_core, use_torch])
def test_python_does_no_more_per_group_for_ten_times_the_groups(use, tmp_path):
    """benchmarks/scaling.py measures the time and the memory."""
    _, few, many = (
        calls_made_by(functools.partial(use, count, tmp_path / "run")) for count in (1, 50, 500)
    )
    assert many < 10.5 * few


@pytest.mark.parametrize("repeated", [0, 1])
def test_torch_still_refuses_a_parameter_in_two_groups(repeated):
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))]} for _ in range(3)]
    with pytest.raises(ValueError, match=r"more than one parameter group|listed twice"):
        pyrift.torch.SGD([*groups, copy.copy(groups[repeated])])
    optimizer = pyrift.torch.SGD(groups)
    assert list(map(id, optimizer.param_groups)) == list(map(id, groups))
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group(copy.copy(groups[repeated]))


BEYOND_32_BITS = 2**31 + 5
ENDS = [0, 2**31 - 1, 2**31, -1]


@pytest.mark.huge
@pytest.mark.parametrize("storage", ["contiguous", "paged"])
def test_adam_with_compact_state_beyond_32_bit_sizes(storage):
    value, gradient = (np.zeros(BEYOND_32_BITS, bfloat16) for _ in range(2))
    options = {"state_precision": "int8", "state_storage": storage, "page_size": 64}
    with pyrift.Adam([value], learning_rate=1, maximum_gradient_norm=None, **options) as optimizer:
        assert optimizer.state_payload_bytes == 3 * BEYOND_32_BITS + 4 * (2**25 + 1)
        assert optimizer.state_page_count == (2**25 + 1 if storage == "paged" else 0)
        gradient[ENDS] = 1, 1, 1, 1e30
        with pytest.raises(pyrift.NonFiniteError, match=f"element {BEYOND_32_BITS - 1} of"):
            optimizer.step([gradient])
        gradient[-1] = -1
        assert optimizer.step([gradient]).gradient_norm == 2
    assert list(value[ENDS]) == [-1, -1, -1, 1] and np.count_nonzero(value.view(np.int16)) == 4


@pytest.mark.huge
def test_torch_beyond_32_bit_sizes():
    parameter = torch.nn.Parameter(torch.zeros(BEYOND_32_BITS, dtype=torch.bfloat16))
    parameter.grad = torch.zeros_like(parameter)
    parameter.grad[ENDS] = 1
    pyrift.torch.SGD([parameter], lr=1, max_grad_norm=1).step()
    assert parameter[ENDS].tolist() == [-0.5] * 4 and parameter.count_nonzero() == 4


@pytest.mark.huge
def test_sparse_rows_and_full_values_beyond_32_bit_sizes():
    value, rows = np.zeros((2**28 + 1, 8), bfloat16), [2**28, 0, 2**28]
    with pyrift.SGD({"table": value}, learning_rate=1) as optimizer:
        optimizer.step([pyrift.SparseRows(rows, np.full((3, 8), 1 + 2**-12, np.float32))])
        full = optimizer.full_values()["table"]
    assert full[[0, -1], [0, -1]].tolist() == [-1 - 2**-12, -2 - 2**-11]
    assert np.count_nonzero(value.view(np.int16)) == np.count_nonzero(full.view(np.int32)) == 16


@pytest.mark.huge
@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (pyrift.Adafactor, {}),
        (pyrift.Muon, {"stacked": True, "iterations": 1, "state_precision": "int8"}),
    ],
)
def test_matrices_beyond_32_bit_sizes(rule, options):
    """The first and the last of a stack move as they do in a stack of those two."""

    def stepped(count):
        value, gradient = (np.zeros((count, 4, 2**14), bfloat16) for _ in range(2))
        gradient[[0, -1]] = np.random.default_rng(0).standard_normal((2, 4, 2**14))
        with rule([value], **options) as optimizer:
            optimizer.step([gradient])
        assert not value[1:-1].view(np.int16).any()
        return value[[0, -1]].astype(np.float32)

    many, two = stepped(2**15 + 1), stepped(2)
    assert many / np.linalg.norm(many) == pytest.approx(two / np.linalg.norm(two), rel=2**-6)


@pytest.mark.huge
def test_a_head_with_more_than_two_to_the_31_logits():
    inputs, weight = np.ones((2**16 + 1, 1), np.float32), np.zeros((2**15, 1), np.float32)
    classes = np.zeros(len(inputs), np.int64)
    classes[-1] = 2**15 - 1
    value, (_, for_weight) = pyrift.losses.linear_cross_entropy(
        inputs, weight, classes, upstream=len(inputs)
    )
    assert value == pytest.approx(15 * np.log(2))
    assert for_weight[[0, 1, -1], 0] == pytest.approx([2 - 2**16, 2, 1], rel=1e-3)


@pytest.mark.huge
def test_a_checkpoint_beyond_32_bit_sizes(tmp_path):
    value, path = np.zeros(BEYOND_32_BITS, bfloat16), tmp_path / "run.riftckpt"
    value[ENDS] = 1, 2, 3, 4
    with pyrift.SGD([value]) as optimizer:
        pyrift.save_checkpoint(path, [value], optimizer)
        value[ENDS] = 0
        pyrift.load_checkpoint(path, [value], optimizer)
    path.unlink()
    assert list(value[ENDS]) == [1, 2, 3, 4]
