"""How a parameter's matrices are spread over ranks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.distributed import ProcessGroup

from pyrift.errors import InvalidArgumentError
from pyrift.torch._tensors import is_distributed, local


class Cut(NamedTuple):
    """A dimension of the mesh whose ranks each hold a piece of every matrix."""

    group: ProcessGroup
    axis: int
    lengths: list[int]  # of each rank's piece on that axis, once the earlier cuts are undone


class Spread(NamedTuple):
    copies: tuple[ProcessGroup, ...]  # the ranks of each hold the same piece
    cuts: tuple[Cut, ...]


def spread_of(
    parameter: Tensor, name: str, is_stacked: bool, replicas: ProcessGroup | None
) -> Spread:
    """`replicas` are the ranks that have a copy of each plain tensor.

    Pieces are put together in the order of their ranks, which need not be the order of their rows
    or columns. Orthogonalising commutes with reordering those, so only the lengths matter.
    """
    if not is_distributed(parameter):
        return Spread((replicas,) if replicas else (), ())
    mesh, placements = parameter.device_mesh, parameter.placements
    if (coordinate := mesh.get_coordinate()) is None:
        return Spread((), ())
    lengths = _lengths_on_mesh(parameter.shape, placements, mesh.shape)
    if lengths is None or tuple(lengths[tuple(coordinate)]) != local(parameter).shape:
        raise InvalidArgumentError(
            f"Muon cannot put {name!r} together from {placements} with a piece of shape "
            f"{tuple(local(parameter).shape)}: shard it as torch.chunk does, or replicate it"
        )
    copies, cuts = [], []
    place: list[Any] = list(coordinate)
    for dimension, placement in enumerate(placements):
        group, axis = mesh.get_group(dimension), _axis_of(placement, parameter.dim())
        if group.size() == 1:
            continue
        if axis is None:
            copies.append(group)
        elif not is_stacked or axis >= parameter.dim() - 2:  # or each rank has whole matrices
            along = lengths[(*place[:dimension], slice(None), *place[dimension + 1 :], axis)]
            cuts.append(Cut(group, axis, along.tolist()))
            lengths[..., axis] = lengths[..., axis].sum(dimension, keepdims=True)
    return Spread(tuple(copies), tuple(cuts))


def _axis_of(placement: Any, rank: int) -> int | None:
    return None if placement.is_replicate() else int(placement.dim % rank)


def _lengths_on_mesh(
    shape: Sequence[int], placements: Sequence[Any], mesh_shape: Sequence[int]
) -> np.ndarray | None:
    """The shape of each rank's piece, by its place in the mesh. None for an unknown placement."""
    if not all(each.is_replicate() or hasattr(each, "dim") for each in placements):
        return None
    lengths = np.tile(np.array(shape), (*mesh_shape, 1))
    places = np.indices(mesh_shape)
    # fully_shard cuts what tensor parallelism has cut already, and marks that by a split factor.
    for dimension in sorted(range(len(placements)), key=lambda n: _split_factor(placements[n])):
        if (axis := _axis_of(placements[dimension], len(shape))) is not None:
            whole = lengths[..., axis]
            chunk = -(-whole // mesh_shape[dimension])
            lengths[..., axis] = np.clip(whole - places[dimension] * chunk, 0, chunk)
    return lengths


def _split_factor(placement: Any) -> int:
    return int(getattr(placement, "split_factor", 1))


def cost_of(shape: Sequence[int], is_stacked: bool) -> int:
    """Proportional, roughly, to the work of orthogonalising."""
    sides = shape[-2:] if is_stacked else (shape[0], math.prod(shape[1:]))
    return math.prod(shape) * min(sides)


def deal(costs: Sequence[int], hands: int) -> list[list[int]]:
    """Divides the indices of `costs` into `hands` lists: the costliest first, to the lightest."""
    shares: list[list[int]] = [[] for _ in range(hands)]
    loads = [0] * hands
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        hand = loads.index(min(loads))
        shares[hand].append(index)
        loads[hand] += costs[index]
    return shares
