"""Tells whether anything but its container refers to an object."""

import sys
from collections.abc import Iterable, Iterator
from itertools import repeat
from operator import gt

(_ONE_HOLDER,) = map(sys.getrefcount, [object()])


def are_held(items: Iterable[object]) -> Iterator[bool]:
    """For each item, whether it has a reference besides that of one container.

    An iterator over the container must add none. A view of a NumPy array counts as a reference.
    """
    return map(gt, map(sys.getrefcount, items), repeat(_ONE_HOLDER))
