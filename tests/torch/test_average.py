"""`ema_decay` against torch's AveragedModel, and `averaged_parameters()`."""

import copy
import math

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import pyrift.torch
from pyrift import InvalidArgumentError
from tests.torch.twins import (
    RULES,
    Twins,
    assert_near,
    assert_same,
    randn,
    reversed_axes,
    snapshot,
    through_a_file,
    with_gaps,
)


def train(optimizer, steps):
    for step in steps:
        for group in optimizer.param_groups:
            for index, p in enumerate(group["params"]):
                p.grad = randn(p.shape, 10 * step + index, p.dtype).to(p.device)
        optimizer.step()
    return optimizer


def weights(place="cpu", dtype=torch.float32):
    shapes = (70, 3), (), (0, 2)
    return [torch.nn.Parameter(randn(shape, 0).to(place, dtype)) for shape in shapes]


def averaged(optimizer):
    with optimizer.averaged_parameters():
        return [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]


@pytest.mark.parametrize(("name", "options"), RULES[::2])
def test_it_is_torchs_averaged_model(place, name, options):
    twins = Twins(place, name, options, ema_decay=0.8)
    model = torch.nn.ParameterList(twins.other)
    peer = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for _ in range(5):
        twins.fill()
        twins.ours.step()
        twins.theirs.step()
        peer.update_parameters(model)
        for ours, theirs in zip(averaged(twins.ours), peer.module, strict=True):
            assert_near(ours, theirs)
    for own, other in zip(twins.own, twins.other, strict=True):
        assert_near(own, other)
    assert twins.ours.state[twins.own[0]]["ema_count"] == peer.n_averaged == 5


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_averaged_in_full(place, dtype, precision):
    """The steps are too small for a 16-bit value to show."""
    weight = torch.ones(3, dtype=dtype, device=place)
    weight.grad = torch.ones_like(weight)
    optimizer = pyrift.torch.SGD([weight], 2**-14, ema_decay=0.5, state_precision=precision)
    optimizer.step(), optimizer.step()
    assert (weight == 1).all()
    assert_same(optimizer.state[weight]["ema"].cpu(), torch.full((3,), 1 - 1.5 * 2**-14))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("layout", [torch.clone, reversed_axes, with_gaps])
@pytest.mark.parametrize("is_spilled", [False, True])
def test_the_values_come_back_after_an_interrupt(place, dtype, layout, is_spilled, tmp_path):
    spill = (tmp_path if place == "cpu" else "host") if is_spilled else None
    runs = [[torch.nn.Parameter(layout(p.detach())) for p in weights(place, dtype)] for _ in "ab"]
    ours, undisturbed = (
        train(pyrift.torch.Adam(own, 0.1, ema_decay=0.5, state_spill=spill), range(3))
        for own in runs
    )
    with pytest.raises(KeyboardInterrupt), torch.inference_mode(), ours.averaged_parameters():
        assert_same(runs[0][0].detach(), ours.state[runs[0][0]]["ema"].to(place, dtype))
        raise KeyboardInterrupt
    assert_same(snapshot(train(ours, [3])), snapshot(train(undisturbed, [3])))


def test_autograd_is_told_of_the_swap():
    optimizer = train(pyrift.torch.SGD(own := weights(), ema_decay=0.5), range(2))
    with optimizer.averaged_parameters():
        loss = own[0].square().sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("is_guarded", [False, True])
def test_while_it_is_swapped_in_nothing_takes_it_for_the_values(is_guarded):
    inner = pyrift.torch.Adam(own := weights(), 0.1, ema_decay=0.5)
    foreign = torch.optim.SGD(weights())
    optimizer = train(pyrift.torch.Guarded([inner, foreign]) if is_guarded else inner, range(3))
    before, saved = snapshot(optimizer), optimizer.state_dict()
    with optimizer.averaged_parameters():
        for use in (
            optimizer.step,
            optimizer.state_dict,
            inner.averaged_parameters().__enter__,
            lambda: optimizer.load_state_dict(saved),
            lambda: copy.deepcopy(optimizer),
        ):
            with pytest.raises(InvalidArgumentError, match="swapped"):
                use()
            assert_same(own[0].detach(), inner.state[own[0]]["ema"])
    assert_same(snapshot(optimizer), before)


def test_a_skipped_step_leaves_it_alone(place):
    optimizer = train(pyrift.torch.AdamW(own := weights(place), ema_decay=0.5), range(2))
    before = snapshot(optimizer)
    own[1].grad.fill_(math.nan)
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}], ids=["plain", "momentum"])
def test_it_resumes_exactly(place, options, precision):
    def make(own):
        return pyrift.torch.SGD(own, 0.1, ema_decay=0.9, state_precision=precision, **options)

    saved = train(make(own := weights(place, torch.bfloat16)), range(3))
    copied, loaded = copy.deepcopy(saved), make(copy.deepcopy(own))
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    expected = snapshot(train(saved, [3, 4]))
    assert_same(snapshot(train(loaded, [3, 4])), expected)
    assert_same(snapshot(train(copied, [3, 4])), expected)


def test_it_can_start_late_and_follow_a_schedule():
    plain = train(pyrift.torch.SGD(weights(), 0.1, 0.9), range(6))
    optimizer = train(pyrift.torch.SGD(own := weights(), 0.1, 0.9), range(3))
    with pytest.raises(InvalidArgumentError, match="ema_decay"):
        averaged(optimizer)
    expected, plans = None, set()
    for step, decay in (3, 0.9), (4, 0.25), (5, 0.5):
        optimizer.ema_decay = decay
        value = train(optimizer, [step]).param_groups[0]["params"][0].detach().clone()
        expected = value if expected is None else value.lerp(expected, decay)
        plans.add(optimizer._plan)
    assert_near(averaged(optimizer)[0], expected)
    assert_same(own, plain.param_groups[0]["params"])  # the momentum went on
    assert len(plans) == 1  # a new decay costs no new binding


def test_it_starts_afresh_after_a_decay_of_zero_or_an_edit():
    optimizer = train(pyrift.torch.Adam(own := weights(), 0.1, ema_decay=0.5), range(2))

    def turn_off():
        optimizer.param_groups[0]["ema_decay"] = None
        train(optimizer, [2])
        assert_same(averaged(optimizer)[0], own[0].detach())
        optimizer.ema_decay = 0.5

    entry = optimizer.state[own[0]]
    for restart in turn_off, lambda: entry["ema_count"].zero_(), lambda: entry.pop("ema"):
        restart()
        assert_same(averaged(train(optimizer, [3]))[0], own[0].detach())
        assert not averaged(train(optimizer, [4]))[0].equal(own[0])


def test_it_starts_after_loading_torchs_state():
    theirs = train(torch.optim.AdamW(own := weights()), range(2))
    ours = pyrift.torch.AdamW(own, ema_decay=0.5)
    ours.load_state_dict(theirs.state_dict())
    assert_same(averaged(train(ours, [2])), [p.detach() for p in own])
    assert train(ours, [3]).state[own[0]]["ema_count"] == 2


def test_groups_have_their_own_and_bad_ones_are_refused():
    first, second, third = weights()[0], weights()[0], weights()[0]
    groups = [{"params": [first]}, {"params": [second], "ema_decay": 0}]
    optimizer = pyrift.torch.SGD(groups, ema_decay=0.5)
    optimizer.add_param_group({"params": [third]})
    state = train(optimizer, [0]).state
    assert ["ema" in state.get(p, ()) for p in (first, second, third)] == [True, False, True]
    with pytest.raises(InvalidArgumentError, match="ema_decay is 1"):
        pyrift.torch.SGD([first], ema_decay=1)
    with pytest.raises(InvalidArgumentError, match="only pyrift's rules"):
        pyrift.torch.Guarded([torch.optim.SGD([first])], ema_decay=0.5)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["ema_count"] = -1
    with pytest.raises(InvalidArgumentError, match="ema_count"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("given", [0, 0.99])
def test_the_attribute_shows_a_loaded_decay(given):
    saved = train(pyrift.torch.AdamW(weights(), ema_decay=0.5), range(2)).state_dict()
    optimizer = pyrift.torch.AdamW(weights(), ema_decay=given)
    optimizer.load_state_dict(saved)
    assert optimizer.ema_decay == 0.5
    optimizer.add_param_group({"params": weights(), "ema_decay": 0.25})
    assert optimizer.ema_decay == given
