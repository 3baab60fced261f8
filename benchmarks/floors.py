"""The least time in which this machine moves a step's bytes."""

import ctypes
import functools
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness import Bench, Contender


@dataclass(frozen=True)
class Traffic:
    """What a step reads and writes of each float32 element."""

    surveyed: int  # arrays that are read once more, beforehand
    slots: int
    clears: bool
    reads_gradient: bool = True  # besides the array that it updates

    @property
    def bytes_per_element(self) -> int:
        return 4 * (self.surveyed + 2 + self.reads_gradient + 2 * self.slots + self.clears)


@functools.cache
def _bare_loops(parts: int, traffic: Traffic) -> Any:
    source = Path(__file__).with_name("floor.c")
    numbers = asdict(traffic) | {"parts": parts}
    defines = [f"-D{name.upper()}={number:d}" for name, number in numbers.items()]
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/floor.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, *defines, source, "-o", built], check=True)
        return ctypes.CDLL(built)


class Floor:
    """Contenders to race beside the real ones, and the floor that follows from their times.

    On a CPU they are bare vector loops. On a GPU the floor is the card's copy bandwidth.
    """

    def __init__(self, bench: Bench, elements: int, traffics: set[Traffic]) -> None:
        self._elements, self._on_gpu = elements, bench.device == "cuda"
        self.contenders: dict[str, Contender] = {}
        if elements < 1 << 20:
            return  # bound by latency, not by memory
        if self._on_gpu:
            source, target = bench.random([(1 << 30,)] * 2, seed=0)
            self._copied_bytes = 2 * source.nbytes
            self.contenders["copy"] = Contender(lambda: target.copy_(source))
            return
        self._arrays = [np.ones(elements, np.float32) for _ in range(4)]
        for traffic in traffics:
            for read_parts, update_parts in ((1, 1), (4, 1), (4, 2)):
                self.contenders[f"{traffic} {read_parts} {update_parts}"] = Contender(
                    functools.partial(self._move, traffic, read_parts, update_parts),
                    lambda: torch.from_numpy(self._arrays[1]).fill_(1),
                )

    def _move(self, traffic: Traffic, read_parts: int, update_parts: int) -> None:
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in self._arrays]
        size = ctypes.c_int64(self._elements)
        for pointer in pointers[traffic.reads_gradient :: -1][: traffic.surveyed]:
            _bare_loops(read_parts, traffic).read_all(pointer, size)
        _bare_loops(update_parts, traffic).update_all(*pointers, size)

    def seconds(self, traffic: Traffic, times: dict[str, float]) -> float | None:
        if not self.contenders:
            return None
        if self._on_gpu:
            return times["copy"] * traffic.bytes_per_element * self._elements / self._copied_bytes
        return min(time for name, time in times.items() if name.startswith(str(traffic)))
