"""Clipping for those who have to see the clipped gradients."""

from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter

import torch
from torch import Tensor

import pyrift
from pyrift.errors import BackendUnavailableError, InvalidArgumentError, NonFiniteError
from pyrift.torch._compiling import outside_graphs

_gradient_of, _dtype_of = attrgetter("grad"), attrgetter("dtype")


@outside_graphs
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with a norm that cannot overflow on the way.

    librift takes the L2 norm of finite float32 or float64 gradients on one device. Every other
    case is handed to torch. If a gradient is not finite, none is changed: torch's function would
    spread the NaN over all of them, and the step could no longer tell where it began.

    >>> import torch
    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> clip_grad_norm_(weight, 1), weight.grad
    (tensor(5.), tensor([0.6000, 0.8000]))
    """
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = [gradient for gradient in map(_gradient_of, listed) if gradient is not None]
    dtypes = set(map(_dtype_of, gradients))
    is_plain = set(map(type, gradients)) == {Tensor} and dtypes <= {torch.float32, torch.float64}
    if is_plain and float(norm_type) == 2:
        # None of these changes a gradient.
        with suppress(BackendUnavailableError, InvalidArgumentError, NonFiniteError):
            norm = pyrift.clip_gradient_norm(gradients, max_norm)
            if norm > max_norm:
                torch.autograd.graph.increment_version(gradients)
            dtype = torch.float64 if torch.float64 in dtypes else torch.float32
            return torch.tensor(norm, dtype=torch.float64).to(dtype).to(gradients[0].device)
    total = torch.nn.utils.get_total_norm(gradients, norm_type, error_if_nonfinite, foreach)
    if not total.isfinite():  # it may only have overflowed
        wide = (torch.linalg.vector_norm(g, norm_type, dtype=_widest(g)) for g in gradients)
        total = torch.nn.utils.get_total_norm(list(wide), norm_type)
        if not total.isfinite():
            return total.to(gradients[0].dtype.to_real())
    torch.nn.utils.clip_grads_with_norm_(listed, max_norm, total, foreach)
    return total


def _widest(gradient: Tensor) -> torch.dtype:
    return torch.promote_types(gradient.dtype, torch.float64)
