"""On a Mac, MLX's default stream is the GPU's, which throws at float64."""

import contextlib

import pytest

import pyrift
from pyrift._arrays.libraries import library_of

mx = pytest.importorskip("mlx.core")


class AsOnAMac:
    """mlx.core, but float64 can be copied only where the CPU's stream has been asked for."""

    def __init__(self):
        self.device, self.copies = mx.gpu, 0

    def __getattr__(self, name):
        return getattr(mx, name)

    @contextlib.contextmanager
    def stream(self, device):
        self.device = device
        with mx.stream(device):
            yield
        self.device = mx.gpu

    def array(self, source):
        assert source.dtype != mx.float64 or self.device == mx.cpu
        self.copies += 1
        return mx.array(source)


def test_float64_is_copied_on_the_cpu(monkeypatch):
    weight, gradient = (mx.ones(2, mx.float64, stream=mx.cpu) for _ in range(2))
    mlx = AsOnAMac()
    monkeypatch.setattr(library_of(weight), "_mlx", mlx)
    pyrift.SGD([weight], learning_rate=0.25).step([gradient])
    assert mlx.copies
    assert weight.tolist() == [0.75, 0.75]
