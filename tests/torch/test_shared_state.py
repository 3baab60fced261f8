"""State that the caller made, shares with other processes, or writes to behind torch's back."""

import copy
import io
import math
import multiprocessing
import pickle

import numpy as np
import pytest
import torch

import pyrift
import pyrift.torch
from pyrift._arrays import torch_private
from pyrift.torch._state import watch
from pyrift.torch._state.bound import BoundState
from tests.torch.twins import RULES, Twins, assert_near, assert_same, randn, snapshot


def adam(dtype=torch.float32, shape=(2, 3), **options):
    """Each step moves the weight by -0.1."""
    weight = torch.zeros(shape, dtype=dtype)
    weight.grad = torch.ones_like(weight)
    return weight, pyrift.torch.Adam([weight], lr=0.1, **options)


def take_steps(optimizer, count):
    for _ in range(count):
        optimizer.step()


def in_a_forked_worker(*arguments):
    worker = multiprocessing.get_context("fork").Process(target=take_steps, args=arguments)
    worker.start()
    worker.join()
    assert worker.exitcode == 0


forks = pytest.mark.filterwarnings("ignore:.*fork")


@forks
@pytest.mark.parametrize(
    ("step", "make_slot"),
    [
        (torch.tensor(0.0), torch.zeros_like),
        (torch.zeros(1), torch.zeros_like),
        (torch.tensor(0), lambda weight: torch.zeros(3, 2).t()),
        (torch.tensor(0.0).double(), lambda weight: torch.zeros_like(weight).double()),
        (torch.tensor(0.0).bfloat16(), torch.zeros_like),
        (torch.tensor(0).byte(), torch.zeros_like),
    ],
)
def test_forked_workers_share_the_state_that_the_caller_made(step, make_slot):
    weight, optimizer = adam()
    made = {"step": step.clone(), "exp_avg": make_slot(weight), "exp_avg_sq": make_slot(weight)}
    for tensor in (weight, *made.values()):
        tensor.share_memory_()
    optimizer.state[weight].update(made)
    for _ in range(2):
        in_a_forked_worker(optimizer, 5)
    assert made["step"] == 10
    assert_near(weight, torch.full((2, 3), -1.0))
    assert_near(made["exp_avg"], torch.full((2, 3), 1 - 0.9**10))
    optimizer.step()
    assert all(optimizer.state[weight][key] is made[key] for key in made)


@forks
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "options"), [RULES[1], RULES[5], RULES[10], ("Lion", {})])
def test_workers_that_take_turns_make_one_run(name, options, dtype, precision):
    def start():
        weight = randn(70, 0).to(dtype)
        weight.grad = randn(70, 1).to(dtype)
        optimizer = getattr(pyrift.torch, name)([weight], **options, state_precision=precision)
        take_steps(optimizer, 3)
        return weight, optimizer

    (weight, optimizer), (_, alone) = start(), start()
    for tensor in (weight, *optimizer.state[weight].values()):
        tensor.share_memory_()
    for _ in range(2):
        in_a_forked_worker(optimizer, 2)
        take_steps(optimizer, 2)
    take_steps(alone, 8)
    assert_same(snapshot(optimizer), snapshot(alone))


@forks
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adagrad_shares_its_sums_as_torchs_does(dtype):
    weight = torch.zeros(3, dtype=dtype).share_memory_()
    weight.grad = torch.ones_like(weight)
    optimizer = pyrift.torch.Adagrad([weight], initial_accumulator_value=0.1)
    optimizer.share_memory()
    for _ in range(2):
        in_a_forked_worker(optimizer, 5)
    assert_near(optimizer.state[weight]["sum"], torch.full((3,), 10.1))


def test_shared_state_is_not_converted_to_int8():
    weight, optimizer = adam()
    optimizer.step()
    optimizer.state[weight]["exp_avg"].share_memory_()
    optimizer.state_precision = "int8"
    with pytest.raises(pyrift.InvalidArgumentError, match="in shared memory"):
        optimizer.step()


def test_the_callers_tensors_are_stepped_in_place_whatever_their_layout():
    weight, optimizer = adam()
    steps, pairs, transposed = torch.zeros(3), torch.zeros(2, 3, 2), torch.zeros(3, 2).t()
    optimizer.state[weight] = {"step": steps[1], "exp_avg": pairs[..., 0], "exp_avg_sq": transposed}
    take_steps(optimizer, 4)
    assert steps.tolist() == [0, 4, 0]
    assert_near(pairs, torch.tensor([1 - 0.9**4, 0]).expand(2, 3, 2))
    assert_near(transposed, torch.full((2, 3), 1 - 0.999**4))


def test_one_tensor_for_two_slots_becomes_two():
    weight, optimizer = adam()
    zeros = torch.zeros(()).expand(2, 3)
    optimizer.state[weight] = {"step": 0, "exp_avg": zeros, "exp_avg_sq": zeros}
    take_steps(optimizer, 4)
    assert_near(weight, torch.full((2, 3), -0.4))


@pytest.mark.parametrize(
    "step",
    [
        5,
        5.0,
        np.int64(5),
        2**24 - 2,
        2**40 + 1,
        torch.tensor(2.0**24 - 2),
        torch.tensor(254.0).bfloat16(),
        torch.tensor(126).char(),
    ],
    ids=repr,
)
def test_a_count_goes_on_past_what_its_type_holds(step):
    (weight, optimizer), (_, resumed) = adam(), adam()
    optimizer.step()
    optimizer.state[weight]["step"] = copy.deepcopy(step)
    take_steps(optimizer, 5)
    assert optimizer.state[weight]["step"].item() == int(step) + 5
    resumed.load_state_dict(optimizer.state_dict())
    resumed.step()
    assert (
        resumed.last_step.step == resumed.state_dict()["state"][0]["step"].item() == int(step) + 6
    )


@pytest.mark.parametrize("count", [-1, 0.5, math.nan])
def test_a_step_that_is_no_count_is_refused(count):
    weight, optimizer = adam()
    take_steps(optimizer, 2)
    optimizer.state[weight]["step"].fill_(count)
    with pytest.raises(pyrift.InvalidArgumentError, match="must be a count"):
        optimizer.step()


# Each takes hold of a slot now, and returns a way to get at it later.
def asking(optimizer, weight, key):
    return lambda: optimizer.state[weight][key].data


def asking_for_a_state_dict(optimizer, weight, key):
    return lambda: optimizer.state_dict()["state"][0][key].numpy()


def keeping_the_state(optimizer, weight, key):
    state = optimizer.state
    return lambda: state[weight][key].data


def keeping_the_entry(optimizer, weight, key):
    entry = optimizer.state[weight]
    return lambda: entry[key].data


def keeping_the_tensor(optimizer, weight, key):
    tensor = optimizer.state[weight][key]
    return lambda: tensor.data


def keeping_an_array(optimizer, weight, key):
    array = optimizer.state[weight][key].numpy()
    return lambda: array


def lending_an_array(optimizer, weight, key):
    array = optimizer.state[weight][key].numpy().copy()
    optimizer.state[weight][key] = torch.from_numpy(array)
    return lambda: array


def keeping_a_state_dict(optimizer, weight, key):
    saved = optimizer.state_dict()
    return lambda: saved["state"][0][key].data


HOLDS = [
    asking,
    asking_for_a_state_dict,
    keeping_the_state,
    keeping_the_entry,
    keeping_the_tensor,
    keeping_an_array,
    lending_an_array,
]


def write_after_some_steps(hold, optimizer, weight, key, number):
    take_steps(optimizer, 10)
    reach = hold(optimizer, weight, key)
    take_steps(optimizer, 10)
    reach()[...] = number
    return weight.clone()


@pytest.mark.parametrize("hold", [*HOLDS, keeping_a_state_dict])
def test_a_hidden_write_cannot_overflow_float16(hold):
    weight, optimizer = adam(torch.float16)
    before = write_after_some_steps(hold, optimizer, weight, "exp_avg_sq", 0)
    weight.grad.zero_()
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_same(weight, before)


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize(("key", "number"), [("exp_avg", math.nan), ("exp_avg_sq", -1)])
def test_a_hidden_write_is_checked(hold, key, number):
    weight, optimizer = adam()
    before = write_after_some_steps(hold, optimizer, weight, key, number)
    with pytest.raises(pyrift.InvalidArgumentError, match=f"element 0 of the {key} "):
        optimizer.step()
    assert_same(weight, before)


def test_hidden_writes_are_checked_without_torchs_private_counters(monkeypatch):
    monkeypatch.setattr(torch_private, "_storage_use_count", None)
    monkeypatch.setattr(watch, "version_of", lambda _: object())
    test_a_hidden_write_is_checked(keeping_an_array, "exp_avg", math.inf)


def test_a_slot_may_be_replaced_through_a_state_dict_that_was_kept():
    twins = Twins("cpu", values=[randn((4, 4), 0)]).train()
    entries = [optimizer.state_dict()["state"][0] for optimizer, _ in twins.sides]
    for _ in range(3):  # without a look at the state
        twins.ours.step()
        twins.theirs.step()
    for entry in entries:
        entry["former"], entry["exp_avg"] = entry["exp_avg"], torch.ones_like(entry["exp_avg"])
    twins.train()


def test_other_strides_at_the_same_address_take_effect():
    twins = Twins("cpu", values=[randn((4, 4), 0)]).train()
    for optimizer, (parameter,) in twins.sides:
        slot = optimizer.state[parameter]["exp_avg"]
        slot.data = slot.data.t()
    twins.train()


@pytest.mark.parametrize("spills", [False, True])
def test_state_that_nobody_can_write_to_is_not_read_twice(monkeypatch, tmp_path, spills):
    def checks_in_three_steps():
        checks.clear()
        take_steps(optimizer, 3)
        return len(checks)

    checks, check_again = [], BoundState._check_again
    monkeypatch.setattr(
        BoundState, "_check_again", lambda *all: checks.append(0) or check_again(*all)
    )
    weight, optimizer = adam(state_spill=tmp_path if spills else None)
    take_steps(optimizer, 2)
    assert checks_in_three_steps() == 0
    optimizer.state[weight]["exp_avg"].numpy().mean()
    assert checks_in_three_steps() == 1
    saved = optimizer.state_dict()
    assert checks_in_three_steps() == 1
    kept = saved["state"][0]["exp_avg"], optimizer.state
    assert checks_in_three_steps() == 3
    del kept
    assert checks_in_three_steps() == 1


@pytest.mark.parametrize(("name", "options"), [RULES[0], RULES[4], RULES[5], RULES[9]])
def test_the_callers_own_state_is_left_alone(name, options):
    own = {"epoch": 3, "names": ["a"], ("a", 1): None, "nested": {"step": "x", "exp_avg": 1}}
    twins = Twins("cpu", name, options)
    twins.ours.state.update(own)
    twins.train(2, absent=[4]).ours.state["epoch"] = own["epoch"] = 4
    pickled = pickle.loads(pickle.dumps(twins.train(2, absent=[4]).ours))
    twins.ours.state[twins.own[4]]["note"] = "never stepped"
    loaded = getattr(pyrift.torch, name)(twins.own)
    loaded.load_state_dict(twins.ours.state_dict())
    loaded.step()
    for optimizer in (twins.ours, loaded, pickled):
        assert {key: optimizer.state[key] for key in own} == own
    assert loaded.state[twins.own[4]]["note"] == "never stepped"


def loaded_whole(optimizer):
    file = io.BytesIO()
    torch.save(optimizer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def seen_through_numpy(optimizer):
    next(iter(optimizer.state.values()))["exp_avg"].numpy()
    optimizer.validation = "full"  # binds anew
    return optimizer


@pytest.mark.parametrize("again", [loaded_whole, seen_through_numpy])
def test_memory_that_cannot_be_resized_is_not_read_twice_for_ever(monkeypatch, again):
    _, optimizer = adam()
    take_steps(optimizer, 2)
    optimizer = again(optimizer)
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.ones_like(weight)
    take_steps(optimizer, 3)
    with monkeypatch.context() as patch:
        patch.setattr(BoundState, "_check_again", lambda _: pytest.fail("it was read again"))
        take_steps(optimizer, 2)
    array = optimizer.state[weight]["exp_avg_sq"].numpy()
    take_steps(optimizer, 3)
    array[0] = -1
    with pytest.raises(pyrift.RiftError, match="exp_avg_sq"):
        optimizer.step()
