"""What only the stand-in for Metal can show: failures, ownership, and where the work is done."""

import gc
import itertools
import os
from pathlib import Path

import cffi
import numpy as np
import pytest

import pyrift
from pyrift import DeviceError, InvalidArgumentError
from pyrift._ffi.native import library_path
from tests.backends.metal import arrays
from tests.support.model import Model, random_arrays
from tests.support.variants import ADAM, FORMATS, RULES

ffi = cffi.FFI()
ffi.cdef((Path(__file__).parents[1] / "emulation" / "metal" / "control.h").read_text())
emulator = ffi.dlopen(library_path)

DEVICE = arrays.MetalDevice()
# The GPU takes the first two, and the CPU the last.
VALUES = random_arrays(0, shapes={"wide": (9000,), "one": ()}) | {"double": np.ones(5)}


def references():
    arrays.synchronize()
    gc.collect()
    return emulator.emulator_reference_count()


@pytest.fixture(autouse=True)
def releases_all_that_it_retains():
    pyrift.global_gradient_norm([DEVICE.put(VALUES["wide"])])  # the helpers keep their scratch
    before = references()
    yield
    assert references() == before


def ready(rule=ADAM, values=VALUES, **options):
    model = Model(DEVICE, rule, values, **options)
    model.randomize_gradients(0)
    return model


def work_of(call):
    """The numbers of command buffers and of dispatches."""
    commits, dispatches = emulator.emulator_commit_count(), emulator.emulator_dispatch_count()
    call()
    return (
        emulator.emulator_commit_count() - commits,
        emulator.emulator_dispatch_count() - dispatches,
    )


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_step_is_two_command_buffers_for_all_but_float64(rule, format):
    values = random_arrays(0, format.dtype, {"a": (300,), "b": (5,)})
    model = ready(rule, values, state_precision=format.precision, learning_rate=1e-6)
    expected = (0, 0) if format.dtype is np.float64 else (2, 3 * len(values))
    assert work_of(model.optimizer.step) == expected


def test_only_an_unproved_tensor_goes_to_the_cpu():
    groups = {"wide": {}, "one": {"epsilon": 1e-40}, "double": {}}
    model = Model(DEVICE, ADAM, VALUES, groups)
    model.randomize_gradients(0)
    assert work_of(model.checked_step) == (2, 4 + 1)
    assert (model.optimizer.slow_step_count, model.optimizer.backend) == (1, "metal")


OPERATIONS = {
    "step": lambda model: model.optimizer.step(),
    "zero": lambda model: model.optimizer.zero_gradients(),
    "create": lambda model: ADAM(model.parameters, state_storage="paged").close(),
    "clip": lambda model: pyrift.clip_gradient_norm(model.parameters, 1),
    "clamp": lambda model: pyrift.clip_gradient_value(model.parameters, 0.1),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("options", [{}, {"epsilon": 1e-40}], ids=["fast", "double path"])
def test_a_failed_request_changes_nothing(name, options):
    operate, untroubled = OPERATIONS[name], ready(**options)
    operate(untroubled)
    for requests in itertools.count():
        model = ready(**options)
        before = model.snapshot()
        emulator.emulator_fail_after(requests)
        try:
            operate(model)
            assert emulator.emulator_fail_after(-1), "a failure went unreported"
            break
        except (MemoryError, DeviceError) as error:
            assert "after writing began" not in str(error)
        assert model.snapshot() == before
        operate(model)
        assert model.snapshot() == untroubled.snapshot()
    assert requests >= 2


def test_a_fault_while_surveying_changes_nothing():
    model = ready()
    emulator.emulator_fault_after(0)
    with model.refuses(DeviceError, "a command buffer failed: as Metal explains$"):
        model.optimizer.step()
    model.checked_step()


def test_a_fault_while_writing_stops_steps_until_state_is_loaded():
    model = ready()
    saved = model.optimizer.state()
    emulator.emulator_fault_after(1)
    for call in (model.optimizer.step, model.optimizer.step, model.optimizer.state):
        with pytest.raises(DeviceError, match="after writing began"):
            call()
    model.optimizer.load_state(saved)
    assert model.train(1, checked=True).optimizer.step_count == 1


def test_state_beyond_the_longest_buffer_has_to_be_paged():
    value = DEVICE.put(np.ones(1_200_000, np.float32))
    emulator.emulator_set_max_buffer_length(8 << 20)
    try:
        with pytest.raises(MemoryError, match="page it"):
            ADAM([value])
        assert ADAM([value], state_storage="paged").step([DEVICE.put(value.get())]).step == 1
    finally:
        emulator.emulator_set_max_buffer_length(1 << 36)


@pytest.fixture
def crowded():
    """Makes a model of which a command buffer holds 1000 elements: a and b, or c, or d."""
    emulator.emulator_set_working_set(2 * 1000 * 20)
    shapes = {"a": (600,), "b": (400,), "c": (3000,), "d": (1,)}
    yield lambda: ready(values=random_arrays(0, shapes=shapes), validation="gradients")
    emulator.emulator_set_working_set(1 << 36)


def test_a_step_beyond_the_working_set_is_split(crowded):
    assert work_of(crowded().checked_step) == (3 + 3, 4 + 4)


@pytest.mark.parametrize("commits", range(6))
def test_a_split_step_is_torn_only_once_it_has_written(crowded, commits):
    model = crowded()
    before = model.snapshot()
    emulator.emulator_fail_after(2 * commits)  # a command buffer and an encoder each
    with pytest.raises(DeviceError, match=r"gave no command buffer|after writing began") as raised:
        model.optimizer.step()
    assert ("after writing began" in str(raised.value)) == (commits > 3)
    assert commits > 3 or model.snapshot() == before


def test_another_gpus_buffer_is_refused():
    with pytest.raises(InvalidArgumentError, match="another GPU"):
        ADAM([arrays.empty(4, np.float32, gpu=arrays.GPUS[0])])


def test_a_forked_child_is_refused():
    model = ready()
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        model.checked_step()
        return
    try:
        with pytest.raises(pyrift.BackendUnavailableError, match="forked child"):
            model.optimizer.step()
        model.optimizer.close()
        os._exit(pyrift.backend_available("metal"))
    finally:
        os._exit(1)
