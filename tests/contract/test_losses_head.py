"""pyrift.losses.linear_cross_entropy against the oracle, in chunks and tiles made small."""

import math

import ml_dtypes
import numpy as np
import pytest

from pyrift import InvalidArgumentError
from pyrift._losses import head
from tests.reference import loss_oracle
from tests.support.loss_runs import as_bytes, assert_matches, run

CASES = [case for case in loss_oracle.CASES if case.name == "cross_entropy"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Chunks of 16 rows, tiles of 64 classes, and rows of logits that are padded."""
    for name in ("CPU_SIZES", "GPU_SIZES"):
        monkeypatch.setattr(head, name, head.Sizes(1, 16, 16, 1, 8))


def sample(case, leading, classes, dtype, width=5):
    rng = np.random.default_rng(3)
    (_, targets), options = case.sample((*leading, classes), dtype)
    shapes = (*leading, width), (classes, width), classes
    inputs, weight, bias = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    return (inputs, weight, targets), {**options, "bias": bias}


def check(device, arrays, wait=True, **options):
    result = run(device, "linear_cross_entropy", *arrays, **options, wait=wait)
    assert_matches(result, loss_oracle.linear_cross_entropy(*arrays, **options), arrays[0].dtype)
    return result


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(("leading", "classes"), [((), 3), ((3, 15), 150), ((0,), 4)], ids=str)
@pytest.mark.parametrize("wait", [True, False])
def test_every_reduction_matches_the_oracle(device, dtype, case, leading, classes, wait):
    arrays, options = sample(case, leading, classes, dtype)
    options["wait"] = wait
    upstream = np.asarray(np.random.default_rng(1).normal(size=leading), dtype)
    check(device, arrays, **options)
    check(device, arrays, **options, reduction="none", upstream=upstream)
    check(device, arrays, **{**options, "bias": None}, reduction="sum", upstream=-3)


@pytest.mark.parametrize("wait", [True, False])
def test_ignored_rows_count_for_nothing_and_runs_repeat(device, wait):
    (inputs, weight, targets), options = sample(CASES[0], (40,), 70, np.float32)
    options["wait"] = wait
    expected = check(device, (inputs, weight, targets), **options)
    inputs[targets == -100] = math.nan
    result = run(device, "linear_cross_entropy", inputs, weight, targets, **options)
    assert as_bytes(result) == as_bytes(expected)
    value, gradients = run(
        device, "linear_cross_entropy", inputs, weight, 0 * targets - 100, wait=wait
    )
    assert value == 0
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_without_waiting_a_bad_class_spoils_every_gradient(device, reduction):
    arrays, options = sample(CASES[1], (40,), 70, np.float32)
    arrays[2][33] = 70
    options |= {"reduction": reduction, "wait": False}
    value, gradients = run(device, "linear_cross_entropy", *arrays, **options)
    assert value.dtype == np.float32
    assert all(np.isnan(x).all() for x in (value, gradients[0][33], *gradients[1:]))


def test_long_padded_rows_are_cut_into_parts(device, monkeypatch):
    for name in ("CPU_SIZES", "GPU_SIZES"):
        monkeypatch.setattr(head, name, head.Sizes(1, 16, 16, 1 << 17, 8))
    arrays, options = sample(CASES[3], (3,), 70_001, np.float64)
    check(device, arrays, **options)


def test_any_layout(device):
    (inputs, weight, targets), _ = sample(CASES[0], (4, 9), 70, np.float32)
    check(device, (inputs[:, :-1], np.asfortranarray(weight), targets.astype(np.int32)[:, 1:]))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize(("classes", "width"), [(7, 3), (321, 5), (256, 4)])
def test_a_sixteen_bit_gradient_is_summed_in_float32(device, monkeypatch, dtype, classes, width):
    """With float32 products, since 16-bit ones round the logits: tests/torch has those."""
    if device.name == "torch":
        for name in ("_QUICK_ON_CPU", "_QUICK_ON_GPU"):
            monkeypatch.setattr(f"pyrift._losses.torch_products.{name}", set())
    arrays, options = sample(CASES[0], (200,), classes, dtype, width)
    options["reduction"] = "sum"
    value, gradients = run(device, "linear_cross_entropy", *arrays, **options)
    expected = loss_oracle.linear_cross_entropy(*arrays, **options)
    assert value == pytest.approx(expected[0], rel=1e-6)
    half_step = float(ml_dtypes.finfo(dtype).eps) / 2
    for ours, theirs in zip(gradients, expected[1], strict=True):
        assert ours.dtype == dtype
        np.testing.assert_allclose(ours.astype(np.float64), theirs, half_step, 1e-5)


def test_gradients_can_be_left_out(device):
    arrays, _ = sample(CASES[0], (20,), 70, np.float32)
    value, gradients = check(device, arrays)
    assert run(device, "linear_cross_entropy", *arrays, gradient=False) == (value, [])
    for index, flags in enumerate([(True, False), (False, True)]):
        _, some = run(device, "linear_cross_entropy", *arrays, gradient=flags)
        assert some[1 - index] is None
        assert (some[index] == gradients[index]).all()


def test_a_refusal_names_its_cause(device):
    (x, w, y), _ = sample(CASES[0], (40,), 7, np.float32)
    for arrays, options, words in [
        (
            (x, w, np.where(np.arange(40) == 33, 7, y)),
            {},
            r"element 33 of targets is 7; .*\[0, 7\)",
        ),
        ((x, w, y), {"ignore_index": -1}, "element 1 of targets is -100"),
        ((x, w[:, :4], y), {}, r"weight has shape \(7, 4\), not \(7, 5\)"),
        ((x, w[0], y), {}, r"\(classes, features\)"),
        ((x, w, y[1:]), {}, r"targets has shape \(39,\), not \(40,\)"),
        ((x, w, y), {"bias": w[0]}, "bias has shape"),
        ((x, w.astype(np.int64), y), {}, "weight is int64"),
        ((x, w, x @ w.T), {"ignore_index": 0}, "probabilities"),
        ((x, w, 0 * y - 100), {"label_smoothing": 2}, "label_smoothing is 2"),
        ((x, w, y), {"gradient": [True]}, "gradient has 1 flags"),
        ((x, w, y), {"reduction": "average"}, "reduction is 'average'"),
    ]:
        with pytest.raises(InvalidArgumentError, match=words):
            run(device, "linear_cross_entropy", *arrays, **options)
