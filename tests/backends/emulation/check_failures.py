"""A runtime call that fails changes nothing; a device that fails while writing is reported."""

import gc
import itertools

import numpy as np
import pytest

import pyrift
from tests.backends.emulation.control import emulator, faulting_after
from tests.backends.emulation.runs import (
    differences,
    make_parameters,
    on_device,
    random_arrays,
    refill,
    snapshot,
)


def fail_each_call(scenario):
    """Fails each runtime call of an operation in turn, and returns how many made it raise.

    `scenario()` gives a fresh operation, and a function that observes all that it may change. A
    call that raises must change nothing; then, or after one that coped, the result is the usual.
    """

    def attempt(calls):
        operation, observe = scenario()
        before, error = observe(), None
        callers_device = emulator.emulator_current_device()
        emulator.emulator_fail_after(calls)
        try:
            operation()
        except (MemoryError, pyrift.DeviceError) as raised:
            error = str(raised)
        was_reached = not emulator.emulator_fail_after(-1)
        assert emulator.emulator_current_device() == callers_device
        if error:
            assert not differences(before, observe()), f"call {calls}: {error}"
            operation()
        return observe(), was_reached, error is not None

    def live_count():
        gc.collect()
        return emulator.emulator_live_count()

    usual, *_ = attempt(-1)
    live, raised = live_count(), 0
    for calls in itertools.count():
        result, was_reached, did_raise = attempt(calls)
        assert not differences(usual, result), f"call {calls}"
        raised += did_raise
        if not was_reached:
            break
    assert live_count() == live
    return raised


def on_second_device(arrays):
    return on_device(arrays, ordinal=1)


@pytest.mark.parametrize("storage", ["contiguous", "paged"])
def test_create(storage):
    tensors = {"slabs": (400_000, np.float64), "small": (5, np.float32)}

    def scenario():
        parameters = make_parameters(on_second_device, tensors)
        return (
            lambda: pyrift.Adam(parameters, amsgrad=True, state_storage=storage).close(),
            lambda: snapshot(parameters),
        )

    assert fail_each_call(scenario) >= 10


def skip_a_step(optimizer, parameters):
    parameters["one"].gradient.set(np.inf)
    return optimizer.step


def step_with_passed_gradients(optimizer, parameters):
    gradients = on_second_device(random_arrays(2))
    return lambda: optimizer.step(gradients)


def step_on_another_stream(optimizer, parameters):
    optimizer.stream = 0x5EED
    return optimizer.step


OPERATIONS = {
    "step": ({}, lambda optimizer, _: optimizer.step),
    "paged": ({"state_storage": "paged", "page_size": 7}, lambda optimizer, _: optimizer.step),
    "unchecked": (
        {"validation": "none", "maximum_gradient_norm": None},
        lambda optimizer, _: optimizer.step,
    ),
    "double path": ({"epsilon": 1e-40}, lambda optimizer, _: optimizer.step),
    "skip": ({"on_nonfinite": "skip"}, skip_a_step),
    "passed": ({}, step_with_passed_gradients),
    "stream": ({}, step_on_another_stream),
    "zero": ({}, lambda optimizer, _: optimizer.zero_gradients),
    "export": ({}, lambda optimizer, _: optimizer.state),
}


@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize("name", OPERATIONS)
def test_optimizer_calls(name, earlier_steps):
    options, prepare = OPERATIONS[name]

    def scenario():
        parameters = make_parameters(on_second_device)
        optimizer = pyrift.Adam(parameters, **options)
        for seed in range(earlier_steps):
            optimizer.step()
            refill(parameters, seed)
        return prepare(optimizer, parameters), lambda: snapshot(parameters, optimizer)

    assert fail_each_call(scenario) >= 1


@pytest.mark.parametrize(
    "helper",
    [
        pyrift.global_gradient_norm,
        lambda parameters: pyrift.clip_gradient_norm(parameters, 1),
        lambda parameters: pyrift.clip_gradient_value(parameters, 0.5),
    ],
    ids=["norm", "clip_norm", "clip_value"],
)
def test_helpers(helper):
    def scenario():
        parameters = make_parameters(on_second_device)
        return lambda: helper(parameters), lambda: snapshot(parameters)

    assert fail_each_call(scenario) >= 2


def test_accumulator():
    """An `add` that failed is made again, so any trace that it left would show in the mean."""

    def scenario():
        accumulator = pyrift.GradientAccumulator(on_device(random_arrays(0)))
        batches, mean = [on_device(random_arrays(seed)) for seed in (1, 2, 3)], {}
        del batches[-1]["wide"]  # so that one mean starts late

        def finish():
            while batches:
                accumulator.add(batches[-1], weight=len(batches))
                batches.pop()
            mean.update(accumulator.mean())

        return finish, lambda: {name: array.get().tobytes() for name, array in mean.items()}

    assert fail_each_call(scenario) >= 3


def test_a_failed_load_changes_nothing_or_demands_another():
    with pyrift.Adam(make_parameters()) as source:
        source.step()
        saved = source.state()
    for calls in itertools.count():
        parameters = make_parameters()
        with pyrift.Adam(parameters) as optimizer:
            before = snapshot(parameters, optimizer)
            emulator.emulator_fail_after(calls)
            try:
                optimizer.load_state(saved)
            except pyrift.DeviceError as error:
                if "after writing began" in str(error):
                    assert_refuses_to_step(optimizer)
                else:
                    assert not differences(before, snapshot(parameters, optimizer))
                optimizer.load_state(saved)
            was_reached = not emulator.emulator_fail_after(-1)
            np.testing.assert_equal(optimizer.state(), saved)
            assert optimizer.step().step == 2
        if not was_reached:
            break
    assert calls >= len(saved)


def assert_refuses_to_step(optimizer):
    for call in (optimizer.step, optimizer.step, optimizer.state):
        with pytest.raises(pyrift.DeviceError, match="after writing began"):
            call()


@pytest.mark.parametrize("witness", ["step", "state"])
@pytest.mark.parametrize("seen_by_a_helper_first", [False, True])
@pytest.mark.parametrize("stream", [None, 0x5EED])
def test_a_fault_while_writing_stops_steps_until_state_is_loaded(
    witness, seen_by_a_helper_first, stream
):
    parameters = make_parameters()
    with pyrift.Adam(parameters, stream=stream) as optimizer:
        saved, values = optimizer.state(), random_arrays(0)
        with faulting_after(launches=1):
            optimizer.step()
            if seen_by_a_helper_first:
                with pytest.raises(pyrift.DeviceError):
                    pyrift.global_gradient_norm(parameters)
            with pytest.raises(pyrift.DeviceError, match="after writing began"):
                getattr(optimizer, witness)()
        torn = snapshot(parameters)
        assert_refuses_to_step(optimizer)
        assert not differences(torn, snapshot(parameters))

        optimizer.load_state(saved)
        refill(parameters, 1)
        for name, value in values.items():
            parameters[name].value.set(value)
        optimizer.step()
        recovered = snapshot(parameters, optimizer)

    untroubled = make_parameters()
    with pyrift.Adam(untroubled) as optimizer:
        optimizer.step()
        assert not differences(recovered, snapshot(untroubled, optimizer))


def test_a_fault_while_surveying_changes_nothing():
    parameters = make_parameters()
    with pyrift.Adam(parameters) as optimizer:
        before = snapshot(parameters, optimizer)
        with faulting_after(launches=0), pytest.raises(pyrift.DeviceError) as raised:
            optimizer.step()
        assert "after writing began" not in str(raised.value)
        assert not differences(before, snapshot(parameters, optimizer))
        assert optimizer.step().step == 1


def test_a_lost_device_leaks_nothing():
    parameters = make_parameters()
    gc.collect()
    live = emulator.emulator_live_count()
    optimizer = pyrift.Adam(parameters)
    with faulting_after(launches=1):
        optimizer.step()
        optimizer.close()
    assert emulator.emulator_live_count() == live
