"""Optimizer steps against torch's clip, step and zero."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import lion_pytorch  # type: ignore[import-untyped]
import torch
from torch import Tensor

import pyrift
from floors import Floor, Traffic
from harness import (
    Bench,
    Contender,
    Result,
    check_agreement,
    check_same_course,
    race,
    refill,
    target_for,
)
from workloads import WORKLOADS, Shapes, element_count

CHECKED = Traffic(surveyed=2, slots=2, clears=True)
ADAMW_TARGETS = 15, 3.3, 1.7


class Field:
    """Contenders that all start from the same values and take the same gradients."""

    def __init__(
        self,
        bench: Bench,
        workload: str,
        form: Callable[[Tensor], Tensor] = Tensor.float,
        shapes: Shapes | None = None,
    ) -> None:
        self.bench, self.workload = bench, workload
        self.shapes = shapes or WORKLOADS[workload]()
        self.start = list(map(form, bench.random(self.shapes, seed=1)))
        self.gradients = list(map(form, bench.random(self.shapes, seed=2)))
        self.contenders: dict[str, Contender] = {}
        self.values: list[list[Any]] = []
        self._torch_gradients = [gradient.clone() for gradient in self.gradients]

    @cached_property
    def _own_gradients(self) -> list[Any]:
        return self.bench.own_copies(self.gradients)

    def add_pyrift(
        self, name: str, rule: type[pyrift.Optimizer], passed: bool = False, **options: Any
    ) -> None:
        values, gradients = self.bench.own_copies(self.start), self._own_gradients
        optimizer = rule(list(map(pyrift.Parameter, values, gradients)), **options)
        run = (lambda: optimizer.step(gradients)) if passed else optimizer.step
        self.contenders[name] = Contender(run, refill(gradients, self.gradients))
        self.values.append(values)

    def add_torch(
        self,
        name: str,
        make: Callable[[list[Any]], Any],
        clips: bool = True,
        zeroes: bool = True,
        agrees: bool = True,
    ) -> None:
        parameters = [torch.nn.Parameter(value.clone()) for value in self.start]
        for parameter, gradient in zip(parameters, self._torch_gradients, strict=True):
            parameter.grad = gradient
        optimizer = make(parameters)

        def run() -> None:
            if clips:
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            if zeroes:
                optimizer.zero_grad(set_to_none=False)

        self.contenders[name] = Contender(run, refill(self._torch_gradients, self.gradients))
        if agrees:
            self.values.append(parameters)

    def race(self, *traffics: Traffic, tolerance: float | None = 1e-3) -> None:
        """`tolerance` is None for state that is rounded at random."""
        self._floor = Floor(self.bench, element_count(self.shapes), set(traffics))
        self.times = race(self.bench, self.contenders | self._floor.contenders)
        for values in self.values[1:]:
            if tolerance is None:
                check_same_course(values, self.values[0], self.start)
            else:
                check_agreement(values, self.values[0], tolerance)

    def result(self, name: str, peer: str, target: float, traffic: Traffic | None = None) -> Result:
        floor = self._floor.seconds(traffic, self.times) if traffic else None
        share = 0.9 if self.bench.device == "cuda" else 0.95
        times = self.times
        return Result(name, self.workload, times[name], peer, times[peer], target, floor, share)

    def target(self, mlp: float, lora: float, large: float) -> float:
        """A GPU has its own: 4x on the small models, and only the floor on the large."""
        if self.bench.device == "cpu":
            return target_for(self.workload, mlp, lora, large)
        on_gpu = {"mlp": 4, "lora": 4, "gpt2": math.inf, "billion": math.inf}
        return on_gpu.get(self.workload, 1)


def adamw(bench: Bench, workload: str) -> Iterator[Result]:
    field, peer = Field(bench, workload), "torch clip + fused + zero"
    field.add_torch(peer, lambda parameters: torch.optim.AdamW(parameters, fused=True))
    field.add_pyrift("AdamW", pyrift.AdamW)
    field.add_pyrift("AdamW, validation=gradients", pyrift.AdamW, validation="gradients")
    unchecked = Traffic(surveyed=1, slots=2, clears=True)
    field.race(CHECKED, unchecked)
    yield field.result("AdamW", peer, field.target(*ADAMW_TARGETS), CHECKED)
    yield field.result("AdamW, validation=gradients", peer, field.target(15, 3.3, 2), unchecked)


def paged(bench: Bench, workload: str) -> Iterator[Result]:
    field = Field(bench, workload)
    field.add_pyrift("contiguous", pyrift.AdamW)
    sizes = {"paged by 4096": 4096, "paged by 1": 1, "paged by 2^40": 1 << 40}
    for name, size in sizes.items():
        field.add_pyrift(name, pyrift.AdamW, state_storage="paged", page_size=size)
    field.race(tolerance=0)
    for name in sizes:
        yield field.result(name, "contiguous", 0.9 if workload == "mlp" else 0.95)


def passed(bench: Bench, workload: str) -> Iterator[Result]:
    field, peer = Field(bench, workload), "torch clip + fused"
    field.add_torch(peer, lambda each: torch.optim.AdamW(each, fused=True), zeroes=False)
    field.add_pyrift("AdamW, passed gradients", pyrift.AdamW, passed=True)
    field.race(traffic := Traffic(surveyed=2, slots=2, clears=False))
    yield field.result("AdamW, passed gradients", peer, 1, traffic)


def _against_fastest(field: Field, name: str) -> Result:
    field.race(traffic := Traffic(surveyed=2, slots=1, clears=True))
    peer = min((each for each in field.contenders if each != name), key=field.times.__getitem__)
    return field.result(name, peer, field.target(10, 3, 1.7), traffic)


def sgd(bench: Bench, workload: str) -> Iterator[Result]:
    field = Field(bench, workload)
    field.add_torch(
        "torch clip + fused + zero", lambda each: torch.optim.SGD(each, momentum=0.9, fused=True)
    )
    field.add_pyrift("SGD, momentum", pyrift.SGD, maximum_gradient_norm=1, momentum=0.9)
    yield _against_fastest(field, "SGD, momentum")


def rmsprop(bench: Bench, workload: str) -> Iterator[Result]:
    field = Field(bench, workload)
    field.add_torch(
        "torch clip + loop + zero", lambda each: torch.optim.RMSprop(each, 1e-3, foreach=False)
    )
    field.add_torch(
        "torch clip + foreach + zero", lambda each: torch.optim.RMSprop(each, 1e-3, foreach=True)
    )
    field.add_pyrift("RMSProp", pyrift.RMSProp, learning_rate=1e-3, maximum_gradient_norm=1)
    yield _against_fastest(field, "RMSProp")


def lion(bench: Bench, workload: str) -> Iterator[Result]:
    field = Field(bench, workload)
    field.add_torch("clip + lion-pytorch + zero", lion_pytorch.Lion)
    field.add_pyrift("Lion", pyrift.Lion, maximum_gradient_norm=1)
    yield _against_fastest(field, "Lion")


def adagrad(bench: Bench, workload: str) -> Iterator[Result]:
    field = Field(bench, workload)
    way = "fused" if bench.device == "cpu" else "foreach"  # torch 2.11 fuses it only on the CPU
    options: dict[str, Any] = {"lr": 1e-3, way: True}
    field.add_torch(f"torch clip + {way} + zero", lambda each: torch.optim.Adagrad(each, **options))
    field.add_pyrift("Adagrad", pyrift.Adagrad, learning_rate=1e-3, maximum_gradient_norm=1)
    yield _against_fastest(field, "Adagrad")


def hard_data(bench: Bench, workload: str) -> Iterator[Result]:
    """Inputs that send other kernels into subnormals may slow a step by 1.3x at most."""
    shapes = WORKLOADS[workload]()
    start, ordinary = bench.random(shapes, seed=1), bench.random(shapes, seed=2)

    def contender(scale: float, decayed: bool = False, **options: Any) -> Contender:
        gradients = bench.own_copies(ordinary)
        optimizer = pyrift.Adam(
            list(map(pyrift.Parameter, bench.own_copies(start), gradients)), **options
        )
        for _ in range(1000 if decayed else 0):
            optimizer.step()
        return Contender(optimizer.step, refill(gradients, [scale * each for each in ordinary]))

    cases = {
        "Adam, gradients near 1e-20": contender(1e-20),
        "Adam, after 1000 zero gradients": contender(0, decayed=True),
        "Adam, epsilon 1e-15": contender(1, epsilon=1e-15),
    }
    times = race(bench, cases | {"ordinary": contender(1)})
    for name in cases:
        yield Result(name, workload, times[name], "ordinary data", times["ordinary"], 1 / 1.3)
