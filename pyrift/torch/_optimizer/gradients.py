"""The table of gradients that a step reads."""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor

from pyrift._arrays.reader import ABSENT, LEFT, indices_left, locate
from pyrift._arrays.views import Row
from pyrift._ffi.native import ffi, lib
from pyrift.torch._optimizer.member import Member
from pyrift.torch._optimizer.sparse import as_rows
from pyrift.torch._ranks.ranks import Placed
from pyrift.torch._tensors import row_of

_gradient_of = attrgetter("grad")
_EMPTY = 1, 0, lib.RT_FLOAT32  # any address but the null one, which librift takes for no gradient


class Gradients:
    """`table` has an rt_array per member. Only those that the reader leaves are examined here."""

    def __init__(
        self,
        members: Sequence[Member],
        parameters: Sequence[Tensor],
        takes_sparse: bool,
        keeps_rows: bool,
    ) -> None:
        """`parameters` are all of the optimizer's. Only `keeps_rows` leaves gradients sparse."""
        self._keeps_rows = takes_sparse and keeps_rows
        self.members, self._takes_sparse = members, takes_sparse
        enlisted = {member.position for member in members}
        self._parameters = [member.parameter for member in members]
        self._parameters += (each for n, each in enumerate(parameters) if n not in enlisted)
        self._layouts = b"".join(map(Member.gradient_layout, members))
        self.table = ffi.new("rt_array[]", len(parameters))
        self._buffer = ffi.buffer(self.table)
        self._note_presence(bytes(len(parameters)))
        # Gradients and their copies, until the step has been queued: a thread may clear a .grad.
        self.held: list[Any] = []

    def read(self, placed: Placed) -> bool:
        """Takes each parameter's `.grad`. False if one that is no member has a gradient."""
        gradients = list(map(_gradient_of, self._parameters))
        if placed:
            gradients = list(map(placed.get, map(id, self._parameters), gradients))
        self.held = gradients
        statuses, _ = locate(gradients, self._layouts, self._buffer, False)
        if statuses != self.statuses and not self._note_presence(statuses):
            return False
        if LEFT in statuses:
            for row in indices_left(statuses):
                self.table[row], held = self._examine(self.members[row], gradients[row])
                self.held.append(held)
        return True

    def _examine(self, member: Member, gradient: Tensor) -> tuple[Row, object]:
        """The gradient's rt_array, and what that needs kept alive."""
        if self._keeps_rows and (rows := as_rows(member, gradient)):
            return rows
        flat = member.flat_gradient(gradient, self._takes_sparse)
        return row_of(flat) if flat.numel() else _EMPTY, flat

    def _note_presence(self, statuses: bytes) -> bool:
        own = statuses[: len(self.members)]
        if LEFT in statuses[len(own) :]:
            return False
        self.stepped = (np.frombuffer(own, np.uint8) != ABSENT).astype(np.float32)
        self.stepped_parameters = list(compress(self._parameters, own))
        self.statuses: bytes = statuses  # 0 for a parameter that has no gradient
        return True
