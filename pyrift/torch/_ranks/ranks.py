"""Who shares a step's norm and verdict, and which gradients each of them counts."""

import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pyrift._ffi.native import ffi
from pyrift.errors import InvalidArgumentError
from pyrift.torch._tensors import is_distributed


class Ranks:
    """The ranks of `shard_group`, or else those of the largest device mesh among the parameters.

    In a mesh, as torch has it, whatever is not sharded is replicated. In a `shard_group`, the
    parameters of each rank, or of each mesh, are their own.
    """

    def __init__(self, parameters: Sequence[Tensor], shard_group: dist.ProcessGroup | None) -> None:
        meshes = dict.fromkeys(p.device_mesh for p in parameters if is_distributed(p))
        self._ranks_of = {mesh: mesh.mesh.flatten().tolist() for mesh in meshes}
        self._first: int | None = None
        self.groups: list[dist.ProcessGroup] = []
        everyone: list[int] = []
        if shard_group is not None:
            self.groups, everyone = [shard_group], dist.get_process_group_ranks(shard_group)
        elif meshes:
            largest = max(meshes, key=lambda mesh: mesh.size())
            self.groups, everyone = largest.get_all_groups(), self._ranks_of[largest]
            self._first = everyone[0]
        elif any(getattr(parameter, "_fsdp_flattened", False) for parameter in parameters):
            raise InvalidArgumentError(
                "FullyShardedDataParallel does not tell who has the other shards: pass the ranks "
                "that it shards over as shard_group, or use fully_shard"
            )
        if not all(set(ranks) <= set(everyone) for ranks in self._ranks_of.values()):
            raise InvalidArgumentError("pass a shard_group that covers every parameter's mesh")

    def is_replica(self, parameter: Tensor, name: str) -> bool:
        """Whether another rank counts this part of the gradient."""
        if not is_distributed(parameter):
            return self._first is not None and self._first != dist.get_rank()
        mesh, placements = parameter.device_mesh, parameter.placements
        if any(placement.is_partial() for placement in placements):
            raise InvalidArgumentError(f"{name!r} is Partial; it must be sharded or replicated")
        if self._first is not None and self._first not in self._ranks_of[mesh]:
            return True
        pairs = zip(placements, mesh.get_coordinate() or (), strict=False)
        return any(placement.is_replicate() and index > 0 for placement, index in pairs)

    def add_up(self, numbers: Any) -> None:
        """Sums an array of an rt_tally over the ranks, in place."""
        for group in self.groups:
            own = torch.frombuffer(ffi.buffer(numbers), dtype=torch.float64)
            shared = own if "cpu:" in dist.get_backend_config(group) else own.cuda()
            dist.all_reduce(shared, group=group)
            own.copy_(shared)


def group_of_enclosing_zero() -> dist.ProcessGroup | None:
    """The ranks of the ZeroRedundancyOptimizer that is calling, if one is.

    It passes its optimizer a share of the parameters and no word of the rest. Only the call stack
    tells, and without it each rank would clip and skip by its own share.
    """
    # The package is slow to import, and whoever uses the class has imported it.
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    if zero is None:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        # Reading f_locals keeps a copy of them alive, so other frames are left alone.
        if frame.f_globals.get("__name__") == zero.__module__:
            caller = frame.f_locals.get("self")
            if isinstance(caller, zero):
                group: dist.ProcessGroup = caller.process_group
                return group
    return None
