"""pyrift.torch.functional with wait=False, and inside CUDA graphs."""

import contextlib
import math

import pytest
import torch
from torch.nn import functional as reference
from torch.testing import assert_close

import pyrift.torch
from pyrift._losses import head, head_arrays, torch_products
from pyrift.torch import functional
from pyrift.torch._losses import short_cut
from pyrift.torch._losses.backward import rescale

ROWS, CLASSES, WIDTH = 45, 150, 8


def weights_like(x):
    return torch.linspace(0.5, 2, CLASSES, device=x.device, dtype=x.dtype)


# Each takes inputs, a weight and classes. Ours also take `wait`.
WITH_LABELS = {
    "cross_entropy": (
        lambda x, w, y, **wait: functional.cross_entropy(x @ w.T, y, **wait),
        lambda x, w, y: reference.cross_entropy(x @ w.T, y),
    ),
    "cross_entropy, weighted": (
        lambda x, w, y, **wait: functional.cross_entropy(x @ w.T, y, weights_like(x), **wait),
        lambda x, w, y: reference.cross_entropy(x @ w.T, y, weights_like(x)),
    ),
    "cross_entropy, terms": (
        lambda x, w, y, **wait: functional.cross_entropy(x @ w.T, y, reduction="none", **wait),
        lambda x, w, y: reference.cross_entropy(x @ w.T, y, reduction="none"),
    ),
    "head": (
        functional.linear_cross_entropy,
        lambda x, w, y: reference.cross_entropy(x @ w.T, y),
    ),
    "head, weighted": (
        lambda x, w, y, **wait: functional.linear_cross_entropy(
            x, w, y, weight=weights_like(x), linear_bias=weights_like(x), **wait
        ),
        lambda x, w, y: reference.cross_entropy(x @ w.T + weights_like(x), y, weights_like(x)),
    ),
    "log_probs": (
        functional.linear_log_probs,
        lambda x, w, y: -reference.cross_entropy(x @ w.T, y, reduction="none"),
    ),
}
WITHOUT_LABELS = {
    "mse": lambda x, w, y: functional.mse_loss(x, w[:ROWS].detach()) * w.sum(),
    "large huber": lambda x, w, y: (
        functional.huber_loss(x.repeat(12_000, 1), torch.zeros_like(x).repeat(12_000, 1)) * w.sum()
    ),
    "info_nce": lambda x, w, y: functional.info_nce(x, w[:ROWS]),
    "gaussian_kl": lambda x, w, y: functional.gaussian_kl(x, w[:ROWS]),
    "reparameterize": lambda x, w, y: functional.reparameterize(x, w[:ROWS], x.detach()),
}
each_with_labels = pytest.mark.parametrize("name", WITH_LABELS)


@pytest.fixture(autouse=True)
def heads_as_on_a_gpu(monkeypatch):
    """Several chunks and tiles, and no short cut for the CPU's knowing which rows are ignored."""
    for name in ("CPU_SIZES", "GPU_SIZES"):
        monkeypatch.setattr(head, name, head.Sizes(1, 16, 16, 1, 8))
    monkeypatch.setattr(short_cut, "_LEAST_CHUNKED_ON_GPU", 0)
    monkeypatch.setattr(head_arrays, "HOST", None)


def sample(place, seed=0, ignored_every=3):
    torch.manual_seed(seed)
    x, w = (torch.randn(rows, WIDTH).to(place).requires_grad_() for rows in (ROWS, CLASSES))
    classes = torch.randint(CLASSES, (ROWS,))
    classes[1::ignored_every] = -100
    return x, w, classes.to(place)


def outcome(loss, x, w, y, **options):
    value = loss(x, w, y, **options)
    return value.detach(), *torch.autograd.grad(value.sum() / 3, (x, w))


def assert_matches(ours, loss, x, w, y, tolerance=1e-5):
    for own, other in zip(ours, outcome(loss, x.double(), w.double(), y), strict=True):
        assert_close(own.double(), other, rtol=tolerance, atol=tolerance * other.abs().max().item())


@contextlib.contextmanager
def torch_forbids_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(work):
    """A graph of `work`, and the tensors that each replay fills."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        results = work()
    return graph, results


def refill(tensors, others):
    for tensor, other in zip(tensors, others, strict=True):
        tensor.detach().copy_(other.detach())


@each_with_labels
def test_results_match_torchs(place, name):
    (ours, theirs), tensors = WITH_LABELS[name], sample(place)
    assert_matches(outcome(ours, *tensors, wait=False), theirs, *tensors)


@each_with_labels
def test_a_bad_class_skips_the_step(place, name):
    x, w, y = sample(place)
    y[40] = CLASSES
    optimizer, before = pyrift.torch.SGD([w], lr=1), w.clone()
    loss = WITH_LABELS[name][0](x, w, y, wait=False).sum()
    loss.backward()
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert loss.isnan() and x.grad[40].isnan().all() and torch.equal(w, before)


def test_a_bad_similarity_gives_nan(place):
    x, w, _ = sample(place)
    assert functional.contrastive(x, w[:ROWS], x.new_full((ROWS,), 2), wait=False).isnan()


@pytest.mark.parametrize("name", ["head", "log_probs"])
def test_a_nan_in_an_ignored_row_reaches_nothing(place, name):
    x, w, y = sample(place)
    expected = outcome(WITH_LABELS[name][0], x, w, y, wait=False)
    x.detach()[y == -100] = math.nan
    assert_close(outcome(WITH_LABELS[name][0], x, w, y, wait=False), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_sixteen_bit_head_is_scaled_on_the_device(place, monkeypatch, dtype):
    monkeypatch.setattr(torch_products, "_QUICK_ON_CPU", {"float16", "bfloat16"})
    (ours, theirs), (x, w, y) = WITH_LABELS["head, weighted"], sample(place)
    with torch.autocast(place, dtype), torch_forbids_waits() if x.is_cuda else torch.enable_grad():
        result, of_nothing = (outcome(ours, x, w, t, wait=False) for t in (y, 0 * y - 100))
    assert_matches(result, theirs, x, w, y, 4 * torch.finfo(dtype).eps)
    assert not any(tensor.any() for tensor in of_nothing)


@pytest.mark.parametrize("name", ["cross_entropy", "head", "log_probs"])
def test_compiled_code_keeps_the_choice(name):
    x, w, y = sample("cpu")
    y[0] = CLASSES
    compiled = torch.compile(WITH_LABELS[name][0], fullgraph=True, backend="aot_eager")
    assert all(tensor.isnan().any() for tensor in outcome(compiled, x, w, y, wait=False))


def test_rescaling_takes_any_layout_and_type(place):
    gradient = torch.arange(6.0, device=place).view(2, 3).bfloat16().T
    expected = (gradient.float() / 3).bfloat16()
    factor = torch.tensor(1 / 3, dtype=torch.float64, device=place)
    assert torch.equal(rescale(gradient, factor), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*WITH_LABELS, *WITHOUT_LABELS])
def test_the_host_runs_ahead_of_the_gpu(gpu, name):
    loss = WITHOUT_LABELS.get(name) or WITH_LABELS[name][0]
    tensors, options = sample(gpu), {} if name in WITHOUT_LABELS else {"wait": False}
    outcome(loss, *tensors, **options)
    torch.cuda._sleep(400_000_000)  # torch does not see librift's waits, but this outlasts the call
    awake = torch.cuda.current_stream().record_event()
    with torch_forbids_waits():
        outcome(loss, *tensors, **options)
    assert not awake.query()
    torch.cuda.synchronize()


@pytest.mark.gpu
@each_with_labels
def test_replays_follow_the_labels_without_being_asked(gpu, name):
    (ours, theirs), tensors = WITH_LABELS[name], sample(gpu)
    graph, results = captured(lambda: outcome(ours, *tensors))
    tensors[2][40] = CLASSES
    graph.replay()
    assert all(tensor.isnan().any() for tensor in results)
    for seed in (2, 5):
        refill(tensors, sample(gpu, seed, ignored_every=seed))
        graph.replay()
        assert_matches(results, theirs, *tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITHOUT_LABELS)
def test_losses_without_labels_are_captured(gpu, name):
    loss, tensors = WITHOUT_LABELS[name], sample(gpu)
    graph, results = captured(lambda: outcome(loss, *tensors))
    refill(tensors, sample(gpu, seed=1))
    graph.replay()
    assert_close(results, outcome(loss, *tensors))


@pytest.mark.gpu
def test_a_small_head_is_captured_and_ignores_rows(gpu, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(functional, "evaluate", None)  # the general path
    (ours, theirs), (x, w, y) = WITH_LABELS["head"], sample(gpu)
    clean = x.detach().clone().requires_grad_()
    x.detach()[y == -100] = math.nan
    graph, results = captured(lambda: outcome(ours, x, w, y))
    graph.replay()
    for result in (results, outcome(ours, x, w, y)):
        assert_matches(result, theirs, clean, w, y)


@pytest.mark.gpu
def test_graphs_and_eager_calls_run_side_by_side(gpu):
    """Long rows in parts, so that each call hands much from one launch to the next."""
    inputs = [
        (torch.randn(8, 200_000, device=gpu) * n, torch.arange(8, device=gpu)) for n in (1, 2, 3)
    ]
    expected = [functional.cross_entropy(*pair, wait=False) for pair in inputs]
    graphs = [captured(lambda pair=pair: functional.cross_entropy(*pair)) for pair in inputs[1:]]
    streams, seen = [torch.cuda.Stream() for _ in inputs], [[] for _ in inputs]
    torch.cuda.synchronize()
    for _ in range(50):
        for stream, (graph, value), values in zip(streams[1:], graphs, seen[1:], strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                values.append(value.clone())
        with torch.cuda.stream(streams[0]):
            seen[0].append(functional.cross_entropy(*inputs[0]))
    torch.cuda.synchronize()
    for values, value in zip(seen, expected, strict=True):
        assert (torch.stack(values) == value).all()
