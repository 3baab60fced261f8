"""Every loss under torch's tracers, and when its inputs change before the backward pass."""

import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as reference
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pyrift
from pyrift.torch import functional

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated", "ignore:.*performance drop"
)

# Each takes two matrices of 4 by 4, and 4 classes.
LOSSES = {
    "cross_entropy": lambda x, y, c: functional.cross_entropy(x, c, label_smoothing=0.1),
    "cross_entropy, none": lambda x, y, c: functional.cross_entropy(x, c, reduction="none"),
    "probabilities": lambda x, y, c: functional.cross_entropy(x, y.detach()),
    "binary": lambda x, y, c: functional.binary_cross_entropy_with_logits(x, y.detach()),
    "mse": lambda x, y, c: functional.mse_loss(x, y.detach()),
    "l1, none": lambda x, y, c: functional.l1_loss(x, y.detach(), reduction="none"),
    "huber": lambda x, y, c: functional.huber_loss(x, y.detach(), "sum", 0.5, y.detach().exp()),
    "contrastive": lambda x, y, c: functional.contrastive(x, y, c > 0, margin=5),
    "info_nce": lambda x, y, c: functional.info_nce(x, y, temperature=torch.tensor(0.5)),
    "gaussian_kl": lambda x, y, c: functional.gaussian_kl(x, y),
    "reparameterize": lambda x, y, c: functional.reparameterize(y, x, y),
    "head": lambda x, y, c: functional.linear_cross_entropy(x, y, c, softcap=3.0),
    "head, none": lambda x, y, c: functional.linear_cross_entropy(x, y, c, reduction="none"),
    "log_probs": lambda x, y, c: sum(functional.linear_log_probs(x, y, c, entropy=True)),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


def sample(seed, dtype=torch.float32, trained=True):
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.rand(4, 4, generator=generator).to(dtype).requires_grad_(trained) for _ in "xy")
    return x, y, torch.tensor([seed, -100, 3, 0])


def gradients(value, tensors, **options):
    upstream = torch.linspace(0.25, 2, value.numel(), dtype=value.dtype).view(value.shape)
    return torch.autograd.grad(value, tensors, upstream, materialize_grads=True, **options)


def outcome(loss, x, y, classes):
    value = loss(x, y, classes)
    return value, gradients(value, (x, y))


class Module(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x, y, classes):
        return self.loss(x, y, classes)


TRACERS = {
    "compile": lambda loss, _: torch.compile(loss, fullgraph=True, backend="aot_eager"),
    "make_fx": lambda loss, example: make_fx(loss)(*example),
    "make_fx, symbolic": lambda loss, example: make_fx(loss, tracing_mode="symbolic")(*example),
    "export": lambda loss, example: torch.export.export(Module(loss), example).module(),
    "jit": lambda loss, example: torch.jit.trace(loss, example),
}


@each_loss
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_loss_follows_its_inputs(loss, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("needs torch.jit.trace, which later versions of torch lack")
    traced = TRACERS[tracer](loss, sample(1, trained=tracer != "export"))
    x, y, classes = sample(2)
    value = loss(x, y, classes)
    # A target is passed as a constant, since later versions of make_fx leave out its `detach`.
    is_target = torch.autograd.grad(value.sum(), y, retain_graph=True, allow_unused=True)[0] is None
    ours, trained = traced(x, y.detach() if is_target else y, classes), (x, y)
    assert_close((ours, gradients(ours, trained)), (value, gradients(value, trained)))


@each_loss
def test_a_traced_backward_pass_follows_its_inputs(loss):
    def step(*tensors):
        return outcome(lambda *x: checkpoint(loss, *x, use_reentrant=False), *tensors)

    assert_close(make_fx(step)(*sample(1))(*sample(2)), outcome(loss, *sample(2)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_inductor_gets_the_shapes_and_types_that_it_was_promised(dtype):
    tensors = sample(1, dtype)
    for loss in LOSSES.values():
        graph = make_fx(lambda *x, loss=loss: outcome(loss, *x), tracing_mode="fake")(*tensors)
        interpreter = torch.fx.Interpreter(graph, garbage_collect_values=False)
        interpreter.run(*tensors)
        nodes = [node for node in graph.graph.nodes if "pyrift" in str(node.target)]
        assert nodes
        for node in nodes:
            for real, fake in zip(interpreter.env[node], node.meta["val"], strict=True):
                assert (real.shape, real.dtype) == (fake.shape, fake.dtype)
                assert real.stride() == fake.stride()


@each_loss
@pytest.mark.parametrize("traced", [False, True])
def test_torch_func_is_right_or_refused(loss, traced):
    x, y, classes = sample(1, trained=False)
    loss = make_fx(loss)(x, y, classes) if traced else loss
    batch = torch.stack([x, 2 * x])

    def total(x):
        return loss(x, y, classes).sum()

    leaf = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(total(leaf), leaf)
    for transform, expected in (
        (lambda: torch.vmap(total)(batch), torch.stack(list(map(total, batch)))),
        (lambda: torch.func.grad(total)(x), slope),
        (lambda: torch.func.jvp(total, (x,), (y,))[1], (slope * y).sum()),
    ):
        try:
            result = transform()
        except (RuntimeError, pyrift.InvalidArgumentError):
            continue
        assert_close(result, expected)


@each_loss
def test_tensors_without_memory_are_never_read(loss):
    expected = loss(*sample(1))
    with FakeTensorMode():
        x, y, classes = torch.ones(5, 4), torch.ones(5, 4), torch.ones(5, dtype=torch.int64)
        assert loss(x[1:], y[1:], classes[1:]).shape == expected.shape
        with pytest.raises(pyrift.InvalidArgumentError, match="no memory"):
            pyrift.losses.mse(x[1:], y[1:])
        with pytest.raises(pyrift.InvalidArgumentError, match="no memory"):
            pyrift.losses.linear_cross_entropy(x[1:], y[1:], classes[1:])
    freed = torch.ones(5, 4)
    view = freed[1:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(pyrift.InvalidArgumentError, match="no memory"):
        loss(view, *sample(1)[1:])


@each_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("alias", [lambda x: x.data, torch.Tensor.detach], ids=["data", "detach"])
def test_a_change_to_the_input_leaves_its_gradient_alone(loss, dtype, alias):
    x, y, classes = sample(1, dtype)
    expected = gradients(loss(x, y, classes), x)
    value = loss(x, y, classes)
    alias(x).sigmoid_()
    for retains in (True, True, False):
        found = gradients(value, x, retain_graph=retains)
        assert_close(found, expected, rtol=0, atol=0)
        found[0].zero_()
    with pytest.raises(RuntimeError, match="a second time"):
        gradients(value, x)


@each_loss
def test_a_default_device_is_not_taken_for_a_tracer(loss):
    x, y, classes = sample(1)
    expected = gradients(loss(x, y, classes), x)
    with torch.device("cpu"):
        value = loss(x, y, classes)
        traced = make_fx(loss, pre_dispatch=True)(x, y, classes)
    x.detach().sigmoid_()
    assert_close(gradients(value, x), expected)
    assert_close(traced(*sample(2)), loss(*sample(2)))


def test_a_second_derivative_refuses_an_input_that_has_changed():
    x, _, classes = sample(1)
    value = functional.cross_entropy(x, classes)
    x.data.sigmoid_()
    with pytest.raises(pyrift.InvalidArgumentError, match="changed since the forward pass"):
        torch.autograd.grad(value, x, create_graph=True)


def test_third_derivatives():
    x, _, classes = sample(1, torch.float64)
    results = []
    for module in (functional, reference):
        value = module.cross_entropy(x, classes)
        for _ in range(3):
            value = value * torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
        results.append(value)
    assert_close(*results)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_ignored_rows_have_no_gradient_whatever_their_upstream(reduction):
    x, _, classes = sample(1)
    classes = classes if reduction == "none" else classes * 0 - 100
    values = (m.cross_entropy(x, classes, reduction=reduction) for m in (functional, reference))
    assert_close(*(torch.autograd.grad(value.sqrt().sum(), x) for value in values))


def test_the_gradient_is_saved_as_torch_saves_tensors():
    x, _, classes = sample(1)
    saved = []

    def pack(tensor):
        saved.append((tensor.data_ptr(), weakref.ref(tensor)))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        value = functional.cross_entropy(x + 0, classes.clone())
    assert all(tensor() is None for _, tensor in saved)  # so hooks can offload all of it
    (value / 3).backward()
    assert x.grad.data_ptr() == saved[0][0]  # and it is never copied


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 3.0])])
def test_complex_input_is_left_to_torch(reduction, weight):
    z = torch.tensor([3 + 4j, 1j], requires_grad=True)
    for pair in ((z, torch.zeros(2)), (z, z.detach().conj()), (z.real, z.detach() * 2j)):
        ours, theirs = (
            module.l1_loss(*pair, reduction=reduction, weight=weight)
            for module in (functional, reference)
        )
        assert_close((ours, gradients(ours, z)), (theirs, gradients(theirs, z)))


@each_loss
def test_other_losses_refuse_complex_input(loss):
    x, y, classes = sample(1)
    if loss is LOSSES["l1, none"]:
        assert loss(torch.full((4, 4), 3 + 4j), 0 * y, classes).unique().tolist() == [5]
        return
    with pytest.raises((pyrift.InvalidArgumentError, RuntimeError)):
        loss(x * 1j, y, classes)


@each_loss
def test_the_stand_ins_for_private_interfaces_give_the_same(loss, monkeypatch):
    expected = outcome(loss, *sample(1))
    for name in ("autograd.keeps_graph", "operations.is_dispatch_intercepted"):
        monkeypatch.setattr(f"pyrift.torch._losses.{name}", lambda: True)
        assert_close(outcome(loss, *sample(1)), expected)
