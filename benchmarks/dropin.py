"""pyrift.torch against the optimizers that it stands in for, alone and in whole training steps."""

import copy
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import pyrift.torch
from floors import Traffic
from harness import Bench, Contender, Result, check_agreement, race, refill, target_for
from steps import Field
from workloads import WORKLOADS

IMPLEMENTATIONS: dict[str, dict[str, bool]] = {
    "loop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}
RULES: dict[str, tuple[dict[str, Any], int]] = {  # options, and the slots that they need
    "AdamW": ({}, 2),
    "SGD": ({"momentum": 0.9}, 1),
    "RMSprop": ({"lr": 1e-3}, 1),
}


def _ours(rule: str, **extras: Any) -> Callable[[Any], Any]:
    return partial(getattr(pyrift.torch, rule), **RULES[rule][0], **extras)


def _torchs(rule: str) -> dict[str, Callable[[Any], Any]]:
    return {
        name: partial(getattr(torch.optim, rule), **RULES[rule][0], **choice)
        for name, choice in IMPLEMENTATIONS.items()
        if (rule, name) != ("RMSprop", "fused")
    }


def _fastest(times: dict[str, float], names: list[str]) -> str:
    return min(names, key=times.__getitem__)


def _clipped(bench: Bench, workload: str, rule: str) -> Result:
    field, name = Field(bench, workload), f"torch.{rule}(max_grad_norm=1)"
    peers = _torchs(rule)
    for implementation in ["fused"] if "fused" in peers else peers:
        field.add_torch(f"torch clip + {implementation}", peers[implementation], zeroes=False)
    names = list(field.contenders)
    field.add_torch(name, _ours(rule, max_grad_norm=1), clips=False, zeroes=False)
    field.race(traffic := Traffic(surveyed=1, slots=RULES[rule][1], clears=False))
    targets = (8, 3.5 if rule == "AdamW" else 3, 1.7) if bench.device == "cpu" else (5, 5, 1.5)
    target = 8 if workload == "small" else target_for(workload, *targets)
    return field.result(name, _fastest(field.times, names), target, traffic)


def dropin_adamw(bench: Bench, workload: str) -> Iterator[Result]:
    yield _clipped(bench, workload, "AdamW")


def dropin_sgd(bench: Bench, workload: str) -> Iterator[Result]:
    yield _clipped(bench, workload, "SGD")


def dropin_rmsprop(bench: Bench, workload: str) -> Iterator[Result]:
    yield _clipped(bench, workload, "RMSprop")


def dropin_compact(bench: Bench, workload: str) -> Iterator[Result]:
    field, peer = Field(bench, workload), "torch clip + fused"
    field.add_torch(peer, _torchs("AdamW")["fused"], zeroes=False)
    on_cpu = bench.device == "cpu"
    targets = {"bfloat16": 2, "int8": 2} if on_cpu else {"bfloat16": 1.25, "int8": 2}
    names = {each: _add_with_precision(field, each, f"{each} state") for each in targets}
    field.race(tolerance=None)
    for precision, name in names.items():
        yield field.result(name, peer, targets[precision])


def dropin_bfloat16(bench: Bench, workload: str) -> Iterator[Result]:
    """torch keeps bfloat16 state and no remainder, so it moves fewer bytes and loses updates."""
    field, peer = Field(bench, workload, torch.Tensor.bfloat16), "torch clip + fused, bfloat16"
    field.add_torch(peer, _torchs("AdamW")["fused"], zeroes=False, agrees=False)
    names = [
        _add_with_precision(field, precision, f"bfloat16 values, {precision} state")
        for precision in ("float32", "bfloat16", "int8")
    ]
    field.race(tolerance=None)
    for name in names:
        yield field.result(name, peer, 1.5 if bench.device == "cpu" else 1)


def _add_with_precision(field: Field, precision: str, label: str) -> str:
    name = f"torch.AdamW(max_grad_norm=1), {label}"
    make = _ours("AdamW", max_grad_norm=1, state_precision=precision)
    field.add_torch(name, make, clips=False, zeroes=False)
    return name


def dropin_unclipped(bench: Bench, workload: str) -> Iterator[Result]:
    """DeepSpeed's CPUAdam takes part where it is installed."""
    field, on_cpu = Field(bench, workload), bench.device == "cpu"
    peers = {"torch fused": _torchs("AdamW")["fused"]}
    if on_cpu and importlib.util.find_spec("deepspeed"):
        adam = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
        peers["DeepSpeed CPUAdam"] = partial(adam, weight_decay=0.01)
    checked, unchecked = "torch.AdamW()", "torch.AdamW(validation=none)"
    ours = {checked: _ours("AdamW"), unchecked: _ours("AdamW", validation="none")}
    for name, make in (peers | ours).items():
        field.add_torch(name, make, clips=False, zeroes=False)
    two_passes, one_pass = (Traffic(surveyed, slots=2, clears=False) for surveyed in (1, 0))
    field.race(two_passes, one_pass)
    # Checking reads 32 bytes an element where torch reads 28, so on a GPU that is the target.
    target = target_for(workload, 4, 2.2, 0.9) if on_cpu else 28 / 32
    yield field.result(checked, "torch fused", target, two_passes)
    target = target_for(workload, 1.5, 1.6, 1.1) if on_cpu else 1
    yield field.result(unchecked, _fastest(field.times, list(peers)), target, one_pass)


def dropin_clipping(bench: Bench, workload: str) -> Iterator[Result]:
    source = bench.random(WORKLOADS[workload](), seed=2)
    contenders, results = {}, []
    for name, module in (("ours", pyrift.torch), ("theirs", nn.utils)):
        parameters = [torch.empty_like(gradient) for gradient in source]
        results.append([gradient.clone() for gradient in source])
        for parameter, gradient in zip(parameters, results[-1], strict=True):
            parameter.grad = gradient
        clip = partial(module.clip_grad_norm_, parameters, 1)
        contenders[name] = Contender(clip, refill(results[-1], source))
    times = race(bench, contenders)
    check_agreement(results[0], results[1])
    yield Result("torch.clip_grad_norm_", workload, times["ours"], "torch's", times["theirs"])


def _perceptron() -> tuple[nn.Module, tuple[int, ...]]:
    layers = nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6)
    return nn.Sequential(*layers), (64, 17)


def _convolutions() -> tuple[nn.Module, tuple[int, ...]]:
    blocks = [(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(8)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    return model.to(memory_format=torch.channels_last), (4, 64, 8, 8)  # type: ignore[call-overload]


def _transformer() -> tuple[nn.Module, tuple[int, ...]]:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 4), (2, 32, 256)


NETWORKS = {"perceptron": _perceptron, "convolutions": _convolutions, "transformer": _transformer}


def _trainer(model: nn.Module, make: Callable[[Any], Any], batch: Any, clips: bool) -> Contender:
    parameters = list(model.parameters())
    optimizer = make(parameters)

    def train() -> None:
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        if clips:
            nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()

    return Contender(train)


def torch_training(bench: Bench, workload: str) -> Iterator[Result]:
    """Forward, backward and step, against the fastest of torch's implementations of each rule."""
    torch.manual_seed(0)
    model, shape = NETWORKS[workload]()
    model, (batch,) = model.to(bench.device), bench.random([shape], seed=3)
    for rule in RULES:
        for limit in (1, None):
            prefix = "torch clip + " if limit else "torch "
            peers = {prefix + name: make for name, make in _torchs(rule).items()}
            makers = peers | {"ours": _ours(rule, max_grad_norm=limit)}
            models = {name: copy.deepcopy(model) for name in makers}
            contenders = {
                name: _trainer(models[name], make, batch, clips=bool(limit) and name in peers)
                for name, make in makers.items()
            }
            # Training amplifies rounding, so they are compared early, and by their outputs.
            for contender in contenders.values():
                contender.run()
            outputs = [each(batch).detach() for each in models.values()]
            check_agreement(outputs[-1:], outputs[:1], tolerance=1e-2)
            times = race(bench, contenders)
            name = f"training step, torch.{rule}({'max_grad_norm=1' if limit else ''})"
            peer = _fastest(times, list(peers))
            yield Result(name, workload, times["ours"], peer, times[peer])
