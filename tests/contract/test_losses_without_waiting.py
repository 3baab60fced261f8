"""The losses with wait=False: the same numbers, left on the device, and NaN for a bad label."""

import math

import ml_dtypes
import numpy as np
import pytest

import pyrift
from pyrift import losses
from pyrift._ffi.native import lib
from pyrift._losses.call import Call
from tests.reference import loss_oracle
from tests.reference.loss_oracle import CASES, INFO_NCE
from tests.support.loss_runs import as_bytes, assert_matches, run

WITH_CLASSES = [case for case in CASES if case.sample((2, 2), np.float32)[0][1].dtype == np.int64]
# One tile; several tiles of the survey; and rows that are cut into parts.
SHAPES = [(6, 5), (4500, 2), (3, 70_001)]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("shape", [(0, 3), *SHAPES], ids=str)
def test_values_are_arrays_that_match_the_oracle(device, dtype, case, shape):
    inputs, options = case.sample(shape, dtype)
    for reduction in ("mean", "sum", "none") if math.prod(shape) < 100 else ("mean",):
        shared = {"reduction": reduction, "upstream": -3}
        result = run(device, case.name, *inputs, **options, **shared, wait=False)
        assert result[0].dtype == dtype
        assert_matches(result, loss_oracle.evaluate(case.name, inputs, options, **shared), dtype)


def test_info_nce_matches_the_oracle(device, dtype):
    inputs, options = INFO_NCE.sample((40, 33), dtype)
    result = run(device, "info_nce", *inputs, **options, wait=False)
    assert result[0].dtype == dtype
    assert_matches(result, loss_oracle.evaluate("info_nce", inputs, options), dtype)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_gradients_have_the_bits_of_the_waiting_form(device, dtype):
    (logits, classes), _ = CASES[0].sample((301, 37), dtype)
    results = [run(device, "cross_entropy", logits, classes, wait=wait) for wait in (True, False)]
    assert as_bytes(results[0])[1:] == as_bytes(results[1])[1:]


def test_the_mean_of_only_ignored_rows_is_zero(device):
    logits = np.full((3, 4), math.nan, np.float32)
    value, (gradient,) = run(device, "cross_entropy", logits, np.full(3, -100), wait=False)
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("case", WITH_CLASSES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_bad_class_spoils_its_own_row_and_the_total(device, case, shape):
    (logits, classes), options = case.sample(shape, np.float32)
    good = run(device, "cross_entropy", logits, classes, **options, reduction="none")
    for bad in (shape[1], -1, 2**62, -(2**63)) if shape == SHAPES[0] else (shape[1],):
        spoiled = np.concatenate([[bad], classes[1:]])
        arguments = device, "cross_entropy", logits, spoiled
        terms, (gradient,) = run(*arguments, **options, reduction="none", wait=False)
        assert np.isnan(terms[0]) and np.isnan(gradient[0]).all()
        assert (terms[1:] == good[0][1:]).all() and (gradient[1:] == good[1][0][1:]).all()
        for reduction in ("mean", "sum"):
            value, (gradient,) = run(*arguments, **options, reduction=reduction, wait=False)
            assert np.isnan(value) and np.isnan(gradient[0]).all()
            assert not gradient[classes == -100].any()


def test_the_mean_of_only_bad_classes_is_not_the_mean_of_nothing(device):
    value, (gradient,) = run(device, "cross_entropy", np.ones((2, 3)), np.full(2, 3), wait=False)
    assert np.isnan(value) and np.isnan(gradient).all()


@pytest.mark.parametrize("bad", [0.5, -1, math.nan])
def test_a_bad_similarity_spoils_its_own_pair(device, bad):
    a, similar = np.ones((3, 2)), np.array([0, bad, 1])
    terms, gradients = run(device, "contrastive", a, a, similar, reduction="none", wait=False)
    for array in (terms, *gradients):
        assert np.isnan(array[1]).all() and np.isfinite(array[::2]).all()


def test_a_bad_class_makes_the_optimizer_skip(device):
    logits = device.put(np.ones((2, 3), np.float32))
    with pyrift.SGD([logits], learning_rate=1, on_nonfinite="skip") as optimizer:
        _, gradient = losses.cross_entropy(logits, device.put(np.array([0, 3])), wait=False)
        optimizer.step([gradient])
        assert optimizer.skipped_step_count == 1
    assert (device.get(logits) == 1).all()


@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("factor", [1, 1 / 3, math.inf, math.nan])
def test_rescaling_rounds_once_and_keeps_zeros(device, dtype, factor):
    data = (np.arange(5003) % 7 - 3).astype(dtype)
    factor = np.array(factor, np.float64 if dtype is np.float64 else np.float32)
    gradient = device.put(data)
    call = Call("gradient", gradient)
    call.run(lib.rt_rescale_gradient, (call.first, call.read("factor", device.put(factor), ())))
    with np.errstate(invalid="ignore"):
        expected = np.where(data == 0, 0, data.astype(factor.dtype) * factor).astype(dtype)
    np.testing.assert_array_equal(device.get(gradient).astype(float), expected.astype(float))
