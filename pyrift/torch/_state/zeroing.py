"""Zeroes new state, which on the CPU is mostly the work of faulting its pages in."""

from torch import Tensor

from pyrift._arrays.reader import indices_left, locate, pack_any_layout
from pyrift._arrays.torch_private import zero_each
from pyrift._arrays.views import HOST
from pyrift._ffi.native import ffi, lib
from pyrift._gradients.clipping import call_on_gradients

_TORCHS_GRAIN = 1 << 15  # torch zeroes a smaller tensor on one thread


def zero_state(tensors: list[Tensor]) -> None:
    """librift shares the small tensors of floats among its threads, and torch takes the rest."""
    small, others = list[Tensor](), list[Tensor]()
    for tensor in tensors:
        (small if tensor.numel() < _TORCHS_GRAIN else others).append(tensor)
    if sum(map(Tensor.numel, small)) > _TORCHS_GRAIN:
        table, nothing = (ffi.new("rt_array[]", len(small)) for _ in range(2))
        statuses, _ = locate(small, pack_any_layout(HOST), ffi.buffer(table), True)
        # librift has no call that only zeroes arrays, but a mean of absent gradients writes zeros.
        mean_of_nothing = nothing, 1.0, ffi.new("double*")
        names = [""] * len(small)
        call_on_gradients(lib.rt_accumulate_gradients, names, table, HOST, (), *mean_of_nothing)
        small = [small[index] for index in indices_left(statuses)]
    zero_each(small + others)
