"""State that is saved, loaded, copied and edited."""

import copy
import math
import pickle

import pytest
import safetensors.torch
import torch

import pyrift
import pyrift.torch
from tests.torch.twins import RULES, Twins, assert_same, randn, snapshot, through_a_file


@pytest.mark.parametrize(("name", "options"), RULES)
def test_state_goes_both_ways_with_torch(place, name, options):
    twins = Twins(place, name, options).train(1, absent=[0, 4]).train(2, absent=[4])
    ours, theirs = (through_a_file(optimizer.state_dict()) for optimizer, _ in twins.sides)
    twins.ours = getattr(pyrift.torch, name)(twins.own)
    twins.theirs = getattr(torch.optim, name)(twins.other)
    twins.ours.load_state_dict(theirs)
    twins.theirs.load_state_dict(ours)
    twins.train()


def deep_copy(optimizer):
    return copy.deepcopy(optimizer)


def pickled(optimizer):
    return pickle.loads(pickle.dumps(optimizer))


def reloaded(optimizer):
    made = type(optimizer)(copy.deepcopy(optimizer.param_groups[0]["params"]), max_grad_norm=1)
    made.load_state_dict(optimizer.state_dict())
    return made


@pytest.mark.parametrize("duplicate", [deep_copy, pickled, reloaded])
@pytest.mark.parametrize(("name", "options"), [RULES[1], RULES[5], RULES[8]])
def test_a_copy_goes_on_bit_for_bit_and_shares_nothing(place, name, options, duplicate):
    twins = Twins(place, name, options, max_grad_norm=1).train()
    other, before = duplicate(twins.ours), snapshot(twins.ours)
    twins.fill()
    for parameter, original in zip(other.param_groups[0]["params"], twins.own, strict=True):
        parameter.grad = original.grad
    other.step()
    assert_same(snapshot(twins.ours), before)
    twins.step()
    assert_same(snapshot(other), snapshot(twins.ours))
    assert other.last_step == twins.ours.last_step


@pytest.mark.parametrize(("name", "options"), [RULES[0], RULES[4], RULES[5]])
def test_the_number_of_steps_is_saved_though_no_parameter_took_them_all(name, options):
    twins = Twins("cpu", name, options).train(4, absent=[0, 1]).train(5, absent=[2, 3, 4])
    saved = through_a_file(twins.ours.state_dict())
    twins.ours = getattr(pyrift.torch, name)(twins.own)
    for optimizer, _ in twins.sides:
        optimizer.load_state_dict(copy.deepcopy(saved))
    assert twins.train(1).ours.last_step.step == 10


def test_save_hooks_see_the_whole_state():
    optimizer = Twins("cpu", "SGD").train().ours
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    assert optimizer.state_dict()["wrapped"]["step_count"] == 3


def test_state_can_go_to_safetensors():
    state = Twins("cpu").train().ours.state_dict()["state"]
    flat = {f"{index}.{key}": item for index in state for key, item in state[index].items()}
    assert_same(safetensors.torch.load(safetensors.torch.save(flat)), flat)


def test_loading_rolls_back_and_takes_other_layouts_and_old_files(place):
    twins = Twins(place).train()
    saved = through_a_file(twins.theirs.state_dict())
    twins.train()
    twins.theirs.load_state_dict(copy.deepcopy(saved))
    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].t().contiguous().t()
    saved["state"][0]["step"] = 3
    saved["param_groups"][0]["capturable"] = True
    del saved["param_groups"][0]["maximize"]
    twins.ours.load_state_dict(saved)
    assert twins.train().ours.last_step.step == 6


def test_loading_does_not_round_state_to_a_parameters_type():
    source = Twins("cpu").train()
    optimizer = pyrift.torch.AdamW([parameter.detach().bfloat16() for parameter in source.own])
    optimizer.load_state_dict(source.ours.state_dict())
    loaded = optimizer.state_dict()["state"]
    assert not any(entry.pop("remainder").any() for entry in loaded.values())
    assert_same(loaded, source.ours.state_dict()["state"])


def test_load_hooks_see_the_whole_state():
    twins, seen = Twins("cpu").train(), []
    twins.ours.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    twins.ours.register_load_state_dict_post_hook(lambda each: seen.append(len(each.state)))
    for _ in range(2):
        twins.ours.load_state_dict({"wrapped": twins.theirs.state_dict()})
    assert seen == [5, 5]
    twins.train()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda saved: saved["state"][4].update(exp_avg=torch.ones(3)), r"shape \(3,\)"),
        (lambda saved: saved["state"][4].update(exp_avg=[1.0]), "not a tensor"),
        (lambda saved: saved["state"][4].update(exp_avg=torch.ones(70).char()), "of a float type"),
        (lambda saved: saved["state"][4].pop("exp_avg_sq"), "lacks 'exp_avg_sq'"),
        (lambda saved: saved["state"][4].update(step=-1), "must be a count"),
        (lambda saved: saved["param_groups"][0].update(eps=0), "eps is 0"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "doesn't match the size"),
        (lambda saved: saved["param_groups"].clear(), "different number"),
    ],
)
def test_a_refused_load_changes_nothing(spoil, words):
    twins = Twins("cpu").train()
    saved = through_a_file(twins.ours.state_dict())
    saved["param_groups"][0]["lr"] = 9
    before = snapshot(twins.train().ours)
    spoil(saved)
    with pytest.raises(ValueError, match=words):
        twins.ours.load_state_dict(saved)
    assert_same(snapshot(twins.ours), before)
    twins.train()


def move_data(optimizer, parameter):
    for tensor in optimizer.state[parameter].values():
        tensor.data = tensor.data.clone()


def swap_entries(optimizer, parameter):
    state, other = optimizer.state, optimizer.param_groups[0]["params"][1]
    state[parameter], state[other] = state[other], state[parameter]


EDITS = {
    "scale": lambda o, p: o.state[p]["exp_avg"].mul_(3),
    "replace": lambda o, p: o.state[p].update(exp_avg=torch.ones_like(p)),
    "transpose": lambda o, p: o.state[p].update(exp_avg=o.state[p]["exp_avg"].t()),
    "write the count": lambda o, p: o.state[p]["step"].data.fill_(40),
    "replace the count": lambda o, p: o.state[p].update(step=torch.tensor(7.0)),
    "add a key": lambda o, p: o.state[p].update(average=torch.zeros(2)),
    "rename": lambda o, p: o.state[p].update(
        exp_avg=o.state[p]["exp_avg_sq"], exp_avg_sq=o.state[p]["exp_avg"].abs_()
    ),
    "reorder": lambda o, p: o.state[p].update(exp_avg=o.state[p].pop("exp_avg")),
    "delete": lambda o, p: o.state.pop(p),
    "clear": lambda o, p: o.state.clear(),
    "move": move_data,
    "swap": swap_entries,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edits_to_the_state_take_effect(place, edit):
    twins = Twins(place, values=[randn((4, 4), seed).to(place) for seed in range(2)]).train()
    for _ in range(2):
        for optimizer, parameters in twins.sides:
            edit(optimizer, parameters[0])
        twins.train(2)


def test_edited_state_is_checked_again(place):
    twins = Twins(place, on_nonfinite="raise").train()
    state = twins.ours.state[twins.own[4]]
    state["exp_avg"][7], state["exp_avg_sq"][7], twins.own[4].grad[7] = 3e38, 0, 0
    before = snapshot(twins.ours)
    with pytest.raises(pyrift.NonFiniteError, match=r"element 7 .* would overflow"):
        twins.ours.step()
    assert_same(snapshot(twins.ours), before)
    state["exp_avg"][7] = math.nan
    with pytest.raises(pyrift.InvalidArgumentError, match="element 7 of the exp_avg"):
        twins.ours.step()


def test_points_may_be_pruned_and_grown_as_in_gaussian_splatting(place):
    twins = Twins(place, "Adam", {"lr": 0.01, "eps": 1e-15}, [randn((8, 3), 0).to(place)]).train()
    for resize in (lambda each: each[2:], lambda each: torch.cat([each, each[:3] * 0])):
        for optimizer, parameters in twins.sides:
            state = optimizer.state.pop(parameters[0])
            state.update({key: resize(state[key]) for key in ("exp_avg", "exp_avg_sq")})
            parameters[0] = torch.nn.Parameter(resize(parameters[0].detach()))
            optimizer.param_groups[0]["params"][0] = parameters[0]
            optimizer.state[parameters[0]] = state
        twins.train()


def test_an_ordinary_step_keeps_its_binding(place):
    twins = Twins(place).train(1)
    binding = twins.ours._plan
    for step in range(4):
        for optimizer, parameters in twins.sides:
            optimizer.param_groups[0].update(lr=0.01 * step, betas=(0.9 - 0.1 * step, 0.99))
            parameters[0].data = parameters[0].data.clone()
            optimizer.state[parameters[0]]["mine"] = torch.tensor(step)
        twins.ours.state_dict()
        twins.train(1, absent=[step])
    assert twins.ours._plan is binding
