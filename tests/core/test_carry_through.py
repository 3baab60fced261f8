"""The one mechanism by which an interrupted change is finished."""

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
