"""Keeps the copies that sharding makes of the parameters in step with a write outside `step()`."""

import gc
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from pyrift._arrays.torch_private import free_gathered_values, is_flat_shard
from pyrift.torch._optimizer.names import parameters_in
from pyrift.torch._tensors import is_distributed


def drop_gathered_copies(parameters: Sequence[Tensor], model: Module | None) -> None:
    """After a forward pass with no backward, either FSDP keeps whole parameters for the next."""
    is_flat = any(map(is_flat_shard, parameters))
    if not (is_flat or any(map(is_distributed, parameters))):
        return
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    # A parameter does not say which module it belongs to, and a wrapper may be outside the model.
    candidates: Iterable[Any] = gc.get_objects() if model is None or is_flat else model.modules()
    for each in candidates:
        if issubclass(type(each), FSDPModule):
            each.reshard()
        elif issubclass(type(each), FullyShardedDataParallel):
            free_gathered_values(each)


def send_share_to_all(zero: Any, share: Sequence[Tensor]) -> None:
    """Under ZeroRedundancyOptimizer each rank writes its own `share`, and needs the others' too."""
    everyone, group = parameters_in(zero.param_groups), zero.process_group
    own = set(map(id, share))
    ranks = [dist.get_rank() * (id(parameter) in own) for parameter in everyone]
    owners = torch.tensor(ranks, device=everyone[0].device)
    dist.all_reduce(owners, group=group)
    for parameter, owner in zip(everyone, owners.tolist(), strict=True):
        dist.broadcast(parameter.detach(), owner, group=group)
