"""Python threads that share an optimizer, and forks among them."""

import contextlib
import copy
import functools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyrift
from tests.stress.trainers import (
    EVALUATING,
    TRAINERS,
    Core,
    Torch,
    TorchAveraged,
    TorchHead,
    TorchMuon,
    repeats,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(autouse=True)
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@contextlib.contextmanager
def repeating(function):
    """In another thread, for as long as the block lasts."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            function()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()


@pytest.mark.parametrize("kind", TRAINERS)
def test_many_threads_step_as_one_would(kind, size):
    steps = size(200, repeats(kind, 20_000))
    shared, serial = trained(kind, 0, 5000), trained(kind, 0, 5000)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda _: shared.step(), range(steps)))
    for _ in range(steps):
        serial.step()
    assert shared.snapshot() == serial.snapshot()


@pytest.mark.parametrize("kind", EVALUATING)
def test_a_step_beside_the_average_is_taken_or_refused(kind, size):
    shared, steps = trained(kind, 1, 5000), size(100, 2000)
    with repeating(shared.visit_average):
        while shared.counts()[0] < steps:
            shared.fill()
            with contextlib.suppress(pyrift.InvalidArgumentError):
                shared.step()
    shared.fill()
    assert shared.snapshot() == trained(kind, steps, 5000).snapshot()


@pytest.mark.parametrize("change", ["eval", "averaged_parameters"])
def test_so_is_one_that_had_begun(change):
    """The closure does what another thread could do at that moment."""
    trainer = trained(TorchAveraged, 2)
    with contextlib.ExitStack() as stack:

        def evaluate():
            stack.enter_context(getattr(trainer.optimizer, change)() or contextlib.nullcontext())

        with pytest.raises(pyrift.InvalidArgumentError, match=r"eval mode|average is swapped"):
            trainer.optimizer.step(evaluate)
    assert trainer.counts() == (2, 0)


def test_many_threads_get_the_same_from_the_fused_head(size):
    def run(_):
        return trained(TorchHead, 3, 5000).snapshot()

    with ThreadPoolExecutor(16) as pool:
        assert all(map(run(None).__eq__, pool.map(run, range(size(16, 200)))))


# Memory of this size goes back to the system when it is freed, so that touching it then crashes.
UNMAPPED_WHEN_FREED = 9_000_000


@pytest.mark.parametrize("kind", [Core, Torch])
def test_loading_beside_a_step(kind, size):
    trainer = trained(kind, 1, UNMAPPED_WHEN_FREED)
    state = copy.deepcopy(trainer.save())
    with repeating(trainer.step):
        for _ in range(size(3, 50)):
            trainer.load(state)
    trainer.load(state)
    untouched = trained(kind, 1, UNMAPPED_WHEN_FREED)
    for each in trainer, untouched:
        each.fill()
        each.step()
    assert trainer.state() == untouched.state()


def test_dropping_gradients_beside_a_torch_step(size):
    trainer = trained(Torch, 1, UNMAPPED_WHEN_FREED)
    with repeating(trainer.step):
        for _ in range(size(20, 500)):
            trainer.fill()
    trainer.step()
    assert trainer.counts()[1] == 0 and trainer.parameters[0].unique().numel() == 1


def outcome_in_a_child(function):
    """What the function returns there, as a number below 256."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        os._exit(function())
    finally:
        os._exit(1)


WORKED, REFUSED = 10, 11


def fork_until_refused(use, keep_busy, times):
    def attempt():
        try:
            use()
        except pyrift.InvalidArgumentError as error:
            return REFUSED if "forked" in str(error) else 2
        return WORKED

    outcomes = []
    with repeating(keep_busy):
        while outcomes.count(REFUSED) < times:
            outcomes.append(outcome_in_a_child(attempt))
            assert outcomes[-1] in (WORKED, REFUSED) and len(outcomes) < 100 * times
    assert outcome_in_a_child(attempt) == WORKED


# Once torch has used its threads, its products hang in a child.
@pytest.mark.parametrize("kind", [kind for kind in TRAINERS if kind is not TorchMuon])
def test_a_child_forked_in_mid_step_is_refused_and_does_not_hang(kind, size):
    trainer = trained(kind, 1, 30_000)

    def use():
        with trainer.optimizer if issubclass(kind, Core) else contextlib.nullcontext():
            trainer.step()

    fork_until_refused(use, trainer.step, size(2, repeats(kind, 100)))


def test_so_is_one_forked_while_an_accumulator_adds(size):
    gradients = [np.ones(1_000_000)]
    accumulator = pyrift.GradientAccumulator(gradients)
    add = functools.partial(accumulator.add, gradients)
    fork_until_refused(add, add, size(2, 100))
