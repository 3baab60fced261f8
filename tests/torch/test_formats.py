"""16-bit parameters, compact state and spilled state."""

import copy
import itertools
import math
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import pyrift
import pyrift.torch
from tests.torch.twins import (
    RULES,
    SHAPES,
    Twins,
    assert_same,
    randn,
    reversed_axes,
    snapshot,
    through_a_file,
    with_gaps,
)

PRECISIONS = ["float32", "bfloat16", "int8"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LION = "Lion", {"lr": 0.01, "weight_decay": 0.1}
EVERY_SLOT = [RULES[1], RULES[4], RULES[5], RULES[8], RULES[10], LION]


class Run:
    """An optimizer whose gradients depend only on the step."""

    def __init__(self, place, rule=RULES[1], dtype=torch.float32, layout=torch.clone, **extras):
        values = [layout(randn(shape, i).to(place, dtype)) for i, shape in enumerate(SHAPES)]
        self.values = [torch.nn.Parameter(value) for value in values]
        self.optimizer = getattr(pyrift.torch, rule[0])(self.values, **rule[1], **extras)

    def train(self, steps):
        for step in steps:
            for index, value in enumerate(self.values):
                gradient = randn(value.shape, 100 * step + index).to(value)
                value.grad = None if index == step else gradient
            self.optimizer.step()
        return self

    def resume(self, other, saved=None):
        with torch.no_grad():
            for own, source in zip(self.values, other.values, strict=True):
                own.copy_(source)
        self.optimizer.load_state_dict(saved or through_a_file(other.optimizer.state_dict()))
        return self

    def numbers(self):
        """The slots in float32, whatever their format."""
        values = [value.detach().cpu() for value in self.values]
        reader = type(self.optimizer)(values)
        reader.load_state_dict(self.optimizer.state_dict())
        state = reader.state_dict()["state"]
        return {(i, key): state[i][key] for i in state for key in state[i] if key != "remainder"}

    def fields(self):
        entries = self.optimizer.state_dict()["state"].values()
        on_host = "step", "block_order"
        return [item for entry in entries for key, item in entry.items() if key not in on_host]


@pytest.fixture
def spill(place, tmp_path):
    return tmp_path if place == "cpu" else "host"


def is_spilled(tensor, spill):
    if spill == "host":
        return tensor.is_pinned()
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(each, 16) for each in line.split()[0].split("-"))
        if begin <= tensor.data_ptr() < end:
            return str(spill) in line
    return False


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("name", "options"), RULES)
def test_16_bit_values_follow_the_float64_run(place, name, options, dtype):
    values = [randn(shape, seed).to(place, dtype) for seed, shape in enumerate(SHAPES)]
    twins = Twins(place, name, options, values)
    for _ in range(20):
        twins.fill()
        twins.ours.step()
        twins.theirs.step()
    for own, other in zip(twins.own, twins.other, strict=True):
        rounding = torch.finfo(dtype).eps / 2
        torch.testing.assert_close(own.cpu().double(), other, rtol=rounding, atol=2e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("gradient", "lr", "decay", "expected"), [(1, 1e-3, 0, 0.9), (0, 0.01, 0.1, 0.905)]
)
def test_bfloat16_does_not_stall(place, precision, gradient, lr, decay, expected):
    weight = torch.ones(256, device=place, dtype=torch.bfloat16)
    weight.grad = torch.full_like(weight, gradient)
    optimizer = pyrift.torch.AdamW([weight], lr, weight_decay=decay, state_precision=precision)
    for _ in range(100):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(expected, abs=2**-8)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_step_is_that_of_pyrifts_own_optimizer(place, dtype, precision):
    ours = randn((9, 30), 0).to(place, dtype)
    other, ours.grad = ours.clone(), randn((9, 30), 1).to(place, dtype)
    optimizer = pyrift.torch.AdamW([("w", ours)], 0.01, max_grad_norm=1, state_precision=precision)
    with pyrift.AdamW({"w": other}, learning_rate=0.01, state_precision=precision) as core:
        for _ in range(5):
            optimizer.step()
            core.step({"w": ours.grad})
        assert_same(ours, other)
        counted = [v for k, v in optimizer.state[ours].items() if k not in ("step", "block_order")]
        assert sum(each.nbytes for each in counted) == core.state_payload_bytes


@pytest.mark.parametrize("layout", [torch.clone, reversed_axes, with_gaps])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", EVERY_SLOT)
def test_a_resumed_or_rebuilt_run_goes_on_bit_for_bit(place, rule, dtype, precision, layout):
    def start():
        return Run(place, rule, dtype, layout, state_precision=precision)

    run = start().train(range(3))
    saved = through_a_file(run.optimizer.state_dict())
    for entry in saved["state"].values():  # as safetensors would have it
        entry.update({key: item.contiguous() for key, item in entry.items()})
    resumed, rebuilt = start().resume(run, saved).train(range(3, 6)), start()
    for step in range(6):
        rebuilt.train([step]).optimizer.max_grad_norm = 1e9 + step
    run.train(range(3, 6))
    for other in (resumed, rebuilt):
        assert_same(snapshot(other.optimizer), snapshot(run.optimizer))


@pytest.mark.parametrize(("source", "target"), list(itertools.product(PRECISIONS, repeat=2)))
@pytest.mark.parametrize("rule", [RULES[1], RULES[8]])
def test_state_loads_into_any_format_and_layout(place, rule, source, target):
    run = Run(place, rule, torch.bfloat16, reversed_axes, state_precision=source).train(range(4))
    other = Run(place, rule, torch.bfloat16, state_precision=target).resume(run)
    rounding = {"float32": 0, "bfloat16": 2**-8, "int8": 2**-2}[target]
    torch.testing.assert_close(other.numbers(), run.numbers(), rtol=rounding, atol=0)
    theirs, ours = (each.optimizer.state[each.values[3]]["remainder"] for each in (run, other))
    top_bytes = [
        each >> 8 if each.dtype == torch.int16 else each.short() for each in (theirs, ours)
    ]
    assert theirs.any()
    assert_same(*top_bytes)
    other.train([5])


def test_int8_state_stands_for_the_numbers_of_float32_state(place):
    exact, coded = (
        Run(place, layout=reversed_axes, state_precision=precision).train([9])
        for precision in ("float32", "int8")
    )
    torch.testing.assert_close(coded.numbers(), exact.numbers(), rtol=0.25, atol=1e-9)
    state = coded.optimizer.state[coded.values[4]]
    flat = safetensors.torch.load(safetensors.torch.save(state))
    assert_same(flat, {key: item.cpu() for key, item in state.items()})


def test_the_format_may_change_in_mid_run_and_a_slot_be_set(place):
    run = Run(place, dtype=torch.bfloat16).train(range(2))
    for precision in ("int8", "bfloat16", "float32", "int8"):
        loaded = Run(place, dtype=torch.bfloat16, state_precision=precision).resume(run)
        run.optimizer.state_precision = precision
        assert_same(snapshot(run.train([7]).optimizer), snapshot(loaded.train([7]).optimizer))
    run.optimizer.state[run.values[4]]["exp_avg"] = torch.full((70,), 1e4)
    assert run.train([8]).numbers()[4, "exp_avg"].min() > 4000


@pytest.mark.parametrize("precision", PRECISIONS[:2])
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("rule", [RULES[1], RULES[5]])
def test_state_goes_through_torchs_optimizer(place, rule, dtype, precision):
    run = Run(place, rule, dtype, state_precision=precision).train(range(3))
    theirs = getattr(torch.optim, rule[0])(run.values)
    theirs.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    numbers = {key: item.to(dtype).float() for key, item in run.numbers().items()}
    run.optimizer.load_state_dict(theirs.state_dict())
    assert_same(run.numbers(), numbers)
    assert not any(
        entry.get("remainder", torch.zeros(())).any() for entry in run.optimizer.state.values()
    )
    theirs.step()
    run.train([5])


@pytest.mark.parametrize("their_dtype", DTYPES)
def test_a_remainder_that_went_through_torchs_optimizer_is_dropped(their_dtype):
    run = Run("cpu", dtype=torch.bfloat16).train(range(3))
    theirs = torch.optim.Adam([value.detach().to(their_dtype) for value in run.values])
    theirs.load_state_dict(run.optimizer.state_dict())
    run.optimizer.load_state_dict(theirs.state_dict())
    assert not any(entry["remainder"].any() for entry in run.optimizer.state.values())


@pytest.mark.parametrize("is_reloaded", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS[:2])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_pruning_may_leave_the_remainder_behind(place, dtype, precision, is_reloaded):
    def pruned(cut):
        weight = randn((6, 3), 0).to(place, dtype)
        weight.grad = randn((6, 3), 1).to(place, dtype)
        optimizer = pyrift.torch.AdamW([weight], state_precision=precision)
        optimizer.step()
        weight.data, weight.grad = weight.data[2:], weight.grad[2:]
        state = optimizer.state[weight]
        state["remainder"].zero_()
        state.update({key: state[key][2:] for key in cut})
        if is_reloaded:
            optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        return snapshot(optimizer)

    moments = "exp_avg", "exp_avg_sq"
    assert_same(pruned(moments), pruned([*moments, "remainder"]))


@pytest.mark.parametrize("fused", [False, True])
def test_torchs_sgd_goes_on_from_int8_momentum(fused):
    run = Run("cpu", ("SGD", {"lr": 1, "momentum": 0.5, "fused": fused}), state_precision="int8")
    momentum = run.train([9]).numbers()[4, "momentum_buffer"]
    theirs = torch.optim.SGD(run.values)
    theirs.load_state_dict(run.optimizer.state_dict())
    theirs.step()
    expected = momentum / 2 + run.values[4].grad
    assert_same(theirs.state[run.values[4]]["momentum_buffer"], expected)
    run.optimizer.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(run.numbers()[4, "momentum_buffer"], expected, rtol=0.25, atol=0)


def test_int8_momentum_is_loaded_from_its_codes():
    """A partial load of a distributed checkpoint from 0.1 leaves the numbers at zero."""
    run = Run("cpu", RULES[5], state_precision="int8").train([9])
    saved = through_a_file(run.optimizer.state_dict())
    for entry in saved["state"].values():
        entry["momentum_buffer"].zero_()
    resumed = Run("cpu", RULES[5], state_precision="int8").resume(run, saved)
    assert_same(snapshot(resumed.optimizer), snapshot(run.optimizer))


def test_torch_cannot_take_int8_codes_for_numbers():
    run = Run("cpu", state_precision="int8").train([9])
    theirs = torch.optim.Adam(run.values)
    theirs.load_state_dict(run.optimizer.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()
    with pytest.raises(pyrift.InvalidArgumentError, match=r"exp_avg_codes .* not torch\.int8"):
        run.optimizer.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"exp_avg_scale": None}, r"exp_avg_scale .* shape \(2,\)"),
        ({"block_order": torch.tensor([1])}, "must list its axes"),
        ({"remainder": torch.zeros(3, dtype=torch.int8)}, r"remainder .* shape \(3,\)"),
        ({"exp_avg_sq": torch.full((70,), -1.0)}, "element 0 of the exp_avg_sq"),
    ],
)
def test_a_refused_load_changes_nothing(place, changes, words):
    run = Run(place, dtype=torch.bfloat16, state_precision="int8").train([9])
    saved = through_a_file(run.optimizer.state_dict())
    saved["state"][4].update(changes)
    before = snapshot(run.train([8]).optimizer)
    with pytest.raises(pyrift.InvalidArgumentError, match=words):
        run.optimizer.load_state_dict(saved)
    assert_same(snapshot(run.optimizer), before)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_bad_step_changes_nothing(place, spill, precision):
    run = Run(place, dtype=torch.float16, state_precision=precision, state_spill=spill).train([9])
    before = snapshot(run.optimizer)
    run.values[4].grad[69] = math.inf
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        run.optimizer.step()
    assert_same(snapshot(run.optimizer), before)


def test_complex_parameters_keep_their_full_state(place):
    values = [randn(5, 0, dtype).to(place) for dtype in (torch.complex64, torch.float32)]
    twins = Twins(place, values=values, state_precision="int8").train(2, absent=[1])
    twins.fill()
    twins.ours.step()
    assert ["exp_avg_codes" in twins.ours.state[each] for each in twins.own] == [False, True]


@on_linux
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_spilled_state_changes_no_result_and_stays_spilled(place, spill, dtype, precision):
    def start(**extras):
        return Run(place, RULES[1], dtype, reversed_axes, state_precision=precision, **extras)

    plain, spilled = start().train(range(3)), start(state_spill=spill).train(range(3))
    copied = copy.deepcopy(spilled)
    runs = [spilled, copied, start(state_spill=spill).resume(plain), start().resume(spilled)]
    runs[3].optimizer.state_spill = spill
    assert all(is_spilled(each, spill) for each in runs[2].fields() if each.numel())
    expected = snapshot(plain.train(range(3, 6)).optimizer)
    for run in runs:
        found = snapshot(run.train(range(3, 6)).optimizer)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
        assert all(is_spilled(each, spill) for each in run.fields() if each.numel())
    spilled.optimizer.state_spill = None
    assert not any(is_spilled(each, spill) for each in spilled.train([7]).fields())


@on_linux
def test_spilled_state_outlives_its_optimizer_and_then_goes(tmp_path):
    run = Run("cpu", state_spill=str(tmp_path)).train([9])
    kept = run.optimizer.state[run.values[4]]["exp_avg"]
    expected = kept.clone()
    del run
    assert_same(kept, expected)
    del kept
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert not list(tmp_path.iterdir())


def test_a_directory_that_is_too_small_is_refused_at_construction(tmp_path):
    weight = torch.zeros(1).expand(shutil.disk_usage(tmp_path).total).requires_grad_()
    with pytest.raises(pyrift.InvalidArgumentError, match=r"state_spill .* No space"):
        pyrift.torch.AdamW([weight], state_spill=tmp_path)


@pytest.mark.gpu
def test_state_on_the_host_is_ready_when_the_step_returns(gpu, tmp_path):
    weight = torch.zeros(1 << 24, device=gpu)
    weight.grad = torch.ones_like(weight)
    optimizer = pyrift.torch.SGD([weight], momentum=1, state_spill="host")
    for step in range(1, 4):
        optimizer.step()
        assert optimizer.state[weight]["momentum_buffer"][-1] == step
    with pytest.raises(pyrift.InvalidArgumentError, match="state_spill"):
        pyrift.torch.SGD([weight], state_spill=tmp_path)
