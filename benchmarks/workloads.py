"""The tensor shapes that the benchmarks run on."""

import math
from collections.abc import Callable

Shapes = list[tuple[int, ...]]


def _mlp() -> Shapes:
    """The actor and critic of a small reinforcement learner."""
    return [(64, 17), (64,), (64, 64), (64,), (6, 64), (6,)] * 2


def _lora() -> Shapes:
    """Rank-16 adapters on every projection of a 30-layer language model."""
    width, keys, hidden = 576, 192, 1536
    projections = [(width, n) for n in (width, keys, keys, width, hidden, hidden)]
    projections.append((hidden, width))
    return [shape for n, m in projections * 30 for shape in ((16, n), (m, 16))]


def _resnet50() -> Shapes:
    def convolution(inputs: int, outputs: int, kernel: int) -> Shapes:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(inputs, 4 * width, 1)
        for _ in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def _ragged() -> Shapes:
    """Tall and wide matrices, with shorter sides from 3 to 122 and no round length."""
    sides = [(3 + 29 * n % 129, 401 + 977 * n % 6007) for n in range(16)]
    return [pair[::-1] if n % 2 == 0 else pair for n, pair in enumerate(sides)]


def _hidden_matrices(width: int, layers: int) -> Shapes:
    return [shape for shape in _transformer(width, layers)[2:] if len(shape) == 2]


def _transformer(width: int, layers: int) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    attention: Shapes = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward: Shapes = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    layer = norm + attention + norm + feed_forward
    return [(50257, width), (1024, width), *layer * layers, *norm]


WORKLOADS: dict[str, Callable[[], Shapes]] = {
    "mlp": _mlp,
    "lora": _lora,
    "resnet50": _resnet50,
    "gpt2": lambda: _transformer(768, 12),
    "billion": lambda: _transformer(2048, 18),
    "matrices-128": lambda: _hidden_matrices(128, 4),
    "gpt2-2-layers": lambda: _hidden_matrices(768, 2),
    "gpt2-matrices": lambda: _hidden_matrices(768, 12),
    "uneven": lambda: [(8 + 37 * n % 300, 8 + 101 * n % 700) for n in range(1, 25)],
    "ragged": _ragged,
    "odd": lambda: [(1 + 7919 * n % 100_003,) for n in range(1, 201)],
    "small": lambda: [(1 + n % 61,) for n in range(3_000)],
    "tiny": lambda: [(1 + n % 61,) for n in range(20_000)],
    "huge": lambda: [(60_000_001,)],
}


def element_count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
