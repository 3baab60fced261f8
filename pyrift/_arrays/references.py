"""Tells whether anything but its container refers to an object."""

import sys
from collections.abc import Iterable, Iterator
from itertools import repeat
from operator import gt

(_ONE_HOLDER,) = map(sys.getrefcount, [object()])


def are_held(items: Iterable[object]) -> Iterator[bool]:
    """`items` must keep no reference of its own. A view of a NumPy array refers to the array."""
    return map(gt, map(sys.getrefcount, items), repeat(_ONE_HOLDER))
