"""The one mechanism by which an interrupted change is finished."""

from contextlib import nullcontext

import numpy as np
import pytest

import pyrift
from pyrift._ffi.interrupts import carry_through


def raising(calls, *errors):
    """A function that raises these errors in turn, and then succeeds."""
    pending = list(errors)

    def function():
        calls.append(len(pending))
        if pending:
            raise pending.pop(0)

    return function


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit, TimeoutError])
def test_the_first_interrupt_is_raised_once_the_change_is_whole(interrupt):
    finishes = []
    with pytest.raises(interrupt):
        carry_through(raising([], interrupt), raising(finishes, *[KeyboardInterrupt] * 2))
    assert finishes == [2, 1, 0]


def test_a_change_is_its_own_finish_by_default():
    calls = []
    with pytest.raises(KeyboardInterrupt):
        carry_through(raising(calls, KeyboardInterrupt))
    assert calls == [1, 0]


def test_neither_a_success_nor_a_refusal_needs_finishing():
    finishes = []
    carry_through(raising([]), raising(finishes))
    with pytest.raises(pyrift.NonFiniteError):
        carry_through(raising([], pyrift.NonFiniteError), raising(finishes))
    assert not finishes


def test_a_step_that_lacks_memory_is_not_tried_again():
    calls = []
    with pytest.raises(MemoryError):
        carry_through(raising(calls, MemoryError), raising([]))
    assert calls == [1]


@pytest.mark.parametrize("failures", [1, 2])
def test_a_load_raises_memory_error_only_if_it_has_changed_nothing(failures, tmp_path, monkeypatch):
    weights = {"w": np.ones(2)}
    optimizer = pyrift.Adam(weights, learning_rate=0.5)
    pyrift.save_checkpoint(tmp_path / "run", weights, optimizer)
    optimizer.step({"w": np.ones(2)})
    optimizer.learning_rate = 0.25
    load_state, fail = pyrift.Adam.load_state, raising([], *[MemoryError] * failures)
    monkeypatch.setattr(pyrift.Adam, "load_state", lambda *given: fail() or load_state(*given))

    with pytest.raises(MemoryError) if failures == 2 else nullcontext():
        pyrift.load_checkpoint(tmp_path / "run", weights, optimizer)
    found = weights["w"][0], optimizer.step_count, optimizer.learning_rate
    assert found == pytest.approx((0.5, 1, 0.25) if failures == 2 else (1, 0, 0.5))
