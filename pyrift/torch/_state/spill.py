"""Tensors in a mapped file or in pinned host memory, which librift provides."""

import os
import weakref
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from pyrift._ffi.memory import spilled_bytes
from pyrift.torch._tensors import native_device

_ALIGNMENT = 64
_LEAST_MAPPING = 1 << 20  # small tensors share a mapping


class _Piece(np.ndarray):
    """The bytes under one tensor. They live as long as its storage, and keep their mapping."""

    home: tuple[str, int]


_pieces: weakref.WeakValueDictionary[int, _Piece] = weakref.WeakValueDictionary()  # by address


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _home(place: str) -> tuple[str, int]:
    """A forked child shares its parent's mappings, and so must not take them for its own."""
    return place, os.getpid()


def is_spilled(tensor: Tensor) -> bool:
    return tensor.data_ptr() in _pieces


def is_spilled_to(place: str | None, tensor: Tensor) -> bool:
    piece = _pieces.get(tensor.data_ptr())
    return place is None if piece is None else place is not None and piece.home == _home(place)


class Spill:
    def __init__(self, place: str) -> None:
        self._place = place
        self._unused: dict[tuple[torch.device, int], np.ndarray] = {}

    def reserve(self, device: torch.device, sizes: Iterable[int]) -> None:
        """Sets room aside for tensors of so many bytes, or refuses the place."""
        key = device, os.getpid()
        self._unused.pop(key, None)
        size = max(sum(map(_padded, sizes)), _ALIGNMENT)
        mapping = spilled_bytes(native_device(device), self._place, size)
        self._unused[key] = np.frombuffer(mapping, np.uint8)

    def zeros(self, device: torch.device, count: int, dtype: torch.dtype) -> Tensor:
        """A flat host tensor, with a storage of its own, that `device` can step in."""
        key, size = (device, os.getpid()), count * dtype.itemsize
        if len(self._unused.get(key, ())) < size:
            self.reserve(device, [max(size, _LEAST_MAPPING)])
        piece = self._unused[key][:size].view(_Piece)
        self._unused[key] = self._unused[key][_padded(size) :]
        if not len(self._unused[key]):
            del self._unused[key]  # so that the mapping is freed with its last tensor
        piece.home, _pieces[piece.ctypes.data] = _home(self._place), piece
        return torch.frombuffer(piece, dtype=dtype)
