"""Who shares a step's norm and verdict, and which gradients each of them counts."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from pyrift._arrays.torch_private import allows_uneven_inputs, is_flat_shard
from pyrift.errors import InvalidArgumentError
from pyrift.torch._tensors import is_distributed

Placed = dict[int, Tensor]  # gradients that stand in for `.grad`, by the id of their parameter


def place_gradients(parameters: Iterable[Tensor]) -> Placed:
    """Redistributes the gradients that are placed otherwise than their values.

    That may be a collective, so every rank calls this once per step, before anything can fail.
    """
    return {
        id(parameter): gradient.redistribute(placements=parameter.placements).detach()
        for parameter in parameters
        if is_distributed(parameter)
        and is_distributed(gradient := parameter.grad)
        and gradient.placements != parameter.placements
        and gradient.device_mesh == parameter.device_mesh
        and not any(placement.is_partial() for placement in parameter.placements)
    }


class Ranks:
    """The ranks of `shard_group`, or else those of the largest device mesh among the parameters.

    In a mesh, as torch has it, whatever is not sharded is replicated. In a `shard_group`, the
    parameters of each rank, or of each mesh, are their own.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        shard_group: dist.ProcessGroup | None,
        model: Module | None = None,
    ) -> None:
        """With no mesh or `shard_group`, it takes those of a DistributedDataParallel in `model`."""
        self._wrapper: DistributedDataParallel | None = None
        self.replicas: dist.ProcessGroup | None = None
        meshes = dict.fromkeys(p.device_mesh for p in parameters if is_distributed(p))
        self._ranks_of = {mesh: mesh.mesh.flatten().tolist() for mesh in meshes}
        self._first: int | None = None  # counts what is taken to be replicated
        self.groups: list[dist.ProcessGroup] = []
        everyone: list[int] = []
        if shard_group is not None:
            self.groups, everyone = [shard_group], dist.get_process_group_ranks(shard_group)
        elif meshes:
            largest = max(meshes, key=lambda mesh: mesh.size())
            self.groups, everyone = largest.get_all_groups(), self._ranks_of[largest]
            self._first = everyone[0]
        elif any(map(is_flat_shard, parameters)):
            raise InvalidArgumentError(
                "FullyShardedDataParallel does not tell who has the other shards: pass the ranks "
                "that it shards over as shard_group, or use fully_shard"
            )
        elif model is not None and (wrapper := _wrapper_of(parameters, model)) is not None:
            self._wrapper, self.replicas = wrapper, (group := wrapper.process_group)
            self.groups, everyone = [group], dist.get_process_group_ranks(group)
            self._first = everyone[0]
        if not all(set(ranks) <= set(everyone) for ranks in self._ranks_of.values()):
            raise InvalidArgumentError("pass a shard_group that covers every parameter's mesh")
        self._size = len(everyone)
        # A script need not set the current GPU, and then it is the first one on every rank.
        gpus = (p.device for p in parameters if p.is_cuda) if self.groups else ()
        self._gpu = next(iter(gpus), None)

    def are_all_there(self) -> bool:
        """False once DistributedDataParallel is under a `Join`, which lets a rank stop early."""
        return self._wrapper is None or not allows_uneven_inputs(self._wrapper)

    def is_replica(self, parameter: Tensor, name: str) -> bool:
        """Whether another rank counts this part of the gradient."""
        if not self.groups:
            return False
        if is_distributed(parameter) and any(each.is_partial() for each in parameter.placements):
            raise InvalidArgumentError(
                f"{name!r} is Partial; redistribute it, so that it is sharded or replicated"
            )
        return _is_replica_in_mesh(parameter) or not self._includes_first(parameter)

    def _includes_first(self, parameter: Tensor) -> bool:
        if is_distributed(parameter):
            return self._first is None or self._first in self._ranks_of[parameter.device_mesh]
        return self._first in (None, dist.get_rank())

    def weights_of_copies(self, parameter: Tensor) -> tuple[float, float]:
        """For a parameter that is only taken to be replicated, having a smaller mesh or none.

        Summed over the ranks, its squared gradient times the first weight is that of the copy that
        counts, and times the second the mean of all copies. Both are 0 for any other parameter.
        """
        spread = parameter.device_mesh.size() if is_distributed(parameter) else 1
        if self._first is None or spread == self._size or _is_replica_in_mesh(parameter):
            return 0, 0
        return self._includes_first(parameter), spread / self._size

    def add_up(self, numbers: Sequence[float]) -> list[float]:
        """Sums over the ranks."""
        if not self.groups:
            return list(numbers)
        shared = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        for group in self.groups:
            shared = shared.to(self._device_for(group))
            dist.all_reduce(shared, group=group)
        return shared.tolist()

    def add_up_in_place(self, numbers: Tensor) -> None:
        """With NCCL, in the order of the stream and with no wait."""
        for group in self.groups:
            dist.all_reduce(numbers, group=group)

    def _device_for(self, group: dist.ProcessGroup) -> torch.device:
        if "cpu:" in dist.get_backend_config(group):
            return torch.device("cpu")
        return self._gpu or group.bound_device_id or torch.device("cuda")


def _wrapper_of(parameters: Sequence[Tensor], model: Module) -> DistributedDataParallel | None:
    """The one that gives several ranks the same gradients for all the parameters, in every step."""
    for each in model.modules():
        if isinstance(each, DistributedDataParallel) and each.process_group.size() > 1:
            is_partial = each.parameters_to_ignore or allows_uneven_inputs(each)
            if not is_partial and set(map(id, parameters)) <= set(map(id, each.parameters())):
                return each
    return None


def _is_replica_in_mesh(parameter: Tensor) -> bool:
    if not is_distributed(parameter):
        return False
    pairs = zip(parameter.placements, parameter.device_mesh.get_coordinate() or (), strict=False)
    return any(placement.is_replicate() and index > 0 for placement, index in pairs)
