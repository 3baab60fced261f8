"""Wherever Ctrl-C lands, a call is wholly made or not at all, and the run can go on."""

import contextlib
import functools
import itertools
import signal
import sys

import numpy as np
import pytest
import torch

import pyrift
from tests.stress.trainers import (
    EVALUATING,
    PLAIN,
    SPECIAL,
    TRAINERS,
    Core,
    TorchMuon,
    repeats,
    trained,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:skipped a step"),
    # Python drops an exception that is raised in a finalizer.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


def interrupt(function, point, handle=lambda: None):
    """Raises at one of the places where Python runs signal handlers: on entering a function, and
    on leaving a built-in one. False if the function ends before it reaches that one."""
    points = itertools.count()

    def count(_frame, event, _argument):
        if event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(count)
        try:
            function()
        finally:
            sys.setprofile(None)
    except KeyboardInterrupt:
        handle()
    was_enabled = torch.is_grad_enabled()
    torch.set_grad_enabled(True)  # or later tests would fail too
    assert was_enabled, f"at point {point}"
    return next(points) > point


@pytest.mark.parametrize(("steps", "gradient"), [(0, 1.0), (2, 1.0), (2, np.inf)])
@pytest.mark.parametrize("kind", TRAINERS)
def test_ctrl_c_at_every_point_of_a_step(kind, steps, gradient, size):
    def ready():
        trainer = trained(kind, steps, on_nonfinite="skip")
        trainer.fill(gradient)
        return trainer

    def go_on(trainer):
        trainer.fill(0.5)
        trainer.step()
        return trainer.snapshot()

    untouched, stepped = ready(), ready()
    stepped.step()
    outcomes = [(trainer.snapshot(), go_on(trainer)) for trainer in (untouched, stepped)]
    seen = set()
    stride = 1 if steps and kind in (*PLAIN, TorchMuon) else size(11, 1)  # others are many more
    for point in itertools.count(0, stride):
        trainer = ready()
        if not interrupt(trainer.step, point):
            break
        outcome = trainer.snapshot(), go_on(trainer)
        assert outcome in outcomes, f"at point {point}"
        seen.add(outcomes.index(outcome))
    assert seen == {0, 1} or (stride > 1 and kind in SPECIAL)  # which may pass over the last few


@pytest.mark.parametrize("call", ["change_modes", "visit_average"])
@pytest.mark.parametrize("kind", EVALUATING)
def test_ctrl_c_at_every_point_of_an_evaluation(kind, call, size):
    def go_on(trainer):
        trainer.optimizer.train()
        trainer.step()
        return trainer.snapshot()

    untouched, evaluated = trained(kind, 3), trained(kind, 3)
    getattr(evaluated, call)()
    outcomes = go_on(untouched), go_on(evaluated)
    for point in itertools.count(0, 1 if call == "visit_average" else size(11, 1)):
        trainer = trained(kind, 3)
        if not interrupt(getattr(trainer, call), point):
            break
        assert go_on(trainer) in outcomes, f"at point {point}"
    assert point > 0


@pytest.mark.parametrize("kind", TRAINERS)
def test_real_signals_in_a_training_loop(kind, size):
    trainer, rng = trained(kind, 2, 20_000), np.random.default_rng(0)
    raised = []

    def raise_interrupt(*_):
        raised.append(True)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, raise_interrupt)
    try:
        for count, delay in enumerate(rng.uniform(1e-5, 2e-3, size(30, repeats(kind, 2000)))):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while len(raised) == count:
                    trainer.fill()
                    trainer.step()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    trainer.fill()
    assert trainer.snapshot() == trained(kind, trainer.counts()[0], 20_000).snapshot()


def test_ctrl_c_at_every_point_of_a_save(tmp_path, size, deadline):
    path, old, new = tmp_path / "run.riftckpt", trained(Core, 1), trained(Core, 2)
    seen = set()

    def save(trainer):
        deadline()
        pyrift.save_checkpoint(path, trainer.parameters, trainer.optimizer)

    def check_and_save_again():
        loaded = trained(Core, 0)
        seen.add(pyrift.load_checkpoint(path, loaded.parameters, loaded.optimizer).step)
        assert loaded.snapshot() in (old.snapshot(), new.snapshot())
        save(old)

    for point in itertools.count(0, size(7, 1)):
        save(old)
        assert [file.name for file in tmp_path.iterdir()] == [path.name]
        if not interrupt(lambda: save(new), point, check_and_save_again):
            break
    assert seen == {1, 2}


def test_ctrl_c_at_every_point_of_a_load(tmp_path, size):
    path, old, new = tmp_path / "run.riftckpt", trained(Core, 1), trained(Core, 2)
    pyrift.save_checkpoint(path, new.parameters, new.optimizer)
    seen = set()
    for point in itertools.count(0, size(7, 1)):
        loaded = trained(Core, 1)
        load = functools.partial(pyrift.load_checkpoint, path, loaded.parameters, loaded.optimizer)
        if not interrupt(load, point):
            break
        assert loaded.snapshot() in (old.snapshot(), new.snapshot()), f"at point {point}"
        seen.add(loaded.counts()[0])
    assert seen == {1, 2}


def test_ctrl_c_at_every_point_of_a_joint_step():
    def ready():
        return [trained(Core, 1), trained(Core, 2)]

    def step(pair):
        pyrift.step_together([trainer.optimizer for trainer in pair])

    stepped = ready()
    step(stepped)
    outcomes = [[trainer.snapshot() for trainer in pair] for pair in (ready(), stepped)]
    seen = set()
    for point in itertools.count():
        pair = ready()
        if not interrupt(functools.partial(step, pair), point):
            break
        assert not any(trainer.optimizer._lock._is_owned() for trainer in pair), f"at point {point}"
        seen.add(outcomes.index([trainer.snapshot() for trainer in pair]))
    assert seen == {0, 1}
