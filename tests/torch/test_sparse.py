"""Sparse gradients give torch's numbers, and leave the rows that they do not list alone."""

import math
from unittest import mock

import pytest
import torch

import pyrift.torch
from tests.torch.twins import RULES, assert_near, assert_same, randn, snapshot, widened

SPARSE_RULES = [rule for rule in RULES if rule[0] in ("SGD", "Adagrad")]
BATCHES = [[49, 3, 4, 3, 20, 0], [], [7] * 5 + [8, 30]]
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")


@pytest.fixture
def never_dense():
    with mock.patch.object(torch.Tensor, "to_dense", side_effect=AssertionError("made dense")):
        yield


def look_up(table, indices, seed):
    """Leaves the gradient that an embedding does: uncoalesced, in the order of the batch."""
    table.grad = None
    indices = torch.tensor(indices, dtype=torch.int64, device=table.device)
    rows = torch.nn.functional.embedding(indices, table, sparse=True)
    (rows * (randn(rows.shape, seed) * 4).round().to(rows)).sum().backward()


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "options"), SPARSE_RULES)
def test_an_embedding_follows_torchs_dense_float64_run(place, name, options, dtype, limit):
    own = randn((50, 20), 0).to(place, dtype).requires_grad_()
    other = widened(own).requires_grad_()
    ours = getattr(pyrift.torch, name)([("table", own)], **options, max_grad_norm=limit)
    theirs = getattr(torch.optim, name)([other], **options)
    for step, indices in enumerate(BATCHES * 2):
        look_up(own, indices, step)
        other.grad = widened(own.grad)
        norm = torch.nn.utils.clip_grad_norm_(other, limit or math.inf) if indices else 0
        theirs.step()
        with mock.patch.object(torch.Tensor, "to_dense", side_effect=AssertionError("made dense")):
            ours.step()
        assert ours.last_step.gradient_norm == pytest.approx(float(norm))
        assert own.grad.is_sparse
    assert_near(ours.full_values()["table"], other)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [2, 20_000])  # the small table's gradient is made dense
def test_a_row_that_is_listed_often_is_summed_in_float32(place, dtype, rows):
    table = torch.zeros(rows, 4, dtype=dtype, device=place, requires_grad=True)
    tokens = torch.ones(4096, dtype=torch.int64, device=place)
    torch.nn.functional.embedding(tokens, table, sparse=True).sum().backward()
    pyrift.torch.SGD([table], lr=1).step()
    assert table[:2].tolist() == [[0] * 4, [-4096] * 4]


FORMS = {
    "two sparse axes": lambda dense: dense.to_sparse(2),
    "elements": lambda dense: dense.to_sparse(),
    "a broadcast row": lambda dense: torch.sparse_coo_tensor(
        torch.tensor([[3, 3, 9]], device=dense.device), dense[3].expand(3, 4, 5), dense.shape
    ),
    "conjugated rows": lambda dense: torch.sparse_coo_tensor(
        torch.tensor([[3, 0, 9]], device=dense.device)[:, ::2], dense[3:5].conj(), dense.shape
    ),
}


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_sparse_form_is_its_dense_one(place, form, dtype, is_transposed):
    dense = torch.zeros(30, 4, 5, dtype=dtype, device=place)
    dense[3, 1], dense[29, 3, 4] = randn(5, 1, dtype), 2
    value = randn((30, 4, 5), 0, dtype).to(place)
    values = [value.mT.contiguous().mT if is_transposed else value.clone(), value]
    gradient = form(dense)
    values[0].grad, values[1].grad = gradient, gradient.to_dense()
    for each in values:
        pyrift.torch.Adagrad([each]).step()
    assert_same(*values)


def test_a_bad_row_skips_the_whole_step(place, never_dense):
    table, bias = randn((50, 20), 0).to(place).requires_grad_(), torch.zeros(3, device=place)
    optimizer = pyrift.torch.Adagrad([table, bias], state_precision="int8")
    look_up(table, [4, 9, 4], 0)
    bias.grad = torch.ones_like(bias)
    optimizer.step()
    before = snapshot(optimizer)
    table.grad._values()[2, 1] = math.nan
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("indices", [[[50]], [[-1]], [[0], [20]]])
def test_an_index_out_of_range_is_refused(indices):
    table = torch.zeros(50, 20)
    rows = torch.ones(1, *table.shape[len(indices) :])
    table.grad = torch.sparse_coo_tensor(indices, rows, table.shape, check_invariants=False)
    with pytest.raises(pyrift.InvalidArgumentError, match="index"):
        pyrift.torch.SGD([table]).step()
    assert not table.any()
