"""Hands librift a sparse gradient as the list of rows that it is."""

import math

import torch
from torch import Tensor

from pyrift._arrays.sparse import row_of_sparse
from pyrift._arrays.torch_private import sparse_parts
from pyrift._arrays.views import Row
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.member import Member
from pyrift.torch._tensors import TYPE_CODES, check_memory, is_distributed, is_laid_out, row_of

# Each listed row costs about as much as this many elements of a dense gradient.
_ELEMENTS_PER_ROW = 16


def as_rows(member: Member, gradient: Tensor) -> tuple[Row, object] | None:
    """The gradient's rt_array and what that needs kept alive, or None if it is to be made dense."""
    if type(gradient) is not Tensor or not gradient.is_sparse or is_distributed(member.parameter):
        return None
    value = member.value
    if not (
        (gradient.shape, gradient.device) == (value.shape, value.device)
        and gradient.dtype in TYPE_CODES
        and gradient.is_complex() == value.is_complex()
        and value.is_contiguous()
    ):
        return None
    indices, rows = sparse_parts(gradient)
    axes, count = indices.shape
    if not axes or count * _ELEMENTS_PER_ROW > value.numel():
        return None
    indices = indices.cpu()
    if axes > 1:
        lengths = torch.tensor(value.shape[:axes], device="cpu")[:, None]
        if ((indices < 0) | (indices >= lengths)).any():
            raise InvalidArgumentError(f"the gradient of {member.name!r} has an index out of range")
        steps = [math.prod(value.shape[axis + 1 : axes]) for axis in range(axes)]
        indices = (indices * torch.tensor(steps, device="cpu")[:, None]).sum(0)
    indices = indices.contiguous()
    check_memory(rows, f"the gradient of {member.name!r}")
    if not (rows.is_contiguous() and is_laid_out(rows, rows.stride())):
        rows = torch.empty_like(rows, memory_format=torch.contiguous_format).copy_(rows.detach())
    width, size = math.prod(value.shape[axes:]) << value.is_complex(), row_of(value)[1]
    row, struct = row_of_sparse(indices.data_ptr(), count, width, row_of(rows), size)
    return row, (struct, indices, rows)
