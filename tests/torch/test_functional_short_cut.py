"""The short cut for the usual training step, against torch in float64."""

import weakref

import pytest
import torch
from torch.nn import functional as reference
from torch.testing import assert_close

import pyrift
from pyrift._arrays import torch_private
from pyrift.torch import functional
from pyrift.torch._losses import autograd, short_cut


def head(module, x, weight, bias, target, **options):
    if module is functional:
        return module.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)
    logits = reference.linear(x, weight, bias)
    return reference.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)


# Each takes a module, an input of 6 by 5, a weight of 4 by 5, a bias of 4, and 6 classes.
LOSSES = {
    "cross_entropy": lambda m, x, w, b, c, **o: m.cross_entropy(
        x, c, ignore_index=2, label_smoothing=0.1, **o
    ),
    "binary": lambda m, x, w, b, c, **o: m.binary_cross_entropy_with_logits(x, ramp(x), **o),
    "mse": lambda m, x, w, b, c, **o: m.mse_loss(x, ramp(x), **o),
    "l1": lambda m, x, w, b, c, **o: m.l1_loss(x, ramp(x), **o),
    "huber": lambda m, x, w, b, c, **o: m.huber_loss(x, ramp(x), delta=0.5, **o),
    "head": lambda m, x, w, b, c, **o: head(m, x, w, None, c, **o),
    "head, frozen": lambda m, x, w, b, c, **o: head(m, x, w.detach(), b, c, **o),
    "head, with axes": lambda m, x, w, b, c, **o: head(
        m, x.view(2, 3, 5), w, b, c.view(2, 3), label_smoothing=0.1, **o
    ),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
CLASSES = torch.tensor([0, 3, 2, 1, 1, 3])


def ramp(like):
    return torch.arange(30, dtype=like.dtype).view(6, 5) / 32


def sample(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (6, 5), (4, 5), (4,)
    return [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]


def gradients(value, trained, **options):
    return torch.autograd.grad(value, trained, materialize_grads=True, **options)


@pytest.fixture
def short_cuts(monkeypatch):
    """A list that grows each time that one is taken."""
    taken, attach = [], short_cut._attach
    monkeypatch.setattr(short_cut, "_attach", lambda *x: taken.append(1) or attach(*x))
    return taken


@each_loss
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("last_factor", [1, -3])
def test_it_gives_torchs_gradients_whatever_happens_to_the_inputs(
    loss, reduction, dtype, last_factor, short_cuts
):
    trained, wide = sample(dtype), sample(torch.float64)
    value = loss(functional, *trained, CLASSES, reduction=reduction)
    expected = loss(reference, *wide, CLASSES, reduction=reduction)
    assert short_cuts
    assert_close(value, expected.to(dtype))
    for tensor in trained:
        tensor.detach().sigmoid_()
    for factor, retains in ((1, True), (0.25, True), (last_factor, False)):
        found = gradients(factor * value, trained, retain_graph=retains)
        wanted = gradients(factor * expected, wide, retain_graph=True)
        assert_close(found, wanted, check_dtype=False, rtol=1e-5, atol=1e-5)
        found[0].zero_()
    with pytest.raises(RuntimeError, match="a second time"):
        value.backward()


@each_loss
def test_second_derivatives(loss):
    wide = sample(torch.float64)
    results = []
    for module in (functional, reference):
        value = loss(module, *wide, CLASSES)
        (slope,) = torch.autograd.grad(value, wide[0], create_graph=True)
        results.append(gradients(value * slope.square().sum(), wide))
    assert_close(*results)
    value = loss(functional, *wide, CLASSES)
    wide[0].data.neg_()
    with pytest.raises(pyrift.InvalidArgumentError, match="changed since the forward pass"):
        gradients(value, wide, create_graph=True)


def test_autocast_in_the_backward_pass_is_not_taken_for_a_change_to_the_input():
    trained = sample()
    value = head(functional, *trained, CLASSES)
    expected = gradients(value, trained, retain_graph=True)
    with torch.autocast("cpu"):
        assert_close(gradients(value, trained, create_graph=True), expected)


@each_loss
def test_a_loss_that_is_kept_holds_no_tensor_after_its_backward_pass(loss):
    x, weight, bias = sample()
    hidden = 2 * x
    value, alive = loss(functional, hidden, weight, bias, CLASSES), weakref.ref(hidden)
    del hidden
    value.backward()
    assert alive() is None


@each_loss
def test_odd_inputs_take_the_general_path(loss, short_cuts):
    x, weight, bias = sample()
    expected = loss(functional, x, weight, bias, CLASSES)
    memory = torch.frombuffer(bytearray(x.nbytes + 1), dtype=x.dtype, offset=1)
    unaligned = memory.view(6, 5).copy_(x)
    for odd in (unaligned, torch.stack([x, x], -1)[..., 0]):
        value = loss(functional, odd, weight, bias, CLASSES)
        assert len(short_cuts) == 1
        assert_close(
            (value, gradients(value, x)), (expected, gradients(expected, x, retain_graph=True))
        )
    shrunk = x.detach().clone().requires_grad_()
    shrunk.untyped_storage().resize_(8)
    for words, refused in {"no memory": shrunk, "negated": torch._neg_view(x)}.items():
        with pytest.raises(pyrift.InvalidArgumentError, match=words):
            loss(functional, refused, weight, bias, CLASSES)


@each_loss
def test_the_stand_ins_for_private_interfaces_give_the_same(loss, monkeypatch):
    trained = sample()
    expected = gradients(loss(functional, *trained, CLASSES), trained)
    monkeypatch.setattr(torch_private, "_function_base", None)
    monkeypatch.setattr(short_cut, "_attach", torch_private.quick_apply(autograd.Fused))
    for name in ("keeps_graph", "saved_tensor_hooks"):
        monkeypatch.setattr(autograd, name, lambda: True)
        assert_close(gradients(loss(functional, *trained, CLASSES), trained), expected)


@each_loss
def test_a_change_to_the_input_under_hooks_leaves_its_gradient_alone(loss):
    trained = sample()
    expected = gradients(loss(functional, *trained, CLASSES) / 4, trained)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        value, second = (loss(functional, *trained, CLASSES) / 4 for _ in range(2))
    assert_close(gradients(second, trained, create_graph=True), expected)
    trained[0].detach().sigmoid_()
    assert_close(gradients(value, trained), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_pairs_give_what_the_general_path_does(short_cuts, reduction, dtype):
    a = sample(dtype)[0]
    b, similar = ramp(a).requires_grad_(), (CLASSES > 1).to(dtype)
    for loss in (
        lambda x: functional.gaussian_kl(a, x, reduction=reduction),
        lambda x: functional.contrastive(a, x, similar, margin=3, reduction=reduction),
    ):
        short_cuts.clear()
        values = loss(b), loss(b.T.contiguous().T)
        assert len(short_cuts) == 1
        assert_close(*((value, gradients(value / 3, (a, b))) for value in values))
