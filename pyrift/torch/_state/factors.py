"""The state of a rule that keeps a matrix's second moment as the means of its rows and columns."""

import torch
from torch import Tensor

from pyrift._arrays.torch_private import is_flat_shard
from pyrift._optimizer.description import FACTORS, shape_of_factor
from pyrift.errors import InvalidArgumentError
from pyrift.torch._callers import enclosing_deepspeed
from pyrift.torch._tensors import is_distributed, local, memory_order


def twin_for(key: str, parameter: Tensor) -> Tensor:
    """A tensor with the shape, layout and placement that a field of the parameter's state has."""
    if key not in FACTORS:
        return parameter
    value = local(parameter)
    shape = shape_of_factor(tuple(value.shape), FACTORS[key])
    twin = torch.empty_permuted(shape, memory_order(value), device=value.device)
    if not is_distributed(parameter):
        return twin
    from torch.distributed.tensor import DTensor  # slow to import, but already imported

    return DTensor.from_local(twin, parameter.device_mesh)


def _is_split(parameter: Tensor) -> bool:
    if not is_distributed(parameter):
        return is_flat_shard(parameter) or enclosing_deepspeed() is not None
    pairs = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
    return any(ranks > 1 and not placement.is_replicate() for placement, ranks in pairs)


def check_whole(rule: str, parameter: Tensor, name: str) -> None:
    """Even a shard that holds whole rows needs sums over the other shards, which librift lacks."""
    if _is_split(parameter):
        raise InvalidArgumentError(
            f"{rule} sums over whole tensors, but {name!r} is sharded or flattened. Keep it whole, "
            "as DistributedDataParallel and ZeroRedundancyOptimizer do, or shard it under "
            'AdamW with state_precision="int8"'
        )


def check_factorable(rule: str, parameter: Tensor, name: str) -> None:
    if parameter.is_complex():  # the error is torch's
        raise RuntimeError(f"{rule} does not support complex parameters, such as {name!r}")
    check_whole(rule, parameter, name)
