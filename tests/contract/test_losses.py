"""The losses' values and gradients, against the oracle, finite differences and known answers."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pyrift import losses
from pyrift._arrays.libraries import view_of
from pyrift._ffi.native import ffi, lib
from tests.reference import loss_oracle
from tests.reference.loss_oracle import CASES, INFO_NCE
from tests.support.loss_runs import TOLERANCE, as_bytes, assert_close, check, listed, put, run

INF, NAN = math.inf, math.nan
each_case = pytest.mark.parametrize("case", CASES, ids=str)

# One for each way in which a backend shares out rows: many short ones, several tiles, a team of
# each size, and a few long rows cut into parts.
SHAPES = [(7,), (1, 1), (2, 3, 5), (9001, 2), (37, 131), (3, 2101), (2, 70_001)]


@each_case
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_reduction_matches_the_oracle(device, dtype, case, shape):
    inputs, options = case.sample(shape, dtype)
    check(device, case.name, inputs, options)
    terms = loss_oracle.evaluate(case.name, inputs, options, "none")[0]
    upstream = np.asarray(np.random.default_rng(1).normal(size=terms.shape), dtype)
    check(device, case.name, inputs, options, reduction="none", upstream=upstream)
    if math.prod(shape) < 1000:
        check(device, case.name, inputs, options, reduction="sum", upstream=-3)
        check(device, case.name, inputs, options, reduction="none", upstream=0.5)


@pytest.mark.parametrize("shape", [(65, 16_387), (4099, 65), (513, 2049)], ids=str)
def test_many_rows_of_cross_entropy(device, dtype, shape):
    check(device, "cross_entropy", *CASES[3].sample(shape, dtype), reduction="none")


@pytest.mark.parametrize("shape", [(1, 3), (5, 2), (40, 33), (150, 200)], ids=str)
def test_info_nce_matches_the_oracle(device, dtype, shape):
    check(device, "info_nce", *INFO_NCE.sample(shape, dtype), upstream=2)


@pytest.mark.parametrize("case", [CASES[i] for i in (0, 5, 7, 11)], ids=str)
def test_every_length_is_right_and_stays_inside_its_array(device, dtype, case):
    for length in range(1, 135, 1 if device.effort == 1 else 7):
        inputs, options = case.sample((3, length), dtype, seed=length)
        size, offset = 3 * length, 1 + length % 4
        memory = np.full(2 * size + 16, 7, dtype)
        starts = [offset, offset + size + 4][: case.gradient_count]
        parts = [memory[start : start + size].reshape(3, length) for start in starts]
        whole, *outs = device.put_together(memory, *parts)
        run(device, case.name, *inputs, **options, out=outs if len(outs) == 2 else outs[0])

        written = device.get(whole)
        expected = loss_oracle.evaluate(case.name, inputs, options)[1]
        for start, gradient in zip(starts, expected, strict=True):
            assert_close(written[start : start + size], gradient.ravel(), dtype)
            written[start : start + size] = 7
        assert (written == 7).all()


@pytest.mark.parametrize("case", [*CASES, INFO_NCE], ids=str)
def test_gradients_match_finite_differences(device, case):
    inputs, options = case.sample((4, 5), np.float64)
    rng, step = np.random.default_rng(2), 1e-6
    for index, gradient in enumerate(run(device, case.name, *inputs, **options)[1]):
        direction = rng.normal(size=gradient.shape)
        values = []
        for sign in (1, -1):
            moved = [x + sign * step * direction if i == index else x for i, x in enumerate(inputs)]
            value, none = run(device, case.name, *moved, **options, gradient=False)
            assert none == []
            values.append(value)
        slope = (values[0] - values[1]) / (2 * step)
        assert slope == pytest.approx((gradient * direction).sum(), rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("case", [*CASES, INFO_NCE], ids=str)
@pytest.mark.parametrize("shape", [(19, 3), (5, 301), (1, 70_001)], ids=str)
def test_out_may_be_the_input(device, case, shape):
    inputs, options = case.sample(shape, np.float32)
    expected = run(device, case.name, *inputs, **options)
    arrays = [device.put(array) for array in inputs]
    out = tuple(arrays[:2]) if case.gradient_count == 2 else arrays[0]
    options = {key: put(device, option) for key, option in options.items()}
    value, gradient = getattr(losses, case.name)(*arrays, **options, out=out)
    assert all(ours is given for ours, given in zip(listed(gradient), listed(out), strict=True))
    assert_close(value, expected[0], np.float32)
    for ours, theirs in zip(listed(gradient), expected[1], strict=True):
        assert_close(device.get(ours), theirs, np.float32)


@pytest.mark.parametrize("case", [*CASES, INFO_NCE], ids=str)
def test_no_rows_give_zero_and_runs_repeat(device, case):
    value, gradients = run(device, case.name, *case.sample((0, 3), np.float32)[0])
    assert value == 0
    assert [gradient.shape for gradient in gradients] == [(0, 3)] * case.gradient_count
    inputs, options = case.sample((40, 150), np.float32)
    first, second = (run(device, case.name, *inputs, **options) for _ in range(2))
    assert as_bytes(first) == as_bytes(second)


@pytest.mark.parametrize("shape", [(0, 3), (5, 3), (9001, 7), (2, 70_001)], ids=str)
def test_the_total_can_stay_on_the_device(device, dtype, shape):
    inputs, _ = CASES[0].sample(shape, np.float32)
    logits, labels, total = map(device.put, (*inputs, np.full(1, 7, dtype)))
    views = [view_of(array, "an array") for array in (logits, labels, total)]
    loss = ffi.new("rt_loss*")
    assert lib.rt_loss_init(loss, ffi.sizeof("rt_loss")) == 0
    loss.device, loss.total, (loss.rows, loss.columns) = views[0].device, views[2].row, shape
    arrays = [views[0].row], [(views[1].address or 8, shape[0], lib.RT_INT64)]
    assert lib.rt_loss_cross_entropy(loss, *arrays, ffi.NULL, -100, 0, ffi.NULL) == 0
    assert_close(device.get(total)[0], run(device, "cross_entropy", *inputs)[0], dtype)


def test_reparameterize(device, dtype):
    arrays = np.random.default_rng(0).normal(size=(4, 3, 1001)).astype(dtype)
    mean, log_variance, noise, upstream = arrays.astype(np.float64)
    placed = [device.put(array.copy()) for array in arrays]
    spread = np.exp(log_variance / 2) * noise
    assert_close(device.get(losses.reparameterize(*placed[:3])), mean + spread, dtype)
    for_mean, for_log_variance = map(device.get, losses.reparameterize_backward(*placed[1:]))
    assert_array_equal(for_mean, upstream)
    assert_close(for_log_variance, upstream * spread / 2, dtype)
    assert losses.reparameterize(*placed[:3], out=placed[0]) is placed[0]
    assert_close(device.get(placed[0]), mean + spread, dtype)


LN2, WEIGHTS = math.log(2), np.float32([1, 3])
KNOWN = {
    "ignored rows": (
        ("cross_entropy", [[0, 0, 0]] * 3, np.array([2, -100, 0]), {}),
        (math.log(3), np.array([[1, 1, -2], [0, 0, 0], [-2, 1, 1]]) / 6),
    ),
    "all ignored": (("cross_entropy", [[1, 2]], np.array([-100]), {}), (0, [[0, 0]])),
    "ignored class": (
        ("cross_entropy", [[0, 0], [NAN, INF]], np.array([1, 0]), {"ignore_index": 0}),
        (LN2, [[0.5, -0.5], [0, 0]]),
    ),
    "smoothing": (
        ("cross_entropy", [[0] * 4], np.array([2]), {"label_smoothing": 0.1}),
        (2 * LN2, 0.25 - np.array([[0.025, 0.025, 0.925, 0.025]])),
    ),
    "smoothing, weights, ignore": (
        (
            "cross_entropy",
            [[0, 0], [5, -5]],
            np.array([0, -100]),
            {"label_smoothing": 0.2, "class_weights": WEIGHTS},
        ),
        (0.831777, [[-0.3, 0.3], [0, 0]]),
    ),
    "masked": (("cross_entropy", [[-INF] * 64 + [0]], np.array([64]), {}), (0, [[0] * 65])),
    "masked probabilities": (("cross_entropy", [[-INF, 0]], [[0, 1]], {}), (0, [[0, 0]])),
    "masked class": (("cross_entropy", [[-INF, 0]], np.array([0]), {}), (INF, [[-1, 1]])),
    "certain": (("cross_entropy", [[INF, 0]], np.array([0]), {}), (0, [[0, 0]])),
    "certain and wrong": (("cross_entropy", [[INF, 0]], np.array([1]), {}), (INF, [[1, -1]])),
    "huge": (("cross_entropy", [[3e38, -3e38]], np.array([0]), {}), (0, [[0, 0]])),
    "masked by the lowest number": (
        ("cross_entropy", [[np.finfo(np.float32).min] * 40], np.array([0]), {}),
        (math.log(40), [1 / 40 - np.eye(40)[0]]),
    ),
    "binary at zero": (("binary_cross_entropy", [0], [0], {}), (LN2, [0.5])),
    "binary far out": (("binary_cross_entropy", [120], [0], {}), (120, [1])),
    "binary at infinity": (("binary_cross_entropy", [-INF, INF], [0, 1], {}), (0, [0, 0])),
    "binary, certain and wrong": (("binary_cross_entropy", [-INF], [1], {}), (INF, [-1])),
    "huber": (("huber", [3, 0.5], [0, 0], {"reduction": "none"}), ([2.5, 0.125], [1, 0.5])),
    "huber at infinity": (("huber", [-INF], [0], {}), (INF, [-1])),
    "mae at zero": (("mae", [1], [1], {}), (0, [0])),
    "a sum beyond float32": (("mae", [3e38] * 40, [0] * 40, {}), (3e38, [1 / 40] * 40)),
    "no distance": (("contrastive", [[1, 2]], [[1, 2]], [0], {}), (0.499999, [[0, 0]])),
    "no end of distance": (("contrastive", [[INF]], [[0]], [0], {}), (0, [[0]])),
    "infinite variance": (("gaussian_kl", [[1]], [[INF]], {}), (INF, [[1]])),
    "no variance": (("gaussian_kl", [[1]], [[-INF]], {}), (INF, [[1]])),
    "small temperature": (
        ("info_nce", [[0, 1], [1, 0]], [[1, 0], [0, 1]], {"temperature": 0.01}),
        (100, [[-50, 0], [0, -50]]),
    ),
}


@pytest.mark.parametrize("title", KNOWN)
def test_known_answers(device, dtype, title):
    (name, *inputs, options), (value, gradient) = KNOWN[title]
    inputs = [item if isinstance(item, np.ndarray) else np.array(item, dtype) for item in inputs]
    actual, gradients = run(device, name, *inputs, **options)
    assert_allclose(actual, value, rtol=1e-6)
    assert_allclose(gradients[0], gradient, rtol=1e-6, atol=1e-9)
    assert not np.isnan(gradients).any()


def test_info_nce_of_zero_and_huge_rows(device, dtype):
    (queries, keys), options = INFO_NCE.sample((4, 3), dtype)
    queries[1], keys[2] = 0, keys[2] * 1e25
    value, gradients = run(device, "info_nce", queries, keys, **options)
    expected, expected_gradients = loss_oracle.evaluate("info_nce", (queries, keys), options)
    assert_close(value, expected, dtype)
    for row in range(4):
        assert_allclose(np.array(gradients)[:, row], np.array(expected_gradients)[:, row], 1e-4)


def assert_relatively_close(actual, expected, dtype):
    assert_allclose(actual, expected, rtol=TOLERANCE[np.dtype(dtype).name] / 4)


def tail(dtype):
    return np.linspace(0, -np.log(np.finfo(dtype).tiny) - 4, 1500).astype(dtype)


@pytest.mark.parametrize("classes", [2, 70])
@pytest.mark.parametrize("targets", ["classes", "probabilities"])
def test_cross_entropy_in_the_tail(device, dtype, classes, targets):
    gap = tail(dtype)[:: classes // 2]
    logits, certain = np.zeros((2, gap.size, classes), dtype)
    logits[:, 1], certain[:, 1] = gap, 1
    labels = certain if targets == "probabilities" else np.ones(gap.size, np.int64)
    values, (gradient,) = run(device, "cross_entropy", logits, labels, reduction="none")
    rest = (classes - 1) * np.exp(-gap.astype(np.float64))
    assert_relatively_close(values, np.log1p(rest), dtype)
    assert_relatively_close(gradient[:, 1], -rest / (1 + rest), dtype)
    assert_relatively_close(gradient[:, 0], rest / (1 + rest) / (classes - 1), dtype)


@pytest.mark.parametrize("target", [0, 1])
def test_binary_cross_entropy_in_the_tails(device, dtype, target):
    logits = np.concatenate([tail(dtype), -tail(dtype)])
    inputs = logits, np.full_like(logits, target)
    values, (gradient,) = run(device, "binary_cross_entropy", *inputs, reduction="none")
    terms, (expected,) = loss_oracle.evaluate("binary_cross_entropy", inputs, {}, "none")
    assert_relatively_close(values, terms, dtype)
    assert_relatively_close(gradient, expected, dtype)


def test_gaussian_kl_near_zero_and_in_the_tails(device, dtype):
    sizes = np.geomspace(1e-15, np.log(np.finfo(dtype).max) - 0.01, 500)
    log_variance = np.concatenate([sizes, -sizes]).astype(dtype)[:, None]
    exact = log_variance[:, 0].astype(np.float64)
    series = sum(exact**power / math.factorial(power) for power in range(25, 1, -1))
    excess = np.where(abs(exact) < 1, series, np.expm1(exact) - exact)
    values, gradients = run(device, "gaussian_kl", 0 * log_variance, log_variance, reduction="none")
    assert_relatively_close(values, excess / 2, dtype)
    assert_relatively_close(gradients[1][:, 0], np.expm1(exact) / 2, dtype)


def test_long_sums_do_not_drift(device):
    tenths = np.full(1 << 20, 0.1, np.float32)
    assert run(device, "mae", tenths, 0 * tenths)[0] == pytest.approx(float(tenths[0]), rel=1e-12)
    logits = np.full((1, 250_000), -2, np.float32)
    logits[0, 0] = 0
    value = run(device, "cross_entropy", logits, np.array([0]))[0]
    assert value == pytest.approx(math.log1p(249_999 * math.exp(-2)), rel=1e-6)


@each_case
@pytest.mark.parametrize("columns", [3, 150])
def test_a_nan_shows_in_its_own_term_alone(device, case, columns):
    inputs, options = case.sample((4, columns), np.float32)
    inputs[0][2, 1] = NAN
    values, gradients = run(device, case.name, *inputs, **options, reduction="none")
    assert np.argwhere(np.isnan(values)).tolist() in ([[2]], [[2, 1]])
    assert np.isnan(gradients[0][2, 1])
    assert not np.isnan(np.delete(gradients, 2, axis=1)).any()
