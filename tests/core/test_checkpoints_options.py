"""The same script resumes exactly, options included, and an edit to the script is respected."""

import math
from pathlib import Path

import numpy as np
import pytest

import pyrift
from pyrift import CheckpointError, Group, load_checkpoint, save_checkpoint

FIXTURES = Path(__file__).parents[1] / "reference" / "fixtures"


class Script:
    """`groups` maps the names of a group's parameters, as one string, to its overrides."""

    def __init__(self, rule=pyrift.AdamW, groups=None, **options):
        self.weights = {name: np.linspace(1, 2, 70, dtype=np.float32) for name in "abc"}
        members = [
            Group({name: self.weights[name] for name in names}, **overrides)
            for names, overrides in (groups or {"a": {}, "bc": {"weight_decay": 0}}).items()
        ]
        self.optimizer = rule(members, **options)

    def step(self, *sizes):
        for size in sizes:
            self.optimizer.step({name: size * np.sin(w) for name, w in self.weights.items()})
        return self

    def resume(self, other, path):
        save_checkpoint(path, other.weights, other.optimizer)
        load_checkpoint(path, self.weights, self.optimizer)
        return self

    def each(self, option):
        return [getattr(group, option) for group in self.optimizer.groups]

    def snapshot(self):
        optimizer = self.optimizer
        arrays = {key: a.tobytes() for key, a in (self.weights | optimizer.state()).items()}
        counts = optimizer.skipped_step_count, optimizer.spike_count
        return arrays, optimizer.options, self.each("learning_rate"), counts


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.riftckpt"


@pytest.fixture
def changed():
    script = Script().step(1)
    optimizer = script.optimizer
    optimizer.learning_rate, optimizer.maximum_gradient_norm = 1e-5, None
    optimizer.groups[0].learning_rate_scale, optimizer.groups[1].beta1 = 0, 0.5
    return script


def test_the_same_script_goes_on_with_the_options_that_it_had_come_to(changed, path):
    again = Script().resume(Script().resume(changed, path), path)
    assert again.each("learning_rate") == [0, 1e-5]
    for script in changed, again:
        script.optimizer.beta1 = 0.7  # reaches only the group that does not override it
    assert again.each("beta1") == [0.7, 0.5]
    assert again.step(1, 2).snapshot() == changed.step(1, 2).snapshot()


def test_what_the_caller_constructed_differently_stays(changed, path):
    groups = {"a": {"learning_rate_scale": 2}, "bc": {"weight_decay": 0.5}}
    edited = Script(groups=groups, learning_rate=0.25, beta1=0.8).resume(changed, path)
    assert edited.each("learning_rate") == [0.5, 0.25]
    assert (edited.each("beta1"), edited.each("weight_decay")) == ([0.8, 0.8], [0.01, 0.5])
    assert edited.optimizer.maximum_gradient_norm is None


def test_an_edit_becomes_the_script_that_later_resumes(changed, path):
    edited = Script(learning_rate=0.25).resume(changed, path)
    edited.optimizer.learning_rate = 0.125
    assert Script(learning_rate=0.25).resume(edited, path).optimizer.learning_rate == 0.125


@pytest.mark.parametrize(
    ("groups", "scales", "betas"),
    [
        ({"cb": {}, "a": {"learning_rate_scale": 1}}, [1, 0], [0.5, 0.9]),
        ({"b": {}, "": {}, "a": {}, "c": {}}, [1, 1, 0, 1], [0.5, 0.9, 0.9, 0.5]),
        ({"ab": {}, "c": {}}, [1, 1], [0.9, 0.5]),
    ],
    ids=["reordered", "split", "joined"],
)
def test_groups_are_matched_by_their_parameters(changed, path, groups, scales, betas):
    regrouped = Script(groups=groups).resume(changed, path)
    assert (regrouped.each("learning_rate_scale"), regrouped.each("beta1")) == (scales, betas)


def test_going_back_to_a_checkpoint_undoes_later_changes(changed, path):
    changed.resume(Script(), path)
    changed.optimizer.beta1 = 0.7
    assert (changed.each("learning_rate"), changed.each("beta1")) == ([1e-3] * 2, [0.7] * 2)


def test_options_that_depend_on_each_other_change_as_one(path):
    first, second = (Script(pyrift.SGD, momentum=0.9, nesterov=True) for _ in range(2))
    first.optimizer.nesterov = False
    first.optimizer.momentum = 0
    assert second.resume(first, path).snapshot() == first.snapshot()


@pytest.mark.parametrize(
    ("edit", "cause"), [({"dampening": 0.5}, "nesterov"), ({"momentum": 0}, "momentum")]
)
def test_options_or_state_that_cannot_go_together_change_nothing(path, edit, cause):
    first = Script(pyrift.SGD, momentum=0.9, on_nonfinite="skip").step(1, math.nan)
    first.optimizer.learning_rate, first.optimizer.nesterov = 0.5, "dampening" in edit
    second = Script(pyrift.SGD, **{"momentum": 0.9} | edit).step(*[1] * 20)
    before = second.snapshot()
    with pytest.raises(CheckpointError, match=f"does not match the optimizer.*{cause}"):
        second.resume(first, path)
    assert second.snapshot() == before
    assert second.step(1e6).optimizer.spike_count == 1


@pytest.mark.parametrize(("asked", "seed"), [({}, 7), ({"seed": 7}, 7), ({"seed": 0}, 0)])
def test_random_rounding_goes_on_unless_another_seed_is_asked_for(path, asked, seed):
    first = Script(state_precision="int8", seed=7).step(1)
    second = Script(state_precision="int8", **asked).resume(first, path)
    third = Script(state_precision="int8", **asked).resume(second, path)
    assert third.optimizer.options["seed"] == seed
    assert (third.step(1).snapshot()[0] == first.step(1).snapshot()[0]) == (seed == 7)


@pytest.mark.parametrize("steps", [5, 25])
def test_the_guard_and_the_counts_resume_exactly(path, steps):
    first, second = (Script(pyrift.SGD, on_nonfinite="skip") for _ in range(2))
    first.step(*[1] * steps, 30, math.nan).optimizer.max_consecutive_skips = 2
    second.resume(first, path)
    for script in first, second:
        with pytest.raises(pyrift.NonFiniteError, match="max_consecutive_skips"):
            script.step(math.nan, math.nan)
        script.step(*[1] * 15, 1e6, 1)
    assert second.optimizer.spike_count > 0
    assert second.snapshot() == first.snapshot()


def fixture_run(**options):
    weights = {"weight": np.zeros((2, 3), np.float32), "biais é": np.zeros(2)}
    groups = [Group({name: value}) for name, value in weights.items()]
    return weights, pyrift.SGD(groups, on_nonfinite="skip", **options)


def test_a_version_1_file_sets_no_option_and_restarts_the_guard():
    weights, optimizer = fixture_run(learning_rate=0.25, momentum=0.5, seed=3)
    for _ in range(20):
        optimizer.step(list(map(np.ones_like, weights.values())))
    optimizer.learning_rate, optimizer.groups[1].momentum = 0.125, 0.75
    before = optimizer.options
    load_checkpoint(FIXTURES / "version1.riftckpt", weights, optimizer)
    assert (optimizer.options, optimizer.groups[1].momentum) == (before, 0.75)
    assert optimizer.step({"biais é": [1e6, 0.0]}).clip_scale == 1


def test_the_version_2_fixture_resumes():
    """Never write it again. It took 20 steps with a norm of 1, a spike, and a skipped step."""
    weights, optimizer = fixture_run(learning_rate=0.25)
    rng = np.random.default_rng()
    saved = load_checkpoint(FIXTURES / "version2.riftckpt", weights, optimizer, rng=rng)
    assert (saved.step, optimizer.spike_count, optimizer.skipped_step_count) == (21, 1, 1)
    assert [group.learning_rate for group in optimizer.groups] == [0, 0.5]
    assert (weights["biais é"].tolist(), optimizer.options["seed"]) == ([-5.25, 0], 11)
    assert optimizer.step({"biais é": [0.0, 64.0]}).clip_scale == 2 / 64
    assert rng.spawn(1)[0].random() == np.random.default_rng(1).spawn(3)[2].random()


@pytest.mark.parametrize("seed", [None, 2**100, [1, 2], np.uint32([3, 4])])
def test_a_generator_spawns_the_children_that_it_would_have(path, seed):
    first, second = np.random.default_rng(seed).spawn(2)[1], np.random.default_rng(0)
    first.spawn(3)
    save_checkpoint(path, [np.ones(1)], rng=first)
    load_checkpoint(path, [np.ones(1)], rng=second)
    assert second.spawn(1)[0].random() == first.spawn(1)[0].random()


def test_a_mask_is_kept_where_the_optimizer_allows_one(path):
    masked, loaded = [np.array([1, -np.inf])], [np.zeros(2)]
    optimizer = pyrift.AdamW(masked, validation="gradients")
    save_checkpoint(path, masked, optimizer)
    with pytest.raises(CheckpointError, match="is -inf"):
        load_checkpoint(path, loaded, pyrift.AdamW(loaded))
    load_checkpoint(path, loaded)
    np.testing.assert_equal(loaded, masked)
    masked[0][0] = np.nan
    with pytest.raises(CheckpointError, match="is nan"):
        save_checkpoint(path, masked, optimizer)
