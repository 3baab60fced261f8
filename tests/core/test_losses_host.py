"""The losses on the CPU: threads, memory, and arrays that only NumPy has."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import pyrift
from pyrift import losses
from tests.reference.loss_oracle import CASES
from tests.support.devices import Cpu
from tests.support.loss_runs import as_bytes, run


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("shape", [(70_001, 3), (301, 701), (2, 140_001)], ids=str)
def test_results_do_not_depend_on_threads(case, shape):
    inputs, options = case.sample(shape, np.float32)
    results = []
    try:
        for threads in (1, 2, 5):
            pyrift.set_thread_count(threads)
            results.append(as_bytes(run(Cpu(), case.name, *inputs, **options)))
    finally:
        pyrift.set_thread_count(0)
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(("order", "in_place"), [("C", True), ("C", False), ("F", False)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_cross_entropy_allocates_at_most_its_gradient(order, in_place, dtype):
    logits, labels = np.zeros((100, 10_000), dtype, order), np.zeros(100, np.int64)
    tracemalloc.start()
    losses.cross_entropy(logits, labels, out=logits if in_place else None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (0 if in_place else logits.nbytes) + 50_000


def test_awkward_numpy_arrays():
    x = np.arange(6, dtype=np.float32)
    unaligned = np.zeros(25, np.uint8)[1:].view(np.float32)
    unaligned[:] = x
    read_only = np.broadcast_to(x, x.shape)
    for array in (unaligned, read_only, x.astype(">f4"), x[::-1].copy()[::-1], x.tolist()):
        value, gradient = losses.mae(array, x + 2, reduction="sum")
        assert (value, gradient.tolist()) == (12, [-1] * 6)
    assert losses.mse(3, np.float32(1)) == (4, 4)
    with pytest.raises(pyrift.InvalidArgumentError, match="read-only"):
        losses.mse(x, x, out=read_only)
    with pytest.raises(pyrift.InvalidArgumentError, match="mask"):
        losses.mse(x, np.ma.masked_less(x, 2))


@pytest.mark.huge
def test_more_than_two_to_the_31_logits():
    logits = np.zeros((2**16 + 1, 2**15), np.float32)
    labels = np.full(len(logits), 2**15 - 1)
    value, _ = losses.cross_entropy(logits, labels, out=logits, upstream=len(logits))
    assert value == pytest.approx(15 * np.log(2))
    assert logits[[0, -1], [0, -1]] == pytest.approx([2**-15, 2**-15 - 1])
