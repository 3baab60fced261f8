"""What a step has to know of `torch.amp.GradScaler`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch


def has_float16(groups: Iterable[Mapping[str, Any]]) -> bool:
    """The scaler cannot unscale such gradients itself."""
    return any(each.dtype is torch.float16 for group in groups for each in group["params"])


class Attempts:
    """Counts the scaler's skips, of which it tells an optimizer nothing.

    Before each step it asks who is to unscale. So a question that no step followed was a skip.
    """

    def __init__(self) -> None:
        self._progress = self._skips_in_a_row = -1

    def note_question(self, progress: int) -> None:
        """`progress` is a number that every step changes."""
        self._skips_in_a_row = self._skips_in_a_row + 1 if progress == self._progress else 0
        self._progress = progress

    def are_used_up(self, limit: int | None) -> bool:
        return limit is not None and self._skips_in_a_row >= limit
