"""Each loss with its gradient, directly and through autograd, against torch's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import pyrift
from harness import Bench, Contender, Result, check_agreement, race
from pyrift.torch import functional as fused

LOGITS = {
    "2048x50257": (2048, 50257),
    "256x1000": (256, 1000),
    "64x10": (64, 10),
    "1x250000": (1, 250_000),
    "1000000x2": (1_000_000, 2),
    "100000x100": (100_000, 100),
}
SIZES = {"2^24": (1 << 17, 128), "64x10": (64, 10)}
INFO_NCE_SIZES = {"2^24": (4096, 128), "64x10": (64, 10)}  # 2^24 similarities


class Case(NamedTuple):
    name: str
    direct: Callable[..., Any]
    autograd: Callable[..., Tensor]
    peer: Callable[..., Tensor]
    trained: list[Tensor]
    constants: list[Tensor]


def through_autograd(loss: Callable[..., Tensor], case: Case) -> tuple[Contender, list[Tensor]]:
    leaves = [tensor.detach().requires_grad_() for tensor in case.trained]

    def forget() -> None:
        for leaf in leaves:
            leaf.grad = None

    return Contender(
        lambda: torch.autograd.backward(loss(*leaves, *case.constants)), forget
    ), leaves


def race_case(bench: Bench, case: Case, **peers: Callable[..., Tensor]) -> dict[str, float]:
    arrays = bench.own_copies(case.trained + case.constants)
    outs = bench.own_copies(case.trained)
    out = outs[0] if len(outs) == 1 else outs
    graphs = {
        name: through_autograd(loss, case)
        for name, loss in {"autograd": case.autograd, "torch": case.peer, **peers}.items()
    }
    contenders = {name: contender for name, (contender, _) in graphs.items()}
    times = race(bench, {"out": Contender(partial(case.direct, *arrays, out=out)), **contenders})

    expected = [leaf.grad for leaf in graphs["torch"][1] if leaf.grad is not None]
    scale = 1 / max(float(gradient.abs().max()) for gradient in expected)
    gradients: list[Any] = [leaf.grad for leaf in graphs["autograd"][1]]
    for ours in (outs, gradients):
        check_agreement([own * scale for own in ours], [other * scale for other in expected])
    value = case.peer(*case.trained, *case.constants)
    check_agreement([case.autograd(*case.trained, *case.constants)], [value])
    return times


def results(
    case: Case, workload: str, times: dict[str, float], peer: str, targets: tuple[float, float]
) -> Iterator[Result]:
    names = f"losses.{case.name}, out=", f"torch.functional {case.name}"
    for name, key, target in zip(names, ("out", "autograd"), targets, strict=True):
        yield Result(name, workload, times[key], peer, times[peer], target)


def cross_entropy(bench: Bench, workload: str) -> Iterator[Result]:
    rows, classes = LOGITS[workload]
    (logits,) = bench.random([(rows, classes)], seed=0)
    labels = torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(0))
    losses = pyrift.losses.cross_entropy, fused.cross_entropy, functional.cross_entropy
    case = Case("cross_entropy", *losses, [logits], [labels.to(bench.device)])
    is_large, on_cpu = workload == "2048x50257", bench.device == "cpu"
    if is_large and on_cpu:
        compiled = {"torch.compile": torch.compile(functional.cross_entropy)}
        times = race_case(bench, case, **compiled)
        yield from results(case, workload, times, "torch", (7, 3.5))
        yield from results(case, workload, times, "torch.compile", (4, 2))
        return
    targets = {"256x1000": (2, 2), "64x10": (3, 1)} if on_cpu else {"2048x50257": (2.5, 2.5)}
    cases = [case]
    if not on_cpu:
        direct, autograd = partial(case.direct, wait=False), partial(case.autograd, wait=False)
        name = "cross_entropy, wait=False"
        cases.append(case._replace(name=name, direct=direct, autograd=autograd))
    for each in cases:
        times = race_case(bench, each)
        yield from results(each, workload, times, "torch", targets.get(workload, (1, 1)))


def cross_entropy_bfloat16(bench: Bench, workload: str) -> Iterator[Result]:
    """The peers are torch's own bfloat16 loss, and the float32 one that trainers convert for."""
    rows, classes = LOGITS[workload]
    logits = bench.random([(rows, classes)], seed=0)[0].bfloat16()
    labels = torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(0))
    losses = pyrift.losses.cross_entropy, fused.cross_entropy, functional.cross_entropy
    case = Case("cross_entropy, bfloat16", *losses, [logits], [labels.to(bench.device)])
    widened = {"torch, via float32": lambda x, y: functional.cross_entropy(x.float(), y)}
    graphs = {
        name: through_autograd(loss, case)
        for name, loss in {"autograd": case.autograd, "torch": case.peer, **widened}.items()
    }
    out = torch.empty_like(logits)
    direct = Contender(partial(case.direct, logits, *case.constants, out=out))
    times = race(bench, {"out": direct, **{name: graph[0] for name, graph in graphs.items()}})
    expected = graphs["torch, via float32"][1][0].grad
    for ours in (out, graphs["autograd"][1][0].grad):
        torch.testing.assert_close(ours, expected, rtol=2**-7, atol=0)
    for peer in ("torch", *widened):
        yield from results(case, workload, times, peer, (1, 1))


def torch_contrastive(a: Tensor, b: Tensor, similar: Tensor) -> Tensor:
    square = (a - b).square().sum(-1) + 1e-12
    return 0.5 * torch.where(similar > 0, square, (1 - square.sqrt()).relu().square()).mean()


def torch_info_nce(queries: Tensor, keys: Tensor) -> Tensor:
    logits = (functional.normalize(queries) / 0.07) @ functional.normalize(keys).T
    return functional.cross_entropy(logits, torch.arange(len(keys), device=keys.device))


def torch_gaussian_kl(mean: Tensor, log_variance: Tensor) -> Tensor:
    return 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum(-1).mean()


def other_losses(bench: Bench, workload: str) -> Iterator[Result]:
    x, y = bench.random([SIZES[workload]] * 2, seed=0)
    pair = bench.random([INFO_NCE_SIZES[workload]] * 2, seed=1)
    ours, labels = pyrift.losses, (y > 0).float()
    binary = fused.binary_cross_entropy_with_logits, functional.binary_cross_entropy_with_logits
    similar = [labels[:, 0].contiguous()]
    for case in (
        Case("binary_cross_entropy", ours.binary_cross_entropy, *binary, [x], [labels]),
        Case("mse", ours.mse, fused.mse_loss, functional.mse_loss, [x], [y]),
        Case("mae", ours.mae, fused.l1_loss, functional.l1_loss, [x], [y]),
        Case("huber", ours.huber, fused.huber_loss, functional.huber_loss, [x], [y]),
        Case(
            "contrastive", ours.contrastive, fused.contrastive, torch_contrastive, [x, y], similar
        ),
        Case("gaussian_kl", ours.gaussian_kl, fused.gaussian_kl, torch_gaussian_kl, [x, y], []),
        Case("info_nce", ours.info_nce, fused.info_nce, torch_info_nce, pair, []),
    ):
        large = 1.2 if case.name == "info_nce" else 2
        targets = (3, 1) if workload == "64x10" else (large, large)
        times = race_case(bench, case)
        yield from results(
            case, workload, times, "torch", targets if bench.device == "cpu" else (1, 1)
        )
