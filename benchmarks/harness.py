"""Races contenders against each other, and reports the ratios."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from workloads import Shapes


@dataclass
class Bench:
    device: str
    seconds: float  # roughly how long one race may take

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def random(self, shapes: Shapes, seed: int) -> list[torch.Tensor]:
        generator = torch.Generator(self.device).manual_seed(seed)
        return [torch.randn(shape, generator=generator, device=self.device) for shape in shapes]

    def own_copies(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The arrays that pyrift's users would bring: NumPy's on the CPU, torch's on a GPU."""
        on_host = self.device == "cpu"
        return [tensor.numpy().copy("K") if on_host else tensor.clone() for tensor in tensors]


@dataclass
class Contender:
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None  # before each run, untimed


def refill(arrays: Sequence[Any], sources: list[torch.Tensor]) -> Callable[[], object]:
    targets = list(map(torch.as_tensor, arrays))
    return lambda: torch._foreach_copy_(targets, sources)


def time_once(bench: Bench, contender: Contender) -> float:
    contender.prepare()
    bench.synchronize()
    start = time.perf_counter()
    contender.run()
    bench.synchronize()
    return time.perf_counter() - start


def race(bench: Bench, contenders: Mapping[str, Contender]) -> dict[str, float]:
    """The median seconds of each. They take turns, and all run equally often."""
    for _ in range(2):
        start = time.perf_counter()
        for contender in contenders.values():
            time_once(bench, contender)
    repeats = max(7, min(1000, int(bench.seconds / (time.perf_counter() - start))))
    turn = max(1, repeats // 20)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats // turn):
        for name, contender in contenders.items():
            samples[name] += [time_once(bench, contender) for _ in range(turn)]
    return {name: statistics.median(times) for name, times in samples.items()}


def check_agreement(ours: Sequence[Any], theirs: Sequence[Any], tolerance: float = 1e-4) -> None:
    for own, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            torch.as_tensor(own), torch.as_tensor(other).detach(), rtol=tolerance, atol=tolerance
        )


def check_same_course(ours: Sequence[Any], theirs: Sequence[Any], start: Sequence[Any]) -> None:
    """Single elements stray further the longer they run, so this compares whole tensors: to a tenth
    of the way that they have come, and the rounding of their type."""
    for own, other, first in zip(ours, theirs, start, strict=True):
        rounding = torch.finfo(first.dtype).eps / 4 * first.float().norm()
        own, other = own.detach().float(), other.detach().float()
        assert (own - other).norm() <= 0.1 * (other - first).norm() + rounding


@dataclass
class Result:
    feature: str
    workload: str
    ours: float
    peer: str
    theirs: float
    target: float = 1.0  # for theirs / ours
    floor: float | None = None  # the time that moving the bytes takes
    floor_share: float = 0.95  # reaching this much of the floor's speed also meets the target
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def margin(self) -> float:
        """At least 1 if the target is met."""
        of_floor = (self.floor or 0) / self.ours / self.floor_share
        return max(self.ratio / self.target, of_floor)

    def cells(self) -> list[str]:
        scale = {"ms": 1e3, "MB": 1e-6}[self.unit]
        return [
            self.feature,
            self.workload,
            f"{self.ours * scale:.4g} {self.unit}",
            self.peer,
            f"{self.theirs * scale:.4g} {self.unit}",
            f"{self.ratio:.2f}",
            f"{self.target:.3g}" if self.target < float("inf") else "",
            f"{self.floor / self.ours:.0%}" if self.floor else "",
            "yes" if self.margin >= 1 else "NO",
        ]


COLUMNS = ["pyrift", "workload", "ours", "peer", "theirs", "ratio", "target", "of floor", "met"]


def target_for(workload: str, mlp: float, lora: float, large: float) -> float:
    """Workloads with no target of their own only have to beat the peer."""
    return {"mlp": mlp, "lora": lora, "resnet50": large, "gpt2": large}.get(workload, 1.0)
