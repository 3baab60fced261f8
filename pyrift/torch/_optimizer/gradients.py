"""The table of gradients that a step reads."""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

import numpy as np
from torch import Tensor

from pyrift._arrays.torch_private import remember_forms
from pyrift._ffi.native import ffi
from pyrift.torch._optimizer.member import Member
from pyrift.torch._tensors import look_sound, row_of


class Gradients:
    """`table` has an rt_array per member.

    Gradients are examined one by one only when their forms change. Until then, those that librift
    could take as they were need no more than their new addresses.
    """

    def __init__(self, members: Sequence[Member], takes_sparse: bool) -> None:
        self._members, self._takes_sparse = members, takes_sparse
        self.table = ffi.new("rt_array[]", len(members))
        words = np.frombuffer(ffi.buffer(self.table), np.uintp)
        self._address_column = words[:: ffi.sizeof("rt_array") // words.itemsize]
        self._is_present: list[bool] | None = None
        self._addresses: list[int] = []
        # Gradients and their copies, until the step has been queued: a thread may clear a .grad.
        self.held: list[Any] = []

    def read(self, gradients: list[Any]) -> bool:
        """Takes each parameter's `.grad`. False if one that is no member has a gradient."""
        self.held = gradients.copy()
        is_present = list(map(is_not, gradients, repeat(None)))
        if is_present != self._is_present or not self._read_direct(gradients):
            return self._examine(gradients, is_present)
        for row in self._indirect_rows:
            self._take(row, gradients)
        return True

    def _read_direct(self, gradients: list[Any]) -> bool:
        direct = list(compress(gradients, self._is_direct))
        if not self._have_same_forms(*direct):
            return False
        addresses = list(map(Tensor.data_ptr, direct))
        if addresses != self._addresses:
            if not look_sound(direct, addresses):
                return False
            self._address_column[self._direct_rows] = self._addresses = addresses
        return True

    def _take(self, row: int, gradients: list[Any]) -> bool:
        """Fills in a row, and tells whether it points at the gradient itself."""
        member = self._members[row]
        gradient = gradients[member.position]
        flat = member.flat_gradient(gradient, self._takes_sparse)
        self.table[row] = row_of(flat)
        if flat is not gradient:
            self.held.append(flat)
        return flat is gradient and not member.is_empty

    def _examine(self, gradients: list[Any], is_present: list[bool]) -> bool:
        self._is_present = None
        stepped = [is_present[member.position] for member in self._members]
        if sum(stepped) != sum(is_present):
            return False
        self._address_column[:] = 0
        self._is_direct = [False] * len(gradients)
        self._indirect_rows: list[int] = []
        direct_rows = {}
        for row, member in compress(enumerate(self._members), stepped):
            if self._take(row, gradients):
                self._is_direct[member.position] = True
                direct_rows[member.position] = row
            else:
                self._indirect_rows.append(row)
        direct = list(compress(gradients, self._is_direct))
        self._direct_rows = np.array([row for _, row in sorted(direct_rows.items())], np.intp)
        self._have_same_forms = remember_forms(direct)
        self._addresses = list(map(Tensor.data_ptr, direct))
        self.stepped = np.array(stepped, np.float32)
        self.stepped_members = list(compress(self._members, stepped))
        self.stepped_parameters = [member.parameter for member in self.stepped_members]
        self._is_present = is_present
        return True
