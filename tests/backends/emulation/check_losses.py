"""What the losses ask of the CUDA runtime, and what they do when it fails."""

import itertools

import numpy as np
import pytest

import pyrift
from pyrift import losses
from pyrift._losses import head
from tests.backends.emulation.arrays import EmulatedDevice, to_device
from tests.backends.emulation.control import capturing, emulator, never_waiting, tracing
from tests.reference import loss_oracle
from tests.support.loss_runs import assert_matches, fetch, put


def arrays(rows, classes):
    logits = np.random.default_rng(0).normal(size=(rows, classes)).astype(np.float32)
    return to_device(logits), to_device(np.arange(rows) % classes)


def test_launches_and_waits_are_few():
    (x, labels), (long_row, label) = arrays(300, 40), arrays(1, 50_000)
    losses.mse(x, x)  # the first call allocates
    for call, launches, waits in (
        (lambda: losses.mse(x, x), 1, 1),
        (lambda: losses.mse(x, x, reduction="none"), 1, 0),
        (lambda: losses.reparameterize(x, x, x), 1, 0),
        (lambda: losses.cross_entropy(x, labels), 2, 2),
        (lambda: losses.cross_entropy(long_row, label), 3, 2),
    ):
        with tracing() as trace:
            call()
        assert (len(trace.launches), len(trace.waits)) == (launches, waits)
        assert not trace.named("cudaMalloc", "cudaHostAlloc")


def test_without_waiting_launches_are_few_and_no_event_is_used():
    (x, labels), (long_row, label) = arrays(7, 40), arrays(1, 50_000)
    for call, launches in (
        (lambda: losses.mse(x, x, wait=False), 1),
        (lambda: losses.cross_entropy(x, labels, reduction="sum", wait=False), 1),
        (lambda: losses.cross_entropy(x, labels, wait=False), 2),
        (lambda: losses.cross_entropy(long_row, label, wait=False), 4),
    ):
        with never_waiting() as trace:
            call()
        assert len(trace.launches) == launches
        assert not trace.named("cudaEventRecord", "cudaStreamWaitEvent")


@pytest.mark.parametrize("case", [*loss_oracle.CASES, loss_oracle.INFO_NCE], ids=str)
def test_a_replay_reads_the_arrays_as_they_are_then(case):
    device, shape = EmulatedDevice(), (12, 5)
    inputs, options = case.sample(shape, np.float32)
    placed = list(map(to_device, inputs))
    keywords = {name: put(device, option) for name, option in options.items()}
    getattr(losses, case.name)(*placed, **keywords)  # leaves its event recorded outside the capture
    with never_waiting(), capturing() as graph:
        loss = getattr(losses, case.name)(*placed, **keywords, wait=False)
    getattr(losses, case.name)(*placed, **keywords)
    for seed in (1, 2):
        inputs = case.sample(shape, np.float32, seed)[0]
        if inputs[1].dtype == np.int64:
            inputs[1][: 3 * seed] = -100
        for array, data in zip(placed, inputs, strict=True):
            array.set(data)
        graph.replay()
        expected = loss_oracle.evaluate(case.name, inputs, options)
        assert_matches(fetch(device, loss), expected, np.float32)


def test_a_captured_head_counts_the_kept_rows_at_each_replay(monkeypatch):
    monkeypatch.setattr(head, "GPU_SIZES", head.Sizes(1, 16, 16, 1))
    rng = np.random.default_rng(0)
    inputs, weight, classes = rng.normal(size=(40, 5)), rng.normal(size=(70, 5)), np.arange(40)
    placed = list(map(to_device, (inputs, weight, classes)))
    with never_waiting(), capturing() as graph:
        loss = losses.linear_cross_entropy(*placed, wait=False)
    placed[2].set(classes + 31)
    graph.replay()
    assert np.isnan(loss.value.get())
    for ignored in (0, 23):
        classes[:ignored] = -100
        placed[2].set(classes)
        graph.replay()
        expected = loss_oracle.linear_cross_entropy(inputs, weight, classes)
        assert_matches(fetch(EmulatedDevice(), loss), expected, np.float64)


def test_a_bad_class_skips_only_its_own_replay_of_a_whole_step():
    def train(batches):
        x, classes = arrays(6, 5)
        weight = to_device(np.zeros((6, 5), np.float32))

        def step():
            loss = losses.linear_cross_entropy(x, weight, classes, wait=False)
            optimizer.step([loss.gradient[1]])

        with pyrift.Adam([weight], capturable=True) as optimizer:
            step()
            with capturing() as graph:
                step()
            for batch in batches:
                classes.set(batch)
                graph.replay()
            return optimizer.skipped_step_count, weight.get()

    (skips, weight), (no_skips, expected) = train([1, 6, 2]), train([1, 2])
    assert (skips, no_skips) == (1, 0)
    assert (weight == expected).all() and (weight != train([])[1]).all()


def test_a_waiting_head_reads_only_its_classes_and_its_value(monkeypatch):
    monkeypatch.setattr(head, "GPU_SIZES", head.Sizes(1, 16, 16, 1))
    x, classes = arrays(64, 5)
    with tracing() as trace:
        losses.linear_cross_entropy(x, x, classes)
    assert len(trace.waits) == 2


def test_a_loss_that_would_wait_is_refused_and_leaves_the_capture_valid():
    x, labels = arrays(3, 4)
    with capturing() as graph:
        for call in (lambda: losses.cross_entropy(x, labels), lambda: losses.mse(x, x)):
            with pytest.raises(pyrift.InvalidArgumentError, match="wait=False"):
                call()
        losses.reparameterize(x, x, x)
    assert graph.launch_count == 1


def test_a_failure_at_any_call_is_an_error_or_harmless():
    logits, labels = arrays(1, 50_000)
    expected, errors = losses.cross_entropy(logits, labels), 0
    for calls in itertools.count():
        emulator.emulator_fail_after(calls)
        try:
            value, gradient = losses.cross_entropy(logits, labels)
        except (pyrift.RiftError, MemoryError):
            errors += 1
        else:
            assert value == expected.value
            assert (gradient.get() == expected.gradient.get()).all()
        if emulator.emulator_fail_after(-1):
            break
    assert errors >= 5  # three launches and two waits


def test_arrays_on_two_devices_are_refused():
    x, _ = arrays(2, 3)
    with pytest.raises(pyrift.InvalidArgumentError, match="targets is on cpu, but predictions"):
        losses.mse(x, x.get())
