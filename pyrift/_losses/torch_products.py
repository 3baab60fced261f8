"""The matrix products for torch's tensors. Importing this module imports torch."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pyrift._arrays.library import Library
from pyrift._arrays.torch_private import may_multiply_bfloat16
from pyrift._arrays.views import HOST, Device
from pyrift._losses.products import Products

_CPU: Any = getattr(torch.cpu, "get_capabilities", dict)()
# Without instructions for it, a 16-bit product takes many times as long as a float32 one.
_HAS_BFLOAT16 = any(map(_CPU.get, ("avx512_bf16", "amx_bf16", "bf16")))
_QUICK_ON_CPU = {"bfloat16"} if _HAS_BFLOAT16 and may_multiply_bfloat16() else set()
_QUICK_ON_GPU = {"bfloat16", "float16"}
# torch gives float32 products to MKL, which runs at half of oneDNN's speed on AMD's processors with
# AVX-512, and a little faster than oneDNN on those without. Only AMD's have SSE4a.
_PREFERS_ONEDNN = all(map(_CPU.get, ("sse4a", "avx512_f"))) and torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
# A product with a shorter side, or with fewer terms in all, does not repay oneDNN's copies.
_LEAST_SIDE, LEAST_CONVOLVED_TERMS = 16, 1 << 24


class TorchProducts(Products):
    def __init__(self, library: Library, device: Device, dtype: str) -> None:
        super().__init__(library, device, dtype)
        if dtype in (_QUICK_ON_CPU if device == HOST else _QUICK_ON_GPU):
            self.dtype = dtype
        self._convolves = _PREFERS_ONEDNN and device == HOST and self.dtype == "float32"

    def type_named(self, dtype: str) -> Any:
        return getattr(torch, dtype)

    def full(self, shape: tuple[int, ...], dtype: str, value: float) -> Any:
        """Assigning a number to a tensor with no axes would copy it from the host, and wait."""
        return self.empty(shape, dtype).fill_(value)

    def convert(self, array: Any, dtype: str) -> Any:
        wanted = getattr(torch, dtype)
        return array if array.dtype is wanted else array.to(wanted)

    def where(self, condition: Any, array: Any) -> Any:
        return array.where(condition, 0)

    def to_host(self, array: Any) -> np.ndarray:
        host: np.ndarray = array.numpy(force=True)
        return host

    def index_of(self, rows: np.ndarray) -> Any:
        index = torch.from_numpy(rows)
        return index if self.device == HOST else index.cuda(self.device.ordinal)

    def multiply(self, a: Any, b: Any, out: Any, *, adds: bool) -> None:
        if self._convolves and _suits_convolution(a, b):
            _keep_freed_memory()
            product = _convolve(a, b)
        elif out.dtype is a.dtype:
            out.addmm_(a, b, beta=int(adds))
            return
        elif self.device == HOST:
            product = a @ b
        else:
            torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(adds), out=out)
            return
        (out.add_ if adds else out.copy_)(product)


@functools.cache
def _keep_freed_memory() -> None:
    """Stops glibc from returning each convolution's buffers, to be faulted in again by the next.

    It keeps free memory of up to twice the largest block of under 32 MiB that it has unmapped.
    """
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")


def _suits_convolution(a: Tensor, b: Tensor) -> bool:
    rows, (inner, columns) = a.shape[0], b.shape
    if min(rows, inner, columns) < _LEAST_SIDE or rows * inner * columns < LEAST_CONVOLVED_TERMS:
        return False
    # torch has one setting for the precision of convolutions, and another for that of products.
    settings: Any = torch.backends.mkldnn
    return {settings.conv.fp32_precision, settings.matmul.fp32_precision} <= {"none", "ieee"}


def _convolve(a: Tensor, b: Tensor) -> Tensor:
    """a @ b as a convolution with a 1 x 1 filter, which is torch's public way to oneDNN.

    One factor becomes an image of one column, and the other the filter. Each case takes its factors
    as they lie in memory, since torch is slow to transpose.
    """
    # On one thread torch passes oneDNN over, unless the filter is dilated, which changes nothing.
    dilation = 1 if torch.get_num_threads() > 1 else 2
    if a.stride(1) != 1:  # the rows of `b` are the image's channels
        image, weights = b[None, :, :, None], a.T[:, :, None, None]
        return functional.conv_transpose2d(image, weights, dilation=dilation)[0, :, :, 0]
    image = a[None, :, None].permute(0, 3, 1, 2)  # the rows of `a` are its pixels
    if b.stride(1) != 1:
        return functional.conv2d(image, b.T[:, :, None, None], dilation=dilation)[0, :, :, 0].T
    return functional.conv_transpose2d(image, b[:, :, None, None], dilation=dilation)[0, :, :, 0].T
