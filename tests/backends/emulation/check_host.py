"""What the host asks of the runtime: how much, on which stream and on which device."""

import numpy as np
import pytest

import pyrift
from tests.backends.emulation.arrays import (
    DLPACK_CUDA,
    DeviceArray,
    EmulatedLibrary,
    empty,
    to_device,
)
from tests.backends.emulation.control import emulator, tracing
from tests.backends.emulation.runs import (
    differences,
    fetch,
    make_parameters,
    on_device,
    random_arrays,
    snapshot,
)

STREAM, OTHER_STREAM = 0xA0, 0xB0
RULES = [
    (pyrift.Adam, {"amsgrad": True}),
    (pyrift.SGD, {"momentum": 0.9}),
    (pyrift.RMSProp, {"momentum": 0.9, "centered": True}),
]


def queued(trace):
    """The calls that put work on a stream or wait for one."""
    names = "cudaLaunchKernel", "cudaMemcpyAsync", "cudaMemsetAsync", "cudaStreamSynchronize"
    return trace.named(*names)


def follows(trace, later, earlier):
    """The positions at which the stream `later` is made to wait for the work on `earlier`."""
    recorded_on, positions = {}, []
    for position, call in enumerate(trace):
        if call.name == "cudaEventRecord":
            recorded_on[call.event] = call.stream
        elif call.name == "cudaStreamWaitEvent" and call.stream == later:
            positions += [position] * (recorded_on.get(call.event) == earlier)
    return positions


def launch_positions(trace):
    return [position for position, call in enumerate(trace) if call.name == "cudaLaunchKernel"]


@pytest.mark.parametrize(("rule", "options"), RULES)
@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("storage", [{}, {"state_storage": "paged", "page_size": 3}])
@pytest.mark.parametrize(
    ("validation", "launches", "waits"), [("full", 2, 1), ("gradients", 2, 1), ("none", 1, 0)]
)
def test_a_step_is_a_fixed_few_calls(rule, options, count, storage, validation, launches, waits):
    tensors = {str(i): (50 + i, np.float64 if i % 3 else np.float32) for i in range(count)}
    parameters = make_parameters(tensors=tensors)
    limit = None if validation == "none" else 1
    options = options | storage | {"validation": validation, "maximum_gradient_norm": limit}
    with rule(parameters, **options) as optimizer:
        optimizer.step()
        with tracing() as trace:
            optimizer.step()
    assert (len(trace.launches), len(trace.waits)) == (launches, waits)
    assert not trace.named("cudaMalloc", "cudaHostAlloc", "cudaPointerGetAttributes")
    assert len(trace.named("cudaMemcpyAsync")) <= 1
    assert not any(call in trace.waits for call in trace[launch_positions(trace)[-1] :])


def test_paged_allocations_are_bounded_and_still_take_two_launches():
    parameters = make_parameters(tensors={"large": (3_000_000, np.float32)})
    with tracing() as trace:
        optimizer = pyrift.Adam(parameters, state_storage="paged")
    sizes = [call.bytes for call in trace.named("cudaMalloc")]
    assert max(sizes) <= 8 << 20
    assert optimizer.state_payload_bytes <= sum(sizes) <= 1.01 * optimizer.state_payload_bytes
    with optimizer, tracing() as trace:
        optimizer.step()
    assert len(trace.launches) == 2


def use_everything(parameters, **options):
    with pyrift.Adam(parameters, **options) as optimizer:
        optimizer.step()
        optimizer.load_state(optimizer.state())
        optimizer.zero_gradients()


def use_helpers(parameters):
    pyrift.clip_gradient_value(parameters, 0.5)
    pyrift.clip_gradient_norm(parameters, 1)
    gradients = [parameter.gradient for parameter in parameters.values()]
    pyrift.GradientAccumulator(parameters).add(gradients)


def test_work_goes_to_the_librarys_current_stream(monkeypatch):
    monkeypatch.setattr(EmulatedLibrary, "stream", STREAM)
    parameters = make_parameters()
    with tracing() as trace:
        use_helpers(parameters)
        use_everything(parameters)
    assert {call.stream for call in queued(trace)} == {STREAM}


def test_work_goes_to_the_chosen_stream():
    with tracing() as trace:
        use_everything(make_parameters(), stream=STREAM)
    assert {call.stream for call in queued(trace)} == {STREAM}


def test_a_chosen_stream_is_ordered_with_the_librarys(monkeypatch):
    monkeypatch.setattr(EmulatedLibrary, "stream", OTHER_STREAM)
    with pyrift.Adam(make_parameters(), stream=STREAM) as optimizer, tracing() as trace:
        optimizer.step()
    launches = launch_positions(trace)
    assert follows(trace, STREAM, OTHER_STREAM)[0] < launches[0]
    assert follows(trace, OTHER_STREAM, STREAM)[-1] > launches[-1]


def test_a_step_follows_the_last_one_across_a_change_of_stream(monkeypatch):
    with pyrift.Adam(make_parameters()) as optimizer, tracing() as trace:
        for stream in (STREAM, OTHER_STREAM):
            monkeypatch.setattr(EmulatedLibrary, "stream", stream)
            optimizer.step()
    launches = launch_positions(trace)
    assert launches[1] < follows(trace, OTHER_STREAM, STREAM)[0] < launches[2]


def test_closing_waits_before_it_frees():
    optimizer = pyrift.Adam(make_parameters())
    optimizer.step()
    with tracing() as trace:
        optimizer.close()
    assert trace.waits[0].name.endswith("Synchronize")


@pytest.mark.parametrize(("ordinal", "current"), [(0, 1), (1, 0), (1, 1), (0, -1), (1, -1)])
def test_work_goes_to_the_arrays_device_and_the_callers_is_restored(ordinal, current):
    parameters = make_parameters(lambda arrays: on_device(arrays, ordinal=ordinal))
    emulator.emulator_set_current_device(current)
    try:
        with tracing() as trace:
            use_helpers(parameters)
            use_everything(parameters)
        assert emulator.emulator_current_device() == current
    finally:
        emulator.emulator_set_current_device(0)
    assert {call.device for call in queued(trace) + trace.named("cudaMalloc")} == {ordinal}


ONES = np.ones(4, np.float32)


def claiming_device(ordinal, array):
    addresses = array._addresses if isinstance(array, DeviceArray) else array
    return DeviceArray(addresses, (DLPACK_CUDA, ordinal))


STRANGERS = {
    "the host": (ONES.copy, "on cpu"),
    "another device": (lambda: to_device(ONES, 1), "on cuda:1"),
    "the host in disguise": (lambda: claiming_device(0, ONES.copy()), "not in the memory of"),
    "a device in disguise": (
        lambda: claiming_device(0, to_device(ONES, 1)),
        "not in the memory of",
    ),
}


@pytest.mark.parametrize("where", STRANGERS)
def test_mixed_devices_are_refused_before_anything_runs(where):
    make, message = STRANGERS[where]
    stranger, parameter = make(), pyrift.Parameter(to_device(ONES), to_device(ONES))

    def rebind_and_step():
        parameter.gradient = stranger
        optimizer.step()

    with pyrift.Adam([parameter]) as optimizer, tracing() as trace:
        for call in (
            lambda: pyrift.Adam([to_device(ONES), stranger]),
            lambda: pyrift.Adam([pyrift.Parameter(to_device(ONES), stranger)]),
            lambda: pyrift.clip_gradient_norm([to_device(ONES), stranger], 1),
            lambda: pyrift.GradientAccumulator([parameter]).add([stranger]),
            lambda: optimizer.step([stranger]),
            rebind_and_step,
        ):
            with pytest.raises(pyrift.InvalidArgumentError, match=message):
                call()
    assert not trace.launches


def test_a_device_that_does_not_exist_is_refused():
    with pytest.raises(pyrift.InvalidArgumentError, match="cuda:2: there is no such device"):
        pyrift.Adam([empty([4], "float32", ordinal=2)])


def test_managed_memory_gives_the_same_result():
    results = []
    for managed in (False, True):
        parameters = make_parameters(lambda arrays: on_device(arrays, managed=managed))  # noqa: B023
        with pyrift.Adam(parameters) as optimizer:
            optimizer.step()
            assert optimizer.backend == "cuda"
            results.append(snapshot(parameters, optimizer))
    assert not differences(*results)


@pytest.mark.parametrize(("rule", "options"), RULES)
@pytest.mark.parametrize("places", [(dict, on_device), (on_device, dict)], ids=["up", "down"])
def test_state_moves_between_backends(rule, options, places):
    here, there = places
    values = here(random_arrays(0))
    with rule(values, **options) as source:
        source.step(here(random_arrays(1)))
        source.step(here({"double": random_arrays(2)["double"]}))
        copies = there({name: fetch(value).copy() for name, value in values.items()})
        with rule(copies, **options, state_storage="paged", page_size=5) as target:
            target.load_state(source.state())
            assert {source.backend, target.backend} == {"cpu", "cuda"}
            np.testing.assert_equal(target.state(), source.state())
            source.step(here(random_arrays(3)))
            target.step(there(random_arrays(3)))
    for name, value in values.items():
        np.testing.assert_allclose(fetch(copies[name]), fetch(value), rtol=1e-6, atol=1e-6)


def test_a_save_reads_pinned_state_where_it_is_once_the_device_has_finished():
    parameters = make_parameters()
    optimizer = pyrift.Adam(parameters, state_spill="host")
    optimizer.step()
    with tracing() as trace, optimizer._borrowed_state() as state:
        borrowed = {key: entry.copy() for key, entry in state.items()}
    assert trace.waits and not trace.named("cudaMemcpyAsync")
    np.testing.assert_equal(borrowed, optimizer.state())
