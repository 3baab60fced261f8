"""Whether a loss may make the host wait for a GPU."""

from typing import Any

from torch import Tensor
from torch.cuda import is_current_stream_capturing


def may_wait(first: Tensor, options: dict[str, Any]) -> bool:
    """Only losses with labels have the option, and torch leaves it out when it is the default."""
    return bool(options.get("wait", True)) and not (first.is_cuda and is_current_stream_capturing())
