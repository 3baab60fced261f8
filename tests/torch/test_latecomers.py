"""Parameters that get their first gradient one by one, as experts and task heads do."""

import copy
import math

import pytest
import torch

import pyrift.torch
from pyrift.torch._optimizer.binding import Binding
from pyrift.torch._state.slots import SlotMaker
from tests.torch.twins import RULES, Twins, assert_same, randn, reversed_axes, snapshot, with_gaps

COUNT = 8


def values_on(place, dtype=torch.float32):
    plain = [randn((3, 30), seed, dtype).to(place) for seed in range(COUNT - 1)]
    return [*plain, reversed_axes(plain[0] + 1)]


def only(*present):
    return set(range(COUNT)) - set(present)


@pytest.fixture
def bindings(monkeypatch):
    made, bind = [], Binding.__init__
    monkeypatch.setattr(Binding, "__init__", lambda *all: made.append(0) or bind(*all))
    return made


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize(("name", "options"), RULES)
def test_they_train_as_under_torch_with_two_bindings(place, bindings, name, options, is_watched):
    twins = Twins(place, name, options, values_on(place))
    for present in (0,), (5,), (0, 2), (), (7, 1, 5), (3,), (3,), range(COUNT):
        twins.fill(absent=only(*present))
        if is_watched:
            twins.step()
        else:
            twins.ours.step(), twins.theirs.step()
    twins.compare()
    assert len(bindings) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"state_precision": "int8", "max_grad_norm": 1}),
        ("AdamW", {"ema_decay": 0.9}),
        ("AdamWScheduleFree", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "state_precision": "bfloat16"}),
        ("Lion", {}),
        ("Adafactor", {}),
        ("Muon", {}),
    ],
)
def test_the_bits_are_those_of_binding_afresh_at_each_step(place, name, options, dtype):
    def run(binds_afresh):
        values = values_on(place, dtype)
        optimizer = getattr(pyrift.torch, name)(values, lr=0.1, **options)
        if name == "AdamWScheduleFree":
            optimizer.train()
        for step, present in enumerate([(0,), (1,), (1, 4), (6,), (6,), (7, 0)]):
            for index, value in enumerate(values):
                value.grad = randn(value.shape, step, dtype).to(place) if index in present else None
            if binds_afresh:
                optimizer._plan = None
            optimizer.step()
            if step % 2:  # has the state checked again
                optimizer.state_dict()
        return snapshot(optimizer)

    assert_same(run(binds_afresh=False), run(binds_afresh=True))


def started(place="cpu"):
    twins = Twins(place, values=values_on(place))
    return twins.train(1, absent=only(0)).train(1, absent=only(1))


def test_a_skipped_step_gives_a_latecomer_no_state(place):
    twins = started(place)
    before = snapshot(twins.ours)
    twins.fill(absent=only(2))
    twins.own[2].grad[0, 0] = math.nan
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        twins.ours.step()
    assert_same(snapshot(twins.ours), before)
    twins.train(1, absent=only(3)).train(2, absent=only(2))


def test_state_that_the_caller_gives_a_waiting_parameter_is_used():
    twins = started()
    for optimizer, parameters in twins.sides:
        optimizer.state[parameters[2]] = copy.deepcopy(optimizer.state[parameters[0]])
    twins.train(absent=only(2))


def test_a_latecomers_state_is_watched_too():
    twins = started().train(1, absent=only(2))
    slot = twins.ours.state[twins.own[2]]["exp_avg"]
    twins.train(absent=only(2))
    slot.untyped_storage().resize_(0)
    with pytest.raises(pyrift.InvalidArgumentError, match="no memory"):
        twins.ours.step()


@pytest.mark.parametrize("index", range(4))
def test_a_gradient_may_not_be_any_latecomers_slot(index):
    twins = started().train(1, absent=only(3)).train(1, absent=only(2))
    twins.own[0].grad = twins.ours.state[twins.own[index]]["exp_avg_sq"]
    with pytest.raises(pyrift.InvalidArgumentError, match="share memory"):
        twins.ours.step()


def test_resumed_parameters_are_bound_together(bindings):
    saved = Twins("cpu", values=values_on("cpu")).train().theirs.state_dict()
    twins = Twins("cpu", values=values_on("cpu"))
    for optimizer, _ in twins.sides:
        optimizer.load_state_dict(copy.deepcopy(saved))
    bindings.clear()
    for index in range(COUNT):
        twins.train(1, absent=only(index))
    assert len(bindings) == 2


def test_parameters_that_could_never_be_stepped_are_no_obstacle():
    values = values_on("cpu")
    frozen = [values[0][1:], torch.ones(2, dtype=torch.int8), torch.ones(2, device="meta")]
    twins = Twins("cpu", values=values, group=lambda parameters: parameters + frozen)
    for index in range(3):
        twins.train(1, absent=only(index))


def test_a_latecomers_state_is_made_while_copies_of_values_have_their_memory(monkeypatch):
    """Or it could get the address that librift last had for one, and be refused as an overlap."""
    values = values_on("cpu")
    twins = Twins("cpu", values=[with_gaps(values[0]), *values[1:]])
    twins.train(1, absent=only(0)).train(1, absent=only(0, 1))
    (binding,) = twins.ours._plan.parts
    (stand_in,) = (member.stand_in for member in binding._with_stand_ins)
    sizes, new = [], SlotMaker.new
    monkeypatch.setattr(
        SlotMaker,
        "new",
        lambda *all: sizes.append(stand_in.untyped_storage().nbytes()) or new(*all),
    )
    twins.train(1, absent=only(2))
    assert sizes == [stand_in.nbytes]


def test_a_latecomer_whose_state_is_taken_away_starts_afresh():
    twins = started().train(2, absent=only(1)).train(1, absent=only(2))
    taken = [optimizer.state.pop(parameters[2]) for optimizer, parameters in twins.sides]
    twins.train(1, absent=only(2))
    assert [entry["step"] for entry in taken] == [1, 1]
