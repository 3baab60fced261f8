"""Muon on two, three and all of four ranks, against one process. Takes a rank and a folder."""

import contextlib
import itertools
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import pyrift
from pyrift.torch import Muon, muon_with_adamw
from pyrift.torch._ranks import convoy, exchange
from tests.torch.muons import Oracle, failing_products, gradients_for
from tests.torch.rank_group import joined
from tests.torch.twins import assert_same, randn

RANK_COUNT, OPTIONS = 4, {"lr": 0.05, "max_grad_norm": 0.05}
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def small_meshes():
    """Those of two and three ranks that this one is in. The second lacks rank 0."""
    meshes = [DeviceMesh("cpu", ranks) for ranks in ([0, 1], [1, 2, 3])]
    return [mesh for mesh in meshes if mesh.get_coordinate() is not None]


def square_mesh(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names or None)


def network(dtype=torch.float64):
    """No height divides by 3, and the hidden matrix of 2 rows leaves a third rank none."""
    torch.manual_seed(0)
    widths = 4, 8, 7, 2, 5, 7, 1
    layers = ((nn.Linear(*sides), nn.Tanh()) for sides in itertools.pairwise(widths))
    return nn.Sequential(*(module for layer in layers for module in layer)).to(dtype)


def sharded(mesh, model):
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    return model


def replicated(mesh, model):
    return DistributedDataParallel(model, process_group=mesh.get_group())


def backward(model, step, rank=0, count=1):
    model.zero_grad()
    inputs = randn((12, 4), step)[rank::count].to(next(model.parameters()).dtype)
    ((1 + step % 3) * (model(inputs) - inputs[:, :1]).square().mean()).backward()


def train(model, optimizer, steps, *share):
    for step in steps:
        backward(model, step, *share)
        optimizer.step()
    return model


def share_in(mesh):
    return mesh.mesh.flatten().tolist().index(dist.get_rank()), mesh.size()


def whole(tensors):
    return [(t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for t in tensors]


def held(optimizer):
    values = [p for group in optimizer.param_groups for p in group["params"]]
    tensors = values + [t for p in values for t in optimizer.state[p].values()]
    return [(t.to_local() if isinstance(t, DTensor) else t).detach().clone() for t in tensors]


def assert_matches_one_process(model, steps, make=muon_with_adamw):
    alone = network()
    train(alone, optimizer := make(alone, **OPTIONS), range(steps))
    assert optimizer.last_step.clip_scale < 1
    torch.testing.assert_close(
        whole(model.parameters()), whole(alone.parameters()), rtol=1e-9, atol=1e-11
    )


@contextlib.contextmanager
def counting():
    """Yields the shapes of what this rank orthogonalises."""
    shapes, function = [], exchange.orthogonalize

    def counted(pointer, matrices):
        shapes.extend(tuple(matrix.shape) for matrix, _ in matrices)
        function(pointer, matrices)

    with mock.patch.object(exchange, "orthogonalize", counted):
        yield shapes


def check_scheme(model, share, group=None):
    optimizer = muon_with_adamw(model, **OPTIONS)
    with counting() as shapes:
        train(model, optimizer, [0], *share)
    everyones = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyones, shapes, group)
    assert all(everyones)
    assert sorted(sum(everyones, [])) == [(2, 7), (5, 2), (7, 5), (7, 8), (8, 4)]  # noqa: RUF017
    assert_matches_one_process(train(model, optimizer, [1, 2], *share), 3)


@scenario
def fully_shard_on_two_and_three(_):
    for mesh in small_meshes():
        check_scheme(sharded(mesh, network()), share_in(mesh), mesh.get_group())


@scenario
def ddp_on_two_and_three(_):
    for mesh in small_meshes():
        check_scheme(replicated(mesh, network()), share_in(mesh), mesh.get_group())


@scenario
def shards_with_replicas(_):
    mesh = square_mesh("replicate", "shard")
    check_scheme(sharded(mesh, network()), share_in(mesh))


@scenario
def fully_shard_over_tensor_parallelism(_):
    mesh, model = square_mesh("data", "tensor"), network()
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = muon_with_adamw(sharded(mesh["data"], model), **OPTIONS)
    assert_matches_one_process(train(model, optimizer, range(3), *share_in(mesh["data"])), 3)


@scenario
def zero_redundancy(_):
    def matrices_of(model):
        return [each for each in model.parameters() if each.dim() == 2]

    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(matrices_of(model), Muon, **OPTIONS)
    train(model, optimizer, range(3), dist.get_rank(), RANK_COUNT)
    assert_matches_one_process(
        model, 3, lambda model, **options: Muon(matrices_of(model), **options)
    )


def check_placements(mesh, choices, shapes, dtype, **options):
    """All in one optimizer. A gradient goes missing for a step, and the options change."""
    pairs = [(shape, placements) for shape in shapes for placements in choices]
    wholes = [randn(shape, seed, dtype) for seed, (shape, _) in enumerate(pairs)]

    def spread(tensors):
        given = zip(tensors, pairs, strict=True)
        return [distribute_tensor(t.clone(), mesh, p, src_data_rank=None) for t, (_, p) in given]

    values, options = spread(wholes), OPTIONS | options
    ours, alone, oracle = (
        Muon(values, **options),
        Muon(wholes, **options),
        Oracle(wholes, **options),
    )
    for step in range(3):
        gradients = gradients_for(wholes, step)
        for own, given in ((values, spread(gradients)), (wholes, gradients)):
            given[1] = None if step == 1 else given[1]
            for value, gradient in zip(own, given, strict=True):
                value.grad = gradient
        for optimizer in (ours, alone, oracle.optimizer):
            optimizer.param_groups[0]["ns_steps"] = 5 - step
        ours.step()
        alone.step()
        oracle.step(gradients)
    if dtype is torch.bfloat16:  # which holds too little of a value to compare it with the oracle
        torch.testing.assert_close(whole(values), wholes, rtol=2**-7, atol=2**-9)
    else:
        oracle.check(whole(values))


@scenario
def any_placement_on_a_line(_):
    choices = [[Shard(0)], [Shard(1)], [Shard(-1)], [Replicate()]]
    for mesh in small_meshes():
        for dtype in (torch.float64, torch.float32, torch.bfloat16):
            check_placements(mesh, choices, [(7, 20), (1, 5), (10, 2), (5, 2, 4)], dtype)
        check_placements(mesh, choices, [(2, 7, 4), (4, 2, 5)], torch.float64, stacked=True)


@scenario
def any_placement_on_a_square_in_many_rounds(_):
    each = Shard(0), Shard(1), Replicate()
    mesh, choices = square_mesh(), [[a, b] for a in each for b in each]
    with mock.patch.object(convoy, "ROUND_ELEMENTS", 1):
        check_placements(mesh, choices, [(7, 9), (1, 3), (5, 2), (3, 3), (9, 7)], torch.float64)
    check_placements(mesh, choices, [(3, 7, 4)], torch.float64, stacked=True)


def without_workspace(error):
    return mock.patch.object(convoy.Scratch, "allocate", side_effect=error)


@scenario
def a_failure_on_one_rank_changes_none(_):
    faults = [(failing_products, error) for error in (KeyboardInterrupt, torch.OutOfMemoryError)]
    faults.append((without_workspace, MemoryError))
    for mesh in small_meshes():
        share = share_in(mesh)
        for wrap in (sharded, replicated):
            model = wrap(mesh, network())
            optimizer = muon_with_adamw(model, **OPTIONS)
            backward(train(model, optimizer, [0], *share), 1, *share)
            before = held(optimizer)
            for fault, error in faults:
                with fault(error) if share[0] == 1 else contextlib.nullcontext():
                    elsewhere = pytest.raises(pyrift.RiftError, match="another participant")
                    with pytest.raises(error) if share[0] == 1 else elsewhere:
                        optimizer.step()
                assert_same(held(optimizer), before)

            weight = next(model.parameters())
            gradient, weight.grad = weight.grad, weight.grad * (torch.nan if share[0] else 1)
            with pytest.warns(RuntimeWarning, match="skipped a step"):
                optimizer.step()
            weight.grad = None if share[0] == 1 else gradient
            with pytest.raises(pyrift.InvalidArgumentError, match="gradients"):
                optimizer.step()
            assert_same(held(optimizer), before)
            assert_matches_one_process(train(model, optimizer, [1, 2], *share), 3)


@scenario
def a_failure_under_a_shard_group_hangs_no_rank(_):
    value = randn((4, 5), dist.get_rank())
    optimizer, value.grad = Muon([value], shard_group=dist.group.WORLD), value.clone()
    error = KeyboardInterrupt if dist.get_rank() == 2 else pyrift.RiftError
    fault = failing_products(error) if dist.get_rank() == 2 else contextlib.nullcontext()
    with fault, pytest.raises(error):
        optimizer.step()
    assert_same(value, value.grad)


@scenario
def pieces_of_other_sizes_are_refused(_):
    mesh, rows = init_device_mesh("cpu", (RANK_COUNT,)), (2, 2, 1, 3)[dist.get_rank()]
    value = DTensor.from_local(torch.ones(rows, 3), mesh, [Shard(0)], shape=(8, 3), stride=(3, 1))
    value.grad = value.clone()
    with pytest.raises(pyrift.RiftError, match="another" if rows == 2 else r"torch\.chunk"):
        Muon([value]).step()
    assert (value.to_local() == 1).all()


@scenario
def flattened_matrices_are_refused(_):
    for use_orig_params in (False, True):
        options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        model = FullyShardedDataParallel(network(), **options)
        with pytest.raises(pyrift.InvalidArgumentError, match="fully_shard"):
            muon_with_adamw(model)
        with pytest.raises(pyrift.InvalidArgumentError, match="only supports 2D"):
            Muon(model.parameters())


@scenario
def ddp_ranks_with_gradients_of_their_own(_):
    model, share = DistributedDataParallel(network()), (dist.get_rank(), RANK_COUNT)
    optimizer = muon_with_adamw(model, **OPTIONS)
    with model.no_sync():
        with pytest.raises(pyrift.InvalidArgumentError, match=r"\.module"):
            train(model, optimizer, [0], *share)
        train(model, muon_with_adamw(model.module), [0], *share)
    train(model, optimizer, [1], *share)
    with model.join():
        train(model, optimizer, range(1 + dist.get_rank()), *share)
    assert optimizer.last_step.step == 2 + dist.get_rank()


@scenario
def a_checkpoint_resumes_on_other_shards(folder):
    share = dist.get_rank(), RANK_COUNT
    model = sharded(init_device_mesh("cpu", (RANK_COUNT,)), network())
    train(model, optimizer := muon_with_adamw(model, **OPTIONS), range(2), *share)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)

    model = sharded(square_mesh("replicate", "shard"), network())
    optimizer = muon_with_adamw(model, **OPTIONS)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_matches_one_process(train(model, optimizer, range(2, 4), *share), 4)


@scenario
def other_keywords(_):
    """int8's blocks differ with the shards, so that run is only near."""
    mesh, share = init_device_mesh("cpu", (RANK_COUNT,)), (dist.get_rank(), RANK_COUNT)
    start = whole(network().parameters())
    for keywords, tolerance in [
        ({"validation": "none"}, 1e-9),
        ({"validation": "full", "ema_decay": 0.5}, 1e-9),
        ({"state_precision": "int8"}, 0.25),
    ]:
        ends = []
        for model, own in [
            (network(), ()),
            (sharded(mesh, network()), share),
            (replicated(mesh, network()), share),
        ]:
            train(model, optimizer := muon_with_adamw(model, **keywords), range(3), *own)
            with (
                optimizer.averaged_parameters() if optimizer.ema_decay else contextlib.nullcontext()
            ):
                pairs = zip(whole(model.parameters()), start, strict=True)
                ends.append(torch.cat([(end - first).flatten() for end, first in pairs]))
        assert all((each - ends[0]).norm() < tolerance * ends[0].norm() for each in ends[1:])


@scenario
def a_scaler_under_ddp(_):
    model, scaler = DistributedDataParallel(network()), torch.amp.GradScaler("cpu", 1024)
    optimizer = muon_with_adamw(model, **OPTIONS)
    for step, factor in [(0, 1), (1, torch.inf), (1, 1), (2, 1)]:
        backward(model, step, dist.get_rank(), RANK_COUNT)
        for parameter in model.parameters():
            parameter.grad = scaler.scale(factor * parameter.grad)
        scaler.step(optimizer)
        scaler.update()
    assert_matches_one_process(model, 3)


def main(rank, folder):
    warnings.filterwarnings("error", "skipped a step")
    with joined(rank, folder, RANK_COUNT):
        for name, function in SCENARIOS.items():
            function(folder)
            print(f"{name} passed", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
