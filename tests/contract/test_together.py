"""Several optimizers take one step, and the guard as Python shows it."""

import math
import threading

import numpy as np
import pytest

import pyrift
from pyrift import InvalidArgumentError, NonFiniteError, Parameter, step_together


def bound(device, *numbers):
    return Parameter(device.put(np.ones(len(numbers))), device.put(np.array(numbers, float)))


@pytest.mark.parametrize("passed", [False, True])
def test_two_rules_share_one_norm(device, passed):
    a, b = bound(device, 3), bound(device, 0, 4)
    pair = [
        pyrift.SGD({"a": a}, learning_rate=1, maximum_gradient_norm=1),
        pyrift.Adam({"b": b}, learning_rate=0.5),
    ]
    gradients = [{"a": a.gradient}, [b.gradient]] if passed else None
    assert step_together(pair, gradients, gradient_scale=2) == (1, 10, 0.1, False)
    np.testing.assert_allclose(device.get(a.value), [0.4])
    np.testing.assert_allclose(pair[1].state()["exp_avg.b"], [0, 0.08])
    assert device.get(a.gradient).tolist() == [3 * passed]
    assert [each.gradient_norms() for each in pair] == [{"a": 6}, {"b": 8}]


@pytest.mark.parametrize("on_nonfinite", ["raise", "skip"])
@pytest.mark.parametrize("bad", [math.nan, 1e308])
def test_one_bad_gradient_stops_all(device, on_nonfinite, bad):
    a, b = bound(device, 1), bound(device, 1)
    pair = [pyrift.SGD([p], learning_rate=10, on_nonfinite=on_nonfinite) for p in (a, b)]
    device.write(b.gradient, np.float64(bad))
    if on_nonfinite == "skip":
        assert step_together(pair).skipped
    else:
        with pytest.raises(NonFiniteError):
            step_together(pair)
    assert [device.get(p.value).item() for p in (a, b)] == [1, 1]
    assert [each.skipped_step_count for each in pair] == [on_nonfinite == "skip"] * 2


def test_what_cannot_step_together_is_refused():
    whole, gradient = np.ones(4), np.ones(2)
    first = pyrift.SGD([Parameter(whole[:2], gradient)])
    other = pyrift.SGD([Parameter(whole[2:])])
    closed = pyrift.SGD([Parameter(np.ones(1))])
    closed.close()
    for optimizers, gradients, cause in [
        ([], None, "must be a list of pyrift's optimizers"),
        (first, None, "must be a list"),
        ([first, first], None, "twice"),
        ([first, closed], None, "closed"),
        ([first, pyrift.Adam([Parameter(np.ones(1))])], None, "same maximum_gradient_norm"),
        ([first, pyrift.SGD([Parameter(whole[1:3])])], None, "0 and the value of '0' in opt"),
        ([first, pyrift.SGD([Parameter(np.ones(2), gradient)])], None, "gradient .* share memory"),
        ([first, other], [[gradient]], "an entry for each of the 2"),
        ([first, other], [[gradient], None], "every optimizer, or for none"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            step_together(optimizers, gradients)
    assert (whole == 1).all()
    assert step_together([first, other]).step == 1


def test_memory_that_comes_to_be_shared_is_refused():
    a, b = Parameter(np.ones(2)), Parameter(np.ones(2))
    pair = [pyrift.SGD([a]), pyrift.SGD([b])]
    step_together(pair)
    b.value = a.value
    with pytest.raises(InvalidArgumentError, match="share memory"):
        step_together(pair)


def test_threads_that_list_them_in_opposite_orders_both_finish():
    pair = [pyrift.SGD([Parameter(np.ones(20_000))]) for _ in range(2)]

    def train(optimizers):
        for _ in range(500):
            step_together(optimizers)

    threads = [threading.Thread(target=train, args=[p], daemon=True) for p in (pair, pair[::-1])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert not any(thread.is_alive() for thread in threads)
    assert [each.step_count for each in pair] == [1000, 1000]


@pytest.mark.parametrize(("factor", "moved"), [({}, 21), ({"spike_factor": None}, 1020)])
def test_a_spike_is_scaled_down_unless_the_guard_is_off(device, factor, moved):
    weight = device.put(np.zeros(1))
    optimizer = pyrift.SGD([weight], learning_rate=1, **factor)
    for gradient in [1.0] * 20 + [1e3]:
        optimizer.step([device.put(np.array([gradient]))])
    assert device.get(weight).item() == pytest.approx(-moved)
    assert optimizer.spike_count == (not factor)


def test_a_dead_run_ends_and_names_the_bad_gradients():
    weights = {"good": np.ones(1), "bad": np.ones(1), "unused": np.ones(1)}
    optimizer = pyrift.SGD(weights, on_nonfinite="skip", max_consecutive_skips=2)
    gradients = {"good": [-2.0], "bad": [math.inf]}
    assert optimizer.step(gradients).skipped and optimizer.step(gradients).skipped
    with pytest.raises(NonFiniteError, match="max_consecutive_skips"):
        optimizer.step(gradients)
    norms = optimizer.gradient_norms()
    assert not math.isfinite(norms.pop("bad"))
    assert norms == {"good": 2, "unused": 0}
    optimizer.max_consecutive_skips = None
    assert optimizer.step(gradients).skipped


@pytest.mark.parametrize("name", ["spike_factor", "max_consecutive_skips"])
@pytest.mark.parametrize("value", [0, -1, 0.5, math.inf, math.nan, False, "20"])
def test_the_guards_options_have_ranges(name, value):
    with pytest.raises(InvalidArgumentError, match=name):
        pyrift.SGD([np.ones(1)], **{name: value})
    optimizer = pyrift.SGD([np.ones(1)])
    with pytest.raises(InvalidArgumentError, match=name):
        setattr(optimizer, name, value)
    assert "spike_factor=20.0, max_consecutive_skips=50," in repr(optimizer)
