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
from tests.support import builds

MOST_PARAMETERS = 2**24


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
@pytest.mark.parametrize("kind", ["Core", "Torch"])
def test_under_a_memory_cap_each_call_succeeds_or_changes_nothing(kind, tmp_path, size):
    command = sys.executable, "-m", "tests.stress.capped", kind, tmp_path, size(1024, 32)
    # Without these, malloc keeps enough freed memory to get by on.
    output = builds.run(*command, MALLOC_MMAP_THRESHOLD_="65536", MALLOC_ARENA_MAX="1")
    print(output)
    refused = {name for name, count in map(str.split, output.splitlines()) if int(count)}
    assert refused >= {"make", "state", "load_checkpoint" if kind == "Core" else "step"}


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
def test_a_checkpoint_beyond_32_bit_sizes(tmp_path):
    value, path = np.zeros(BEYOND_32_BITS, bfloat16), tmp_path / "run.riftckpt"
    value[ENDS] = 1, 2, 3, 4
    with pyrift.SGD([value]) as optimizer:
        pyrift.save_checkpoint(path, [value], optimizer)
        value[ENDS] = 0
        pyrift.load_checkpoint(path, [value], optimizer)
    path.unlink()
    assert list(value[ENDS]) == [1, 2, 3, 4]
