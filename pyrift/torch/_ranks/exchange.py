"""Muon across ranks: each whole matrix is orthogonalised once, by one of those that hold it."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from pyrift._arrays.views import ABSENT
from pyrift._ffi.native import check, ffi, lib
from pyrift._optimizer.multiplier import orthogonalize
from pyrift.torch._optimizer.handle import Handle, empty_handle
from pyrift.torch._optimizer.member import Member
from pyrift.torch._ranks.convoy import Convoy, Matrix, Piece, Scratch
from pyrift.torch._ranks.cuts import spread_of
from pyrift.torch._ranks.ranks import Ranks
from pyrift.torch._settings import Setting
from pyrift.torch._tensors import placement_of, row_of

Attempt = Callable[[Callable[[], object]], None]  # notes a failure, and does not raise


class Exchange:
    """Plans and allocates before the ranks first meet, so that later only the products can fail."""

    def __init__(
        self,
        handles: Sequence[Handle],
        members: Sequence[Member],
        parameters: Sequence[torch.Tensor],
        settings: Sequence[Setting],
        extras: Mapping[str, Any],
        ranks: Ranks,
    ) -> None:
        """`parameters` are all of the optimizer's."""
        self._handles, self._settings, self._replicas = handles, settings, ranks.replicas
        self._numbers = _numbered_by_placement(parameters)
        # A rank may be dealt a matrix of which it has no element, and so no handle for its group.
        self.workers = {
            device: empty_handle(settings, extras, device)
            for device in {member.device for member in members}
        }
        self._members = members
        self._statuses: bytes | None = None
        self._scratches: list[Scratch] = []

    def prepare(self, statuses: bytes) -> None:
        """`statuses` has a 0 for each member that has no gradient."""
        if statuses != self._statuses:
            self._statuses = None
            with torch.inference_mode(False):
                self._plan(compress(self._members, statuses))
            self._statuses = statuses
        for scratch in self._scratches:
            scratch.allocate()
        for worker in self.workers.values():
            worker.follow_stream()

    def _plan(self, stepped: Iterable[Member]) -> None:
        by_route: dict[tuple[Any, ...], list[Matrix]] = defaultdict(list)
        for member in sorted(stepped, key=attrgetter("position")):  # the same on every rank
            is_stacked = self._settings[member.group].flags["stacked"]
            spread = spread_of(member.parameter, member.name, is_stacked, self._replicas)
            dtype = torch.float64 if member.value.dtype is torch.float64 else torch.bfloat16
            route = dtype, member.device, spread.copies, tuple(cut.group for cut in spread.cuts)
            by_route[route].append(Matrix(member, spread, is_stacked))
        workspaces = {route[:2]: Scratch(*route[:2]) for route in by_route}
        self._scratches, self._convoys = list(workspaces.values()), []
        for route, matrices in by_route.items():
            self._scratches.append(directions := Scratch(*route[:2]))
            self._convoys.append(Convoy(matrices, directions, workspaces[route[:2]]))
        directions_of = {m: d for convoy in self._convoys for m, d in convoy.directions.items()}
        self._directions = [list(map(directions_of.get, h.members)) for h in self._handles]
        self.checksum = sum(_checksum(matrices, self._numbers) for matrices in by_route.values())

    def run(self, tally: Any, attempt: Attempt) -> None:
        """Leaves each handle its directions. Comes between the survey's sum and the verdict."""
        for handle, directions in zip(self._handles, self._directions, strict=True):
            attempt(functools.partial(_look_ahead, handle, directions, tally))
        for convoy in self._convoys:
            convoy.travel(lambda wholes: attempt(lambda: self._orthogonalize(wholes)))

    def _orthogonalize(self, wholes: list[Piece]) -> None:
        if matrices := [(whole, matrix.member.group) for matrix, whole in wholes if whole.numel()]:
            orthogonalize(self.workers[matrices[0][0].device].pointer, matrices)

    def release(self) -> None:
        for scratch in self._scratches:
            scratch.free()


def _look_ahead(handle: Handle, directions: Sequence[torch.Tensor | None], tally: Any) -> None:
    rows = ffi.new("rt_array[]", [ABSENT if each is None else row_of(each) for each in directions])
    check(lib.rt_adam_look_ahead(handle.pointer, tally, rows, len(rows), ffi.new("int32_t*")))


def _numbered_by_placement(parameters: Sequence[torch.Tensor]) -> dict[int, int]:
    """Numbers by id that the ranks of a mesh agree on, whatever else each of them steps."""
    alike: dict[object, list[int]] = defaultdict(list)
    for parameter in parameters:
        alike[placement_of(parameter)].append(id(parameter))
    return {key: number for keys in alike.values() for number, key in enumerate(keys)}


def _checksum(matrices: Sequence[Matrix], numbers: Mapping[int, int]) -> int:
    """Adds up to 0 over the ranks if they all mean to exchange the same things."""
    members, spread = [matrix.member for matrix in matrices], matrices[0].spread
    wholes = [(numbers[id(m.parameter)], m.parameter.shape, m.parameter.dtype) for m in members]
    layouts = [member.strides for member in members]  # copies are broadcast as they lie
    facts = [(group, layouts) for group in spread.copies] + [(cut.group, []) for cut in spread.cuts]
    total = 0
    for group, more in facts:
        text = repr((dist.get_process_group_ranks(group), wholes, more))
        total += zlib.crc32(text.encode()) * (1 if group.rank() else 1 - group.size())
    return total
