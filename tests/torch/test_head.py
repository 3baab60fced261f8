"""The fused head against torch's linear layer and loss in float64."""

import inspect

import pytest
import torch
from torch.nn import functional as reference
from torch.testing import assert_close

import pyrift
from pyrift._losses import head, torch_products
from pyrift.torch import functional
from pyrift.torch._losses import short_cut

_no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, _no_gpu])])
def place(request, monkeypatch):
    """Also makes chunks of 16 rows, and tiles of 64 classes."""
    for name in ("CPU_SIZES", "GPU_SIZES"):
        monkeypatch.setattr(head, name, head.Sizes(1, 16, 16, 1, 8))
    monkeypatch.setattr(short_cut, "_LEAST_CHUNKED_ON_GPU", 0)
    torch.manual_seed(0)
    return request.param


def sample(place, leading=(3, 15), classes=150, width=6, dtype=torch.float32):
    """The input, weight and bias, and a target with a third of its rows ignored."""
    shapes = (*leading, width), (classes, width), (classes,)
    trained = [torch.randn(shape, device=place).to(dtype).requires_grad_() for shape in shapes]
    target = torch.randint(classes, leading, device=place)
    target.view(-1)[1::3] = -100
    return trained, target


def logits_of(trained, softcap=None):
    logits = reference.linear(*(tensor.double() for tensor in trained))
    return logits if softcap is None else softcap * (logits / softcap).tanh()


def theirs(trained, target, softcap=None, z_loss=0, weight=None, reduction="mean", **options):
    logits = logits_of(trained, softcap)
    rows, classes = logits.reshape(-1, logits.shape[-1]), target.reshape(-1)
    weights = rows.new_ones(rows.shape[1]) if weight is None else weight.double()
    terms = reference.cross_entropy(rows, classes, weights, reduction="none", **options)
    terms = terms + z_loss * rows.logsumexp(1).square() * (classes != -100)
    if reduction == "none":
        return terms.view(target.shape)
    return terms.sum() / (weights[classes[classes != -100]].sum() if reduction == "mean" else 1)


def ours(trained, target, **options):
    input, weight, bias = trained
    return functional.linear_cross_entropy(input, weight, target, linear_bias=bias, **options)


def assert_same_gradients(value, expected, trained, tolerance=1e-5):
    trained = [tensor for tensor in trained if tensor.requires_grad]
    pairs = (torch.autograd.grad(x, trained, retain_graph=True) for x in (value, expected))
    for own, other in zip(*pairs, strict=True):
        assert_close(own, other, rtol=tolerance, atol=tolerance * float(other.abs().max()))


def count_products(monkeypatch):
    """A list that collects the number of terms in each product."""
    counts, multiply = [], torch_products.TorchProducts.multiply

    def counted(self, a, b, out, *, adds):
        counts.append(a.numel() * b.shape[1])
        multiply(self, a, b, out, adds=adds)

    monkeypatch.setattr(torch_products.TorchProducts, "multiply", counted)
    return counts


@pytest.mark.skipif(not hasattr(reference, "linear_cross_entropy"), reason="torch before 2.13")
def test_the_signature_and_the_odd_forms_are_torchs(place):
    def parameters(module):
        signature = inspect.signature(module.linear_cross_entropy)
        return [(p.name, p.default, p.kind) for p in signature.parameters.values()]

    assert parameters(functional)[:-3] == parameters(reference)
    with torch.device(place):
        x, w, stack = (torch.randn(s, requires_grad=True) for s in [(20, 4), (7, 4), (7, 3, 4)])
        soft, weights = torch.rand(20, 7), torch.rand(7)
        cases = [
            ((x[0], w, torch.tensor(2)), {}),
            ((x, w, soft), {"weight": weights, "label_smoothing": 0.1}),
            ((x, w, soft.clone().requires_grad_()), {}),
            ((x, stack, torch.randint(7, (20, 3))), {"linear_bias": torch.randn(7, 3)}),
            ((x, w, torch.randint(7, (20,))), {"ignore_index": 2}),
        ]
    for tensors, options in cases:
        for reduction in ("mean", "none"):
            value, expected = (
                module.linear_cross_entropy(*tensors, **options, reduction=reduction)
                for module in (functional, reference)
            )
            assert_close(value, expected)
            assert_same_gradients(value.square().sum(), expected.square().sum(), tensors)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("adjusted", [False, True])
@pytest.mark.parametrize("frozen", [(), (0,), (1, 2)], ids=str)
def test_any_upstream_gradient(place, reduction, adjusted, frozen):
    trained, target = sample(place)
    for index in frozen:
        trained[index].requires_grad_(False)
    options = {"reduction": reduction}
    if adjusted:
        weight = torch.rand(150, device=place)
        options |= {"softcap": 3.0, "z_loss": 0.01, "label_smoothing": 0.1, "weight": weight}
    value, expected = ours(trained, target, **options), theirs(trained, target, **options)
    assert_close(value, expected.float())
    for use in (torch.sum, lambda value: (value.square() / -7).sum(), torch.sum):
        assert_same_gradients(use(value), use(expected), trained)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_log_probs_and_entropy(place, softcap):
    trained, target = sample(place)
    input, weight, bias = trained
    options = {"linear_bias": bias, "temperature": 0.7, "softcap": softcap}
    logs, kept = (logits_of(trained, softcap) / 0.7).log_softmax(-1), target != -100
    expected = logs.gather(-1, (target * kept)[..., None])[..., 0], -(logs.exp() * logs).sum(-1)
    expected = [term * kept for term in expected]
    pair = functional.linear_log_probs(input, weight, target, **options, entropy=True)
    assert_close(pair, [term.float() for term in expected])
    assert_close(functional.linear_log_probs(input, weight, target, **options), pair[0])
    a, b = torch.randn(2, *target.shape, device=place)
    for use in (lambda x, y: a * x, lambda x, y: b * y, lambda x, y: a * x.exp() + b * y):
        assert_same_gradients(use(*pair).sum(), use(*expected).sum(), trained)


def test_second_derivatives(place):
    trained, target = sample(place, (4,), 3, 2, torch.float64)
    options = {"softcap": 2.0, "z_loss": 0.1, "weight": torch.rand(3, device=place)}
    frozen = trained[0].detach().clone()
    for function in (
        lambda *x: ours(x, target, **options) ** 2,
        lambda *x: ours((frozen, *x[1:]), target, **options, reduction="none"),
        lambda *x: ours((frozen, *x[1:]), target, reduction="sum"),
        lambda x, w, _: functional.linear_log_probs(x, w, target, temperature=2, entropy=True),
    ):
        assert torch.autograd.gradgradcheck(function, trained)
        values = function(*trained)
        total = sum(value.sum() for value in values) if type(values) is tuple else values.sum()
        differentiable, plain = (
            torch.autograd.grad(total, trained[1], create_graph=creates, retain_graph=True)
            for creates in (True, False)
        )
        assert_close(differentiable, plain)


@pytest.mark.parametrize("creates", [False, True])
@pytest.mark.parametrize("index_type", [torch.int64, torch.int32], ids=str)
def test_a_nan_in_an_ignored_row_reaches_no_gradient(place, creates, index_type):
    (input, weight, _), target = sample(place)
    spoiled = input.masked_fill((target == -100)[..., None], torch.nan)
    for loss in (
        lambda x, y: functional.linear_cross_entropy(x, weight, y, z_loss=0.1),
        lambda x, y: sum(functional.linear_log_probs(x, weight, y, entropy=True)).sum(),
        lambda x, y: functional.cross_entropy(x.mT, y.clamp(max=5)) * weight[0, 0],
    ):
        value = loss(spoiled, target.to(index_type))
        found = torch.autograd.grad(value, (spoiled, weight), create_graph=creates)
        assert_close(found, torch.autograd.grad(loss(input, target), (input, weight)))


def test_terms_may_be_changed_in_place(place):
    trained, target = sample(place)
    value = ours(trained, target, reduction="none")
    value *= 3
    assert_same_gradients(value.sum(), 3 * theirs(trained, target, reduction="sum"), trained)
    _, entropy = functional.linear_log_probs(*trained[:2], target, entropy=True)
    (expected,) = torch.autograd.grad(entropy[:, 4:].sum(), trained[1], retain_graph=True)
    entropy[:, :4] = 0
    assert_close(torch.autograd.grad(entropy.sum(), trained[1])[0], expected)


def test_only_the_products_that_are_needed(place, monkeypatch):
    (input, weight, _), target = sample(place)
    counts, one = count_products(monkeypatch), int((target != -100).sum()) * weight.numel()
    (functional.linear_cross_entropy(input, weight, target, reduction="sum") / 7).backward()
    assert sum(counts) == 3 * one
    functional.linear_cross_entropy(input, weight.detach(), target).backward()
    assert sum(counts) == 5 * one
    with torch.no_grad():
        functional.linear_cross_entropy(input, weight, target)
    assert sum(counts) == 6 * one


def test_tied_weights_and_a_batch_with_no_labels(place):
    (_, weight, bias), target = sample(place)
    trained = weight[target.abs()].tanh(), weight, bias
    assert_same_gradients(ours(trained, target), theirs(trained, target), [weight])
    (ours(trained, target * 0 - 100, reduction="sum") / 0).backward()
    assert not weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("rows", [15, 3000])
@pytest.mark.parametrize("multiplies_narrow", [False, True])
def test_sixteen_bits(place, monkeypatch, dtype, autocast, rows, multiplies_narrow):
    """A 16-bit sum of this many chunks would stray, and an unscaled float16 gradient underflow."""
    narrow = {"bfloat16", "float16"} if multiplies_narrow else set()
    monkeypatch.setattr(torch_products, "_QUICK_ON_CPU", narrow)
    trained, target = sample(place, (rows,), 130, dtype=dtype)
    trained = [(x / 4).detach().to(torch.float32 if autocast else dtype) for x in trained]
    trained[0] += 1
    trained = [tensor.requires_grad_() for tensor in trained]
    target[:] = 3
    with torch.autocast(place, dtype, enabled=autocast):
        value, again = ours(trained, target), ours(trained, target)
    expected, tolerance = theirs(trained, target), torch.finfo(dtype).eps
    assert_close(value, expected.to(trained[0].dtype), rtol=tolerance, atol=0)
    assert_same_gradients(1024 * value, 1024 * expected, trained, tolerance)
    assert_same_gradients(value, again, trained, 0)


@pytest.mark.parametrize("threads", [1, 2])
def test_products_taken_as_convolutions(place, monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    settings = {"_PREFERS_ONEDNN": True, "_LEAST_SIDE": 1, "LEAST_CONVOLVED_TERMS": 1}
    for name, value in settings.items():
        monkeypatch.setattr(torch_products, name, value)
    trained, target = sample(place, width=40)
    for weight in (trained[1], trained[1].T.contiguous().T):
        tensors = trained[0], weight, trained[2]
        assert_same_gradients(ours(tensors, target), theirs(tensors, target), trained)


def test_refusals(place):
    (input, weight, _), target = sample(place)
    soft = torch.rand(3, 15, 150, device=place)
    for words, call in {
        "ignore_index": lambda: functional.linear_cross_entropy(
            input, weight, soft, ignore_index=1
        ),
        "integer class": lambda: functional.linear_log_probs(input, weight, soft),
        "temperature is 0": lambda: functional.linear_log_probs(
            input, weight, target, temperature=0
        ),
        "weight has shape": lambda: functional.linear_cross_entropy(input, weight.T, target),
        "real numbers": lambda: functional.linear_cross_entropy(input * 1j, weight * 1j, target),
    }.items():
        with pytest.raises(pyrift.InvalidArgumentError, match=words):
            call()
