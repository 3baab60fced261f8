"""AdamWScheduleFree against the `schedulefree` package."""

import copy
import inspect
import math

import pytest
import schedulefree
import torch

import pyrift.torch
from pyrift import InvalidArgumentError, NonFiniteError
from pyrift.torch import AdamWScheduleFree
from pyrift.torch._optimizer import modes
from tests.torch.twins import (
    SHAPES,
    assert_near,
    assert_same,
    randn,
    reversed_axes,
    snapshot,
    through_a_file,
    widened,
    with_gaps,
)

OPTIONS = [
    {},
    {"lr": 0.05, "warmup_steps": 4, "weight_decay": 0.1},
    {"lr": 0.05, "betas": (0.6, 0.8), "eps": 1e-3, "r": 0.5, "weight_lr_power": 1.5},
    {"lr": 0.05, "betas": (1.0, 0.0), "warmup_steps": 3, "r": -1, "weight_lr_power": 0},
]


def weights(place="cpu", dtype=torch.float32, layout=torch.clone):
    values = (randn(shape, seed).to(place, dtype) for seed, shape in enumerate(SHAPES))
    return [torch.nn.Parameter(layout(value)) for value in values]


def values_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def train(optimizer, steps, gradient_type=torch.float32):
    optimizer.train()
    for step in steps:
        for index, p in enumerate(values_of(optimizer)):
            p.grad = randn(p.shape, 10 * step + index).to(gradient_type).to(p)
        optimizer.step()
    return optimizer


def pair(own, options, **extras):
    other = [torch.nn.Parameter(widened(p)) for p in own]
    return (
        AdamWScheduleFree(own, **options, **extras),
        schedulefree.AdamWScheduleFree(other, **options),
    )


def assert_alike(ours, theirs):
    for own, other in zip(values_of(ours), values_of(theirs), strict=True):
        assert_near(own, other)


def test_it_takes_the_packages_arguments():
    ours, theirs = (
        [(each.name, each.kind, each.default) for each in inspect.signature(c).parameters.values()]
        for c in (AdamWScheduleFree, schedulefree.AdamWScheduleFree)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("layout", [torch.clone, reversed_axes, with_gaps])
def test_it_gives_the_packages_numbers_in_both_modes(place, options, layout):
    both = pair(weights(place, layout=layout), options)
    for steps in range(7), range(7, 12):
        for optimizer in both:
            train(optimizer, steps)
        assert_alike(*both)
        for optimizer in both:
            optimizer.eval()
            optimizer.eval()
            optimizer.param_groups[0]["lr"] *= 0.5
        assert_alike(*both)


def test_in_float64_it_agrees_to_the_last_digits():
    both = [train(each, range(60)) for each in pair(weights(dtype=torch.float64), OPTIONS[1])]
    torch.testing.assert_close(*map(values_of, both), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_follows_a_float64_one(place, dtype, precision):
    """Most of these steps, and of the changes of mode, are too small for a value to show."""
    own = [torch.nn.Parameter(torch.ones(500, dtype=dtype, device=place))]
    both = pair(own, {"lr": 2e-4}, state_precision=precision)
    for optimizer in both:
        (weight,) = values_of(optimizer)
        for _ in range(200):
            optimizer.train()
            weight.grad = torch.ones_like(weight)
            optimizer.step()
            optimizer.eval()
    (theirs,) = values_of(both[1])
    assert theirs[0] < 0.981
    assert (widened(own[0]) - theirs).abs().mean() < torch.finfo(dtype).eps / 2 + 1e-3


def test_a_step_in_eval_mode_is_refused():
    optimizer = AdamWScheduleFree(weights())
    guarded = pyrift.torch.Guarded([AdamWScheduleFree(weights()), torch.optim.SGD(weights())])
    for each in optimizer, guarded:
        for _ in range(2):  # as it is made, and after eval()
            before = snapshot(each)
            with pytest.raises(InvalidArgumentError, match=r"train\(\)"):
                each.step()
            assert_same(snapshot(each), before)
            train(each, range(2)).eval()


def test_a_skipped_step_changes_no_weight_in_the_average(place):
    ours, theirs = (train(each, range(3)) for each in pair(weights(place), OPTIONS[1]))
    values_of(ours)[0].grad.fill_(math.inf)
    with pytest.warns(RuntimeWarning, match="skipped"):
        ours.step()
    assert_alike(train(ours, [3, 4]), train(theirs, [3, 4]))


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_checkpoint_from_either_mode_resumes_exactly(place, mode, precision):
    options = OPTIONS[1] | {"state_precision": precision, "ema_decay": 0.5}
    saved = train(AdamWScheduleFree(weights(place, torch.bfloat16), **options), range(3))
    getattr(saved, mode)()
    copied = copy.deepcopy(saved)
    loaded = AdamWScheduleFree(copy.deepcopy(values_of(saved)), **options)
    getattr(loaded, "eval" if mode == "train" else "train")()
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    assert loaded.training == (mode == "train")
    expected = snapshot(train(saved, [3, 4]))
    assert_same(snapshot(train(loaded, [3, 4])), expected)
    assert_same(snapshot(train(copied, [3, 4])), expected)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_the_packages_checkpoint_resumes_though_the_model_is_loaded_last(place, mode):
    ours, theirs = pair(own := weights(place), OPTIONS[1])
    getattr(train(theirs, range(3)), mode)()
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    ours.load_state_dict(ours.state_dict())  # as accelerate does
    for parameter, saved in zip(own, values_of(theirs), strict=True):
        parameter.detach().copy_(saved)
    assert_alike(train(ours, range(3, 7)), train(theirs, range(3, 7)))
    assert "z" not in ours.state[own[0]]


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_state_of_another_precision_is_converted(precision):
    for source in pair(weights(), OPTIONS[1]):
        train(source, range(3))
        own = [torch.nn.Parameter(p.detach().float().clone()) for p in values_of(source)]
        ours = AdamWScheduleFree(own, state_precision=precision)
        ours.load_state_dict(source.state_dict())
        for optimizer in ours, source:
            train(optimizer, [3]).eval()
        torch.testing.assert_close(own, values_of(source), rtol=0, atol=3e-3, check_dtype=False)


def test_the_package_does_not_restart_in_silence_from_our_checkpoint():
    ours, theirs = pair(weights(), {})
    theirs.load_state_dict(train(ours, range(2)).state_dict())
    with pytest.raises(KeyError):
        train(theirs, [2])


def test_a_group_that_is_added_takes_the_mode():
    optimizer = train(AdamWScheduleFree(weights()), range(2))
    optimizer.add_param_group({"params": weights(), "lr": 0.05})
    alone = train(AdamWScheduleFree(weights(), 0.05), range(2))
    for step in range(2):
        for index, p in enumerate(optimizer.param_groups[1]["params"]):
            p.grad = randn(p.shape, 10 * step + index)
        optimizer.step()
    optimizer.eval(), alone.eval()
    assert_same(optimizer.param_groups[1]["params"], values_of(alone))


def test_an_interrupted_change_of_mode_is_finished(monkeypatch):
    own = weights(layout=with_gaps) + weights(dtype=torch.complex64)
    ours = train(AdamWScheduleFree(own, 0.05, state_precision="bfloat16"), range(3))
    expected = copy.deepcopy(ours)
    expected.eval()
    interrupts, check = [KeyboardInterrupt], modes.check

    def check_and_interrupt(status):
        check(status)
        if interrupts:
            raise interrupts.pop()

    monkeypatch.setattr(modes, "check", check_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        ours.eval()
    assert not ours.training
    assert_same(snapshot(ours), snapshot(expected))


def test_a_change_of_mode_that_is_refused_leaves_the_mode():
    weight = torch.nn.Parameter(torch.tensor([65000.0], dtype=torch.float16))
    optimizer = train(AdamWScheduleFree([weight], ema_decay=0.5), range(2))
    with optimizer.averaged_parameters(), pytest.raises(InvalidArgumentError, match="swapped"):
        optimizer.eval()
    optimizer.state[weight]["z_offset"].fill_(-9000)
    before = snapshot(optimizer)
    with pytest.raises(NonFiniteError, match="overflow"):
        optimizer.eval()
    assert optimizer.training
    assert_same(snapshot(optimizer), before)
