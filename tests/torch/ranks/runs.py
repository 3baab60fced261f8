"""A small model under each sharding scheme, and the single process that it has to match."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import pyrift
import pyrift.torch
from tests.torch.twins import assert_near, randn

LIMIT = 0.05
OPTIONS = {"lr": 0.01, "eps": 1e-3, "max_grad_norm": LIMIT}  # with this eps, the clip scale shows


def network():
    """The last layer's one row leaves the second rank an empty shard."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))


def backward(model, step, part=slice(None)):
    model.zero_grad()
    inputs = randn((8, 4), step)[part].to(next(model.parameters()).dtype)
    (model(inputs) - inputs[:, :1]).square().mean().backward()


def own_half():
    return slice(dist.get_rank(), None, 2)


def single_process_run(steps):
    """The model that torch's AdamW and clipping leave, and the norms on the way."""
    model, norms = network().double(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, foreach=False)
    for step in range(steps):
        backward(model, step)
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT).item())
        optimizer.step()
    assert min(norms) > LIMIT
    return model, norms


def whole(model):
    values = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [value.detach().clone() for value in values]


def assert_matches_single_process(model, steps):
    for ours, theirs in zip(whole(model), single_process_run(steps)[0].parameters(), strict=True):
        assert_near(ours, theirs)


def ddp():
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    return model, pyrift.torch.AdamW(model.parameters(), **OPTIONS)


def fsdp(shape=(2,), names=None):
    model, mesh = network(), init_device_mesh("cpu", shape, mesh_dim_names=names)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model, pyrift.torch.AdamW(model.parameters(), **OPTIONS)


def zero():
    model = DistributedDataParallel(network())
    return model, ZeroRedundancyOptimizer(model.parameters(), pyrift.torch.AdamW, **OPTIONS)


def inner(optimizer):
    return getattr(optimizer, "optim", optimizer)


def train(model, optimizer, steps):
    norms = single_process_run(steps.stop)[1]
    for step in steps:
        backward(model, step, own_half())
        optimizer.step()
        assert inner(optimizer).last_step.gradient_norm == pytest.approx(norms[step], rel=1e-5)
    assert_matches_single_process(model, steps.stop)


def a_local_gradient(optimizer):
    gradient = inner(optimizer).param_groups[0]["params"][0].grad
    return gradient.to_local() if isinstance(gradient, DTensor) else gradient
