"""The optimizer under every rule, and what ties its parameters to librift."""

from dataclasses import dataclass
from typing import Self

from torch.distributed import ProcessGroup


@dataclass
class _Shared:
    """A deep copy of an optimizer talks to the same ranks."""

    group: ProcessGroup | None

    def __deepcopy__(self, memo: object) -> Self:
        return self
