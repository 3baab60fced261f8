"""A write of several launches that fails part way is reported, and never passes for no change."""

import itertools

import numpy as np
import pytest

import pyrift
from tests.backends.emulation.control import emulator
from tests.backends.emulation.runs import differences, make_parameters, on_device, snapshot

TENSORS = {"matrix": ((5, 7), np.float32), "vector": (3, np.float32)}


@pytest.mark.parametrize("rate", [1e-2, 1e-40], ids=["proved", "rehearsed"])
def test_a_failed_call_changes_nothing_or_says_that_writing_began(rate):
    outcomes = set()
    for calls in itertools.count():
        parameters = make_parameters(on_device, TENSORS)
        with pyrift.Adafactor(parameters, learning_rate=rate) as optimizer:
            before, error = snapshot(parameters, optimizer), ""
            emulator.emulator_fail_after(calls)
            try:
                optimizer.step()
            except (MemoryError, pyrift.DeviceError) as raised:
                error = str(raised)
            if emulator.emulator_fail_after(-1):
                break
            if "after writing began" in error:
                outcomes.add("torn")
                with pytest.raises(pyrift.DeviceError, match="may be torn"):
                    optimizer.step()
            elif error:
                outcomes.add("unchanged")
                assert not differences(before, snapshot(parameters, optimizer)), error
    assert outcomes == {"torn", "unchanged"}
