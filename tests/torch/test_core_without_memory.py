"""Every entry point of the core refuses a tensor whose elements are not in memory."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import pyrift
from pyrift._arrays.torch import has_memory


def fake(use):
    with FakeTensorMode():
        use(torch.ones(8))


def resized(size):
    def make(use):
        tensor = torch.ones(8)
        views = {0: tensor[0:], 2: tensor[2:]}  # torch refuses to slice it afterwards
        tensor.untyped_storage().resize_(size)
        use(tensor, views)

    return make


def transformed(transform, *shape):
    return lambda use: transform(lambda x: (use(x), x.sum())[1])(torch.ones(shape))


KINDS = {
    "fake": fake,
    "meta": lambda use: use(torch.ones(8, device="meta")),
    "functional": transformed(torch.func.functionalize, 8),
    "batched": transformed(torch.vmap, 2, 8),
    "differentiated": transformed(torch.func.grad, 8),
    "freed": resized(0),
    "shrunk": resized(28),
    "wrapper": lambda use: use(TwoTensor(torch.ones(8), torch.ones(8))),
}


def like(tensor):
    return [np.ones(len(tensor), np.float32)]


ENTRY_POINTS = {
    "value": lambda x, _: pyrift.SGD([x]),
    "bound": lambda x, _: pyrift.SGD([pyrift.Parameter(*like(x), x)]),
    "passed": lambda x, _: pyrift.SGD(like(x)).step([x]),
    "norm": lambda x, _: pyrift.global_gradient_norm([x]),
    "clip": lambda x, _: pyrift.clip_gradient_value([x], 0.5),
    "accumulate": lambda x, _: pyrift.GradientAccumulator(like(x)).add([x]),
    "save": lambda x, path: pyrift.save_checkpoint(path, [x]),
    "loss": lambda x, _: pyrift.losses.mse(x, x),
}


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_refused(kind, start, entry, tmp_path):
    used = []

    def use(tensor, views=None):
        part = views[start] if views else tensor[start:]
        assert not has_memory(part)
        with pytest.raises(pyrift.InvalidArgumentError, match="no memory"):
            ENTRY_POINTS[entry](part, tmp_path / "file")
        used.append(True)

    KINDS[kind](use)
    assert used


def test_views_that_end_with_their_storage_have_memory():
    whole = torch.arange(12.0)
    for view in (whole[2:], whole[1::2], whole.view(3, 4).T, whole[-1].expand(99), whole[:0]):
        assert has_memory(view)
        assert pyrift.global_gradient_norm([view]) == pytest.approx(float(view.norm()))
    strided = whole[1::2]
    whole.untyped_storage().resize_(44)
    assert not has_memory(strided)
