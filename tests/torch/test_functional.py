"""pyrift.torch.functional against torch, on the CPU and on a GPU if there is one."""

import inspect
import sys

import pytest
import torch
from torch.nn import functional as reference
from torch.testing import assert_close

import pyrift
from pyrift.torch import functional
from tests.support import builds

SHARED = ["cross_entropy", "binary_cross_entropy_with_logits", "mse_loss", "l1_loss", "huber_loss"]
each_shared = pytest.mark.parametrize("name", SHARED)
_no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, _no_gpu])])
def place(request):
    torch.manual_seed(0)
    return request.param


def inputs_for(name, place, shape=(6, 5), dtype=torch.float32):
    first = torch.randn(shape, dtype=dtype, device=place, requires_grad=True)
    if name == "cross_entropy":
        return first, torch.randint(shape[1], (shape[0], *shape[2:]), device=place)
    return first, torch.rand_like(first)


def assert_same(name, first, *arguments, use=lambda value: value.sum(), **options):
    def outcome(module):
        value = getattr(module, name)(first, *arguments, **options)
        tensors = (first, *arguments, *options.values())
        trained = [tensor for tensor in tensors if getattr(tensor, "requires_grad", False)]
        return value, torch.autograd.grad(use(value), trained)

    before = first.detach().clone()
    assert_close(outcome(functional), outcome(reference))
    assert torch.equal(first, before)


def test_torchs_own_samples():
    lines = builds.run(sys.executable, "-m", "tests.torch.loss_samples").splitlines()
    counts = dict(line.split() for line in lines[-len(SHARED) :])
    assert all(int(counts[name]) >= 20 for name in SHARED)


@each_shared
def test_signatures_are_torchs(name):
    def parameters(module):
        signature = inspect.signature(getattr(module, name))
        return [(p.name, p.default, p.kind) for p in signature.parameters.values()]

    added = [("wait", True, inspect.Parameter.KEYWORD_ONLY)] if name == "cross_entropy" else []
    assert parameters(functional) == parameters(reference) + added


@each_shared
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(6, 5), (3, 1001), (2, 5, 3, 4)], ids=str)
def test_any_upstream_gradient(place, name, reduction, shape):
    first, target = inputs_for(name, place, shape, torch.float64)
    for use in (lambda value: value.sum(), lambda value: -3 * value.square().sum()):
        assert_same(name, first, target, reduction=reduction, use=use)
    assert_same(name, first.float(), target if name == SHARED[0] else target.float())


@each_shared
def test_weights_and_trained_targets(place, name):
    first, target = inputs_for(name, place)
    weight = torch.rand(5 if name in SHARED[:2] else (6, 5), device=place)
    for reduction in ("mean", "sum", "none"):
        assert_same(name, first, target, weight=weight, reduction=reduction)
    assert_same(name, first, torch.rand_like(first).requires_grad_())
    if name not in SHARED[:2]:
        assert_same(name, first, target, weight=weight.requires_grad_())


@pytest.mark.parametrize("shape", [(), (1,), (5,), (6, 1), (6, 5)], ids=str)
def test_pos_weight_broadcasts(place, shape):
    first, target = inputs_for(SHARED[1], place)
    assert_same(SHARED[1], first, target, pos_weight=torch.rand(shape, device=place))


@each_shared
def test_second_derivatives_and_a_second_backward(place, name):
    for shape in ((4, 3), (2, 3, 2)):
        first, target = inputs_for(name, place, shape, torch.float64)
        loss = getattr(functional, name)
        assert torch.autograd.gradgradcheck(lambda x: loss(x, target) ** 2, first)  # noqa: B023
    value = loss(first, target)
    value.backward(retain_graph=True)
    once = first.grad.clone()
    first.grad.zero_()
    value.backward()
    assert_close(first.grad, once)


@each_shared
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_and_loss_scaling(place, name, dtype):
    first, target = inputs_for(name, place, (300, 400), dtype)
    wide = first.detach().float().requires_grad_()
    expected = getattr(reference, name)(wide, target if name == SHARED[0] else target.float())
    assert_close(getattr(functional, name)(first, target), expected.to(dtype))
    with torch.autocast(place, dtype):
        value = getattr(functional, name)(first, target)
    assert_close(value, expected)
    (2**16 * (value + expected)).backward()
    assert_close(first.grad, wide.grad.to(dtype))


@pytest.mark.parametrize("name", SHARED[1:])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("transposed", [False, True])
def test_float32_targets_are_not_rounded(place, name, dtype, transposed):
    first, _ = inputs_for(name, place, (30, 40), dtype)
    first = first.T if transposed else first
    wide = first.detach().float().requires_grad_()
    target = wide.detach() + 1e-4  # which both 16-bit types round away
    value, expected = (
        getattr(functional, name)(first, target),
        getattr(reference, name)(wide, target),
    )
    assert_close(value, expected, rtol=1e-5, atol=0)
    gradients = torch.autograd.grad(2**10 * (value + expected), (first, wide))
    assert_close(gradients[0], gradients[1].to(dtype))


@pytest.mark.parametrize("name", SHARED[1:])
def test_float16_weights_neither_overflow_nor_underflow(place, name):
    first, target = inputs_for(name, place, (500, 400), torch.float16)
    weight, wide = torch.rand_like(target), first.detach().float().requires_grad_()
    value = getattr(functional, name)(first, target, weight=weight)
    expected = getattr(reference, name)(wide, target.float(), weight=weight.float())
    assert_close(value, expected.half())
    gradients = torch.autograd.grad(2**10 * (value + expected), (first, wide))
    assert_close(gradients[0], gradients[1].half(), rtol=1e-3, atol=2e-7)


@pytest.mark.parametrize("name", ["gaussian_kl", "info_nce"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_pair_of_two_types_keeps_the_precision_of_each(place, name, dtype):
    a, b = (
        torch.randn(9, 5, dtype=t, device=place, requires_grad=True) for t in (dtype, torch.float32)
    )
    loss, wider = getattr(functional, name), torch.promote_types(dtype, torch.float32)
    for pair in ((a, b), (b, a)):
        value, expected = loss(*pair), loss(*(tensor.to(wider) for tensor in pair))
        assert_close(value, expected)
        assert_close(torch.autograd.grad(value, pair), torch.autograd.grad(expected, pair))


@each_shared
def test_a_hook_sees_a_differentiable_gradient_once(place, name):
    first, target = inputs_for(name, place)
    first.register_hook(lambda gradient: 2 * gradient)
    ours, theirs = (
        torch.autograd.grad(getattr(module, name)(first, target), first, create_graph=True)
        for module in (functional, reference)
    )
    assert_close(ours, theirs)


def test_losses_that_torch_lacks(place):
    a, b, c = (
        torch.randn(4, 3, dtype=torch.float64, device=place, requires_grad=True) for _ in range(3)
    )
    similar = torch.tensor([True, False, False, True], device=place)
    for function in (
        lambda a, b, c: functional.contrastive(a, b, similar, margin=4),
        lambda a, b, c: functional.contrastive(a, b, similar, margin=4, reduction="none"),
        lambda a, b, c: functional.gaussian_kl(a, b),
        lambda a, b, c: functional.gaussian_kl(a.detach().new_ones(4, 3), b, reduction="none"),
        lambda a, b, c: 2 * functional.info_nce(a, b, temperature=0.5),
        functional.reparameterize,
    ):
        assert torch.autograd.gradcheck(function, (a, b, c))
        with pytest.raises(pyrift.InvalidArgumentError, match="second derivative"):
            torch.autograd.grad(function(a, b, c).sum(), b, create_graph=True)
    with pytest.raises(pyrift.InvalidArgumentError, match="temperature"):
        functional.info_nce(a, b, temperature=c[0, 0])


@each_shared
@pytest.mark.parametrize("trained", [False, True])
def test_what_is_not_supported_is_not_dropped(name, trained):
    first, target = inputs_for(name, "cpu")
    loss, forward_ad = getattr(functional, name), torch.autograd.forward_ad
    first.requires_grad_(trained)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        loss(forward_ad.make_dual(first, torch.ones_like(first)), target)
    with pytest.raises(RuntimeError):
        torch.func.grad(loss)(first, target)


def test_refusals_and_edges(place):
    first, target = inputs_for("cross_entropy", place)
    with pytest.raises(pyrift.InvalidArgumentError, match="targets is 5"):
        functional.cross_entropy(first, target * 0 + 5)
    with pytest.raises(pyrift.InvalidArgumentError, match="nothing is broadcast"):
        functional.mse_loss(first[:, :1], first[:, 0].detach())
    with pytest.raises(pyrift.InvalidArgumentError, match="reduction"):
        functional.mse_loss(first, first.detach(), reduction="batchmean")
    with pytest.raises(pyrift.InvalidArgumentError, match="ignore_index"):
        functional.cross_entropy(first, first.detach().softmax(1), ignore_index=0)
    value = functional.cross_entropy(first, target * 0 - 100)
    assert value == 0
    assert not torch.autograd.grad(value, first)[0].any()
    huge = torch.full_like(first, 1e38)
    assert functional.l1_loss(first, huge, reduction="sum") == torch.inf


@each_shared
def test_under_torch_compile(name):
    first, target = inputs_for(name, "cpu")
    loss = getattr(functional, name)
    value = torch.compile(lambda x: loss(2 * x, target) + 1, backend="aot_eager")(first)
    expected = getattr(reference, name)(2 * first, target) + 1
    assert_close(value, expected)
    assert_close(torch.autograd.grad(value, first), torch.autograd.grad(expected, first))


def test_autograd_notices_logits_that_were_overwritten():
    logits = torch.ones(2, 3, requires_grad=True).exp()
    pyrift.losses.cross_entropy(logits, torch.tensor([0, 1]), out=logits)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logits.sum().backward()


def test_pyrift_alone_does_not_import_torch():
    script = "import pyrift, sys; pyrift.losses.mse([1.], [2.]); print('torch' in sys.modules)"
    assert builds.run(sys.executable, "-c", script) == "False\n"
