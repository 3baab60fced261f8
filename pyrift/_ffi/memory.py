"""What librift does for memory that others use: huge pages, and spilling."""

import os
from typing import Any

from pyrift._arrays.views import Device
from pyrift._ffi.native import check, ffi, lib, query

WORTH_HUGE_PAGES = 1 << 20  # elements


def advise_huge_pages(array: Any, address: int) -> None:
    """NumPy does this for what it allocates, but torch does not."""
    check(lib.rt_advise_huge_pages(ffi.cast("void*", address), array.nbytes))


def spilled_bytes(device: Device, place: str, size: int) -> Any:
    """A zeroed buffer from rt_spill_allocate, which is released with its last user."""
    memory = query("void*", lib.rt_spill_allocate, device, os.fsencode(place), size)
    owner = ffi.gc(memory, lambda memory: lib.rt_spill_release(device, memory, size))
    return ffi.buffer(owner, size)
