"""Takes the pieces of each matrix to one rank, and that rank's result back to all the others."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from pyrift._arrays.torch_private import copy_each
from pyrift.torch._optimizer.member import Member
from pyrift.torch._ranks.cuts import Spread, cost_of, deal

# A round ends once it has a matrix for each rank, and this many elements for each.
ROUND_ELEMENTS = 1 << 24


class Matrix(NamedTuple):
    """A parameter that Muon steps: one matrix, or a stack of them."""

    member: Member
    spread: Spread
    is_stacked: bool

    @property
    def cost(self) -> int:
        return cost_of(self.member.parameter.shape, self.is_stacked)


Piece = tuple[Matrix, Tensor]


class Scratch:
    """Tensors whose common memory exists only during a step."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._memory = torch.empty(0, dtype=dtype, device=device)
        self._used = 0

    def take(self, count: int) -> Tensor:
        self._used += count
        if self._used > len(self._memory):
            self._memory.resize_(self._used)  # earlier views follow, since they share its storage
        return self._memory[self._used - count : self._used]

    def rewind(self) -> None:
        """What is taken next overlaps what was taken before."""
        self._used = 0

    def allocate(self) -> None:
        if not (storage := self._memory.untyped_storage()).nbytes():
            storage.resize_(self._memory.nbytes)

    def free(self) -> None:
        self._memory.untyped_storage().resize_(0)


def _views(scratch: Scratch, shapes: Sequence[Sequence[int]]) -> tuple[Tensor, list[Tensor]]:
    """A flat tensor, and one of each shape inside it."""
    counts = list(map(math.prod, shapes))
    flat = scratch.take(sum(counts))
    return flat, list(map(Tensor.view, flat.split_with_sizes(counts), shapes)) if shapes else []


class _Mending:
    """Undoes one cut: each rank of it gets all the pieces of a share of the matrices."""

    def __init__(
        self, pieces: Sequence[Piece], level: int, group: ProcessGroup, scratch: Scratch
    ) -> None:
        self._group = group
        shares = deal([matrix.cost for matrix, _ in pieces], group.size())
        self._pieces = [pieces[index][1] for share in shares for index in share]
        self._near, self._near_views = _views(scratch, [each.shape for each in self._pieces])
        self._near_counts = [sum(pieces[index][1].numel() for index in share) for share in shares]

        own = [pieces[index] for index in shares[group.rank()]]
        cuts = [matrix.spread.cuts[level] for matrix, _ in own]
        shapes = [
            (*piece.shape[: cut.axis], sum(cut.lengths), *piece.shape[cut.axis + 1 :])
            for (_, piece), cut in zip(own, cuts, strict=True)
        ]
        _, wholes = _views(scratch, shapes)
        self.mended = [(matrix, whole) for (matrix, _), whole in zip(own, wholes, strict=True)]
        places = [
            w.split_with_sizes(cut.lengths, cut.axis) for w, cut in zip(wholes, cuts, strict=True)
        ]
        ranks = range(group.size())
        self._places = [each[rank] for rank in ranks for each in places]
        self._far, self._far_views = _views(scratch, [each.shape for each in self._places])
        self._far_counts = [sum(each[rank].numel() for each in places) for rank in ranks]

    def gather(self) -> None:
        copy_each(self._near_views, self._pieces)
        counts = self._far_counts, self._near_counts
        dist.all_to_all_single(self._far, self._near, *counts, group=self._group)
        copy_each(self._places, self._far_views)

    def scatter(self) -> None:
        copy_each(self._far_views, self._places)
        counts = self._near_counts, self._far_counts
        dist.all_to_all_single(self._near, self._far, *counts, group=self._group)
        copy_each(self._pieces, self._near_views)


def _shares(matrices: Sequence[Matrix], copy_count: int, piece_count: int) -> list[list[Matrix]]:
    """Divides the matrices between the replicas, each of which is cut over `piece_count` ranks.

    The work is balanced over all the ranks. Each replica's share has its costliest matrix first.
    """
    hands = deal([matrix.cost for matrix in matrices], copy_count * piece_count)
    shares = (
        [matrices[n] for hand in hands[c::copy_count] for n in hand] for c in range(copy_count)
    )
    return [sorted(share, key=lambda matrix: -matrix.cost) for share in shares]


def _rounds(pieces: Sequence[Piece], rank_count: int) -> Iterator[list[Piece]]:
    batch, count = [], 0
    for matrix, piece in pieces:
        batch.append((matrix, piece))
        count += matrix.member.parameter.numel()
        if count >= rank_count * ROUND_ELEMENTS and len(batch) % rank_count == 0:
            yield batch
            batch, count = [], 0
    if batch:
        yield batch


class Convoy:
    """Matrices of one type and device that are spread over the same ranks in the same way.

    Ranks that hold copies divide the matrices between them, and broadcast the results. Ranks that
    hold pieces of those exchange them in rounds, so that the workspace is bounded.
    """

    def __init__(self, matrices: Sequence[Matrix], directions: Scratch, workspace: Scratch) -> None:
        spread = matrices[0].spread
        piece_count = math.prod(cut.group.size() for cut in spread.cuts)
        shares = _shares(matrices, math.prod(g.size() for g in spread.copies), piece_count)
        flat = directions.take(sum(map(_element_count, shares)))
        dealt = [matrix for share in shares for matrix in share]
        parts = flat.split_with_sizes([matrix.member.value.numel() for matrix in dealt])
        # Each is laid out as its value is.
        self.directions = {
            matrix.member: part.as_strided(matrix.member.value.shape, matrix.member.strides)
            for matrix, part in zip(dealt, parts, strict=True)
        }
        self._broadcasts: list[tuple[ProcessGroup, Sequence[Tensor]]] = []
        for group in spread.copies:
            n = len(shares) // group.size()
            by_rank = [shares[rank * n : (rank + 1) * n] for rank in range(group.size())]
            parts = flat.split_with_sizes([sum(map(_element_count, each)) for each in by_rank])
            self._broadcasts.insert(0, (group, parts))
            shares, flat = by_rank[group.rank()], parts[group.rank()]

        own = [(matrix, self.directions[matrix.member]) for matrix in shares[0]]
        self._rounds: list[tuple[list[_Mending], list[Piece]]] = []
        for pieces in _rounds(own, piece_count) if spread.cuts else [own]:
            workspace.rewind()
            mendings = []
            for level, cut in enumerate(spread.cuts):
                if pieces:  # or the other ranks of this cut have none either
                    mendings.append(_Mending(pieces, level, cut.group, workspace))
                    pieces = mendings[-1].mended
            self._rounds.append((mendings, pieces))

    def travel(self, work: Callable[[list[Piece]], None]) -> None:
        """`work` changes whole matrices in place. It must not raise, or other ranks would wait."""
        for mendings, wholes in self._rounds:
            for mending in mendings:
                mending.gather()
            work(wholes)
            for mending in reversed(mendings):
                mending.scatter()
        for group, parts in self._broadcasts:
            for rank, part in enumerate(parts):
                if len(part):
                    dist.broadcast(part, group=group, group_src=rank)


def _element_count(matrices: Sequence[Matrix]) -> int:
    return sum(matrix.member.value.numel() for matrix in matrices)
