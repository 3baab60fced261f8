"""Steps that the device decides: their calls to the runtime, failures, and the C interface."""

import gc
import itertools

import numpy as np
import pytest

import pyrift
from pyrift._arrays.libraries import view_of
from pyrift._ffi.native import check, decode, ffi, lib, new_struct
from tests.backends.emulation.arrays import to_device
from tests.backends.emulation.control import (
    CaptureError,
    capturing,
    emulator,
    faulting_after,
    never_waiting,
    tracing,
)
from tests.backends.emulation.runs import (
    differences,
    make_parameters,
    on_device,
    random_arrays,
    snapshot,
)

SMALL = {"wide": (5000, np.float32), "double": (33, np.float64), "one": (1, np.float32)}


class Run:
    def __init__(self, tensors=SMALL, ordinal=0, rule=pyrift.Adam, **options):
        self.tensors = tensors
        self.parameters = make_parameters(lambda each: on_device(each, ordinal=ordinal), tensors)
        self.optimizer = rule(self.parameters, **{"capturable": True} | options)

    def fill(self, seed):
        for name, gradient in random_arrays(seed, self.tensors).items():
            self.parameters[name].gradient.set(gradient)
        return self

    def step(self, seed):
        self.fill(seed).optimizer.step()
        return self

    def capture(self):
        with capturing() as graph:
            self.optimizer.step()
        return graph

    def snapshot(self):
        return snapshot(self.parameters, self.optimizer)

    def start_over(self, saved):
        for name, value in random_arrays(0, self.tensors).items():
            self.parameters[name].value.set(value)
        self.optimizer.load_state(saved)
        return self


def of_count(count, dtype=np.float32):
    return {str(index): (3, dtype) for index in range(count)}


# ---- Calls to the runtime ----


@pytest.mark.parametrize(
    ("tensors", "options", "launches"),
    [
        (of_count(1), {}, 7),
        (of_count(100), {"amsgrad": True, "ema_decay": 0.9}, 7),
        (of_count(497), {"rule": pyrift.SGD}, 7),  # two posts, and no slots to measure
        (of_count(2, np.float16), {}, 8),
        (SMALL, {"state_storage": "paged", "page_size": 512}, 7),
        (SMALL, {"validation": "none", "maximum_gradient_norm": None}, 3),
    ],
)
def test_a_step_is_the_same_few_launches_whatever_happens(tensors, options, launches):
    run = Run(tensors, **options)
    run.optimizer.step()
    for number in 1, np.nan:
        next(iter(run.parameters.values())).gradient.set(number)
        with never_waiting() as trace:
            run.optimizer.step()
        assert len(trace.launches) == launches
        assert not trace.named("cudaMemcpyAsync", "cudaMemsetAsync", "cudaPointerGetAttributes")
    assert run.capture().launch_count == launches


def test_a_changed_option_adds_one_launch_once():
    run = Run().step(1)
    run.optimizer.learning_rate = 0.5
    for launches in 8, 7:
        with never_waiting() as trace:
            run.optimizer.step()
        assert len(trace.launches) == launches


@pytest.mark.parametrize(("ordinal", "current"), [(0, 1), (1, 0), (1, -1)])
def test_work_goes_to_the_arrays_device_and_the_callers_is_restored(ordinal, current):
    expected = Run(capturable=False).step(1).step(2).snapshot()
    emulator.emulator_set_current_device(current)
    try:
        with tracing() as trace:
            run = Run(ordinal=ordinal).step(1).fill(2)
            run.capture().replay()
            assert not differences(run.snapshot(), expected)
        assert emulator.emulator_current_device() == current
    finally:
        emulator.emulator_set_current_device(0)
    work = trace.launches + trace.allocations + trace.named("cudaDeviceSynchronize")
    assert {call.device for call in work} == {ordinal}


# ---- Failures ----


def test_a_failure_at_any_call_of_a_creation_leaks_nothing():
    parameters = make_parameters(tensors=SMALL)
    gc.collect()
    live = emulator.emulator_live_count()
    for calls in itertools.count():
        emulator.emulator_fail_after(calls)
        try:
            pyrift.Adam(parameters, capturable=True).close()
        except (MemoryError, pyrift.DeviceError):
            gc.collect()
        assert emulator.emulator_live_count() == live
        if emulator.emulator_fail_after(-1):
            break
    assert calls >= 10


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_failure_at_any_call_of_a_step_changes_nothing_or_demands_a_load(earlier_steps):
    def train(run):
        for seed in range(earlier_steps):
            run.step(seed)
        return run.fill(5)

    expected, errors = train(Run(capturable=False)).step(5).snapshot(), []
    for calls in itertools.count():
        run = Run(ordinal=1)
        saved, before = run.optimizer.state(), train(run).snapshot()
        emulator.emulator_fail_after(calls)
        try:
            run.optimizer.step()
        except pyrift.DeviceError as error:
            errors.append(str(error))
            if "after writing began" in errors[-1]:
                assert_demands_a_load(run.optimizer)
                train(run.start_over(saved))
            assert not differences(before, run.snapshot()), f"call {calls}"
            run.optimizer.step()
        was_reached = not emulator.emulator_fail_after(-1)
        assert not differences(expected, run.snapshot()), f"call {calls}"
        if not was_reached:
            break
    assert len(errors) >= 7
    assert sum("after writing began" in error for error in errors) == 1  # the update's launch


def assert_demands_a_load(optimizer):
    for call in optimizer.step, optimizer.state, lambda: optimizer.last_step:
        with pytest.raises(pyrift.DeviceError, match="after writing began"):
            call()


def test_a_failure_at_any_call_of_a_capture_changes_nothing():
    run, expected = Run().step(1), Run(capturable=False).step(1).step(2).snapshot()
    for calls in range(7):
        emulator.emulator_fail_after(calls)
        with pytest.raises(pyrift.DeviceError), capturing():
            run.optimizer.step()
    assert not differences(run.step(2).snapshot(), expected)


@pytest.mark.parametrize("capturable", [False, True])
def test_collecting_another_optimizer_leaves_a_capture_whole(capturable):
    run, expected = Run().step(1), Run(capturable=False).step(1).step(2).snapshot()
    other = Run(capturable=capturable).step(1)
    with capturing() as graph:
        del other.optimizer
        gc.collect()
        run.optimizer.step()
    run.fill(2), graph.replay()
    assert not differences(run.snapshot(), expected)


USES = {
    "close": pyrift.Adam.close,
    "step": pyrift.Adam.step,
    "state": lambda optimizer: optimizer.load_state(optimizer.state()),
    "zero": pyrift.Adam.zero_gradients,
    "stats": lambda optimizer: (optimizer.last_step, optimizer.gradient_norms()),
    "counts": lambda optimizer: (optimizer.step_count, optimizer.skipped_step_count),
    "option": lambda optimizer: setattr(optimizer, "learning_rate", 0.5),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("way", ["waiting", "queued", "captured"])
def test_the_stream_of_an_earlier_call_is_never_touched(way, use):
    """CuPy may have destroyed it, and CUDA crashes even when it is only asked about one."""
    run = Run(capturable=way != "waiting").step(1)
    run.optimizer.stream = 0xC0
    run.capture() if way == "captured" else run.step(2)
    run.optimizer.stream = None
    with tracing() as trace:
        USES[use](run.optimizer)
    assert [call.name for call in trace if call.stream == 0xC0] == []


def test_a_capture_that_something_else_has_spoiled_does_no_harm():
    run, expected = Run().step(1), Run(capturable=False).step(1).step(2).snapshot()
    with pytest.raises(CaptureError), capturing():
        emulator.emulator_wait()
        with pytest.raises(pyrift.DeviceError, match=r"made the capture invalid$"):
            run.optimizer.step()
    assert not differences(run.step(2).snapshot(), expected)


@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize("launches", range(7))
def test_a_lost_device_stops_steps_until_state_is_loaded(is_replayed, launches):
    run = Run()
    saved = run.optimizer.state()
    step = run.step(1).capture().replay if is_replayed else run.step(1).optimizer.step
    assert run.optimizer.step_count == 1
    with faulting_after(launches):
        step()
        with pytest.raises(pyrift.DeviceError, match="after writing began"):
            run.optimizer.last_step  # noqa: B018
    assert_demands_a_load(run.optimizer)
    run.start_over(saved).fill(2), step()
    assert not differences(run.snapshot(), Run(capturable=False).step(2).snapshot())


def test_a_lost_device_leaks_nothing():
    parameters = make_parameters(tensors=SMALL)
    gc.collect()
    live = emulator.emulator_live_count()
    with faulting_after(launches=4), pyrift.Adam(parameters, capturable=True) as optimizer:
        optimizer.step()
    assert emulator.emulator_live_count() == live


# ---- What only C, or the drop-in through it, can ask for ----


def queue(run, phase=lib.RT_QUEUE_WHOLE, tally=None, **numbers):
    arrays = {name: to_device(np.float32(number)) for name, number in numbers.items()}
    rows = {name: view_of(array, name).row for name, array in arrays.items()}
    request = new_struct("rt_queued_step", gradient_scale=1, phase=phase, **rows)
    if tally is not None:
        request.tally = ffi.cast("double*", view_of(tally, "the tally").row[0])
    with never_waiting():
        check(lib.rt_adam_queue_step(run.optimizer._handle, request))


def poll(run):
    news = new_struct("rt_step_news")
    with never_waiting():
        check(lib.rt_adam_poll(run.optimizer._handle, news))
    return news


def test_a_loss_scale_is_undone_and_a_veto_is_no_skip():
    run, waiting = Run(), Run(capturable=False)
    queue(run, loss_scale=8, veto=1)
    assert (run.optimizer.step_count, run.optimizer.skipped_step_count) == (0, 0)
    queue(run.fill(1), loss_scale=8, veto=0)
    assert run.optimizer.last_step == waiting.optimizer.step(gradient_scale=1 / 8)
    assert not differences(run.snapshot(), waiting.snapshot())


def test_a_poll_tells_of_a_skip_and_once_of_a_failure():
    run = Run()
    run.parameters["double"].gradient.set(np.nan)
    queue(run)
    queue(run.fill(1), loss_scale=-1)
    with pytest.raises(pyrift.InvalidArgumentError, match="loss scale is -1"):
        poll(run)
    news = poll(run)
    assert news.skipped_step_count == 1
    assert "'double'" in decode(news.skip_text)
    assert np.isnan(ffi.unpack(news.skip_norms, 3)).tolist() == [False, True, False]


def step_in_phases(runs, **numbers):
    tally = to_device(np.zeros(lib.RT_SURVEY_LENGTH + lib.RT_VERDICT_LENGTH))
    for phase in lib.RT_QUEUE_MEASURE, lib.RT_QUEUE_AGREE, lib.RT_QUEUE_APPLY:
        for run in runs:
            queue(run, phase, tally, **numbers)


def test_phases_share_a_norm_and_go_on_after_a_failure_that_nobody_has_heard_of():
    runs, waiting = [Run(), Run()], [Run(capturable=False), Run(capturable=False)]
    step_in_phases(runs, learning_rate=np.nan)
    step_in_phases(runs)
    stats = pyrift.step_together([run.optimizer for run in waiting])
    for run, twin in zip(runs, waiting, strict=True):
        with pytest.raises(pyrift.InvalidArgumentError, match="learning_rate is nan"):
            poll(run)
        assert run.optimizer.last_step == stats
        assert not differences(run.snapshot(), twin.snapshot())


def test_a_changed_option_abandons_the_phases():
    run, tally = Run(), to_device(np.zeros(lib.RT_SURVEY_LENGTH + lib.RT_VERDICT_LENGTH))
    queue(run, lib.RT_QUEUE_MEASURE, tally)
    run.optimizer.learning_rate = 0.5
    with pytest.raises(pyrift.InvalidArgumentError, match="in that order"):
        queue(run, lib.RT_QUEUE_AGREE, tally)
    assert run.step(1).optimizer.step_count == 1


def test_a_step_that_the_host_decides_goes_on_from_the_queued_ones():
    runs = Run(), Run(capturable=False, on_nonfinite="skip")
    for run in runs:
        pyrift.step_together([run.step(1).fill(2).optimizer])
        run.step(3)
    assert not differences(*(run.snapshot() for run in runs))
