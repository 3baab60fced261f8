"""Finds the library that an array belongs to."""

import functools
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np

from pyrift._arrays.cupy import CuPy
from pyrift._arrays.jax import Jax
from pyrift._arrays.library import Library
from pyrift._arrays.mlx import Mlx
from pyrift._arrays.numpy import NumPy
from pyrift._arrays.torch import Torch
from pyrift._arrays.views import Device, View
from pyrift.errors import InvalidArgumentError

# Keyed by the top-level package that defines an array's class, or one of its bases.
LIBRARIES: dict[str, Callable[[], Library]] = {
    "numpy": NumPy,
    "torch": Torch,
    "cupy": CuPy,
    "jax": Jax,
    "jaxlib": Jax,
    "mlx": Mlx,
}


@functools.cache
def _library_named(package: str) -> Library:
    return LIBRARIES.get(package, Library)()


def library_of(array: Any) -> Library:
    return library_of_class(array.__class__)


@functools.lru_cache(maxsize=64)
def library_of_class(kind: type) -> Library:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    known = (package for package in packages if package in LIBRARIES)
    is_array = hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic)
    return _library_named(next(known, "") if is_array else "")


def make_safe_to_write(arrays: list[Any]) -> bool:
    """Copies memory that these arrays may share with others. True if any may have moved."""
    libraries = map(library_of_class, set(map(type, arrays)))
    sharing = {library for library in libraries if library.shares_memory_unseen}
    for library in sharing:
        library.unshare([array for array in arrays if library_of(array) is library])
    return bool(sharing)


def by_library(arrays: list[Any]) -> dict[Library, list[Any]]:
    """Sorts arrays by their library, and leaves out None."""
    kinds = dict.fromkeys(map(type, arrays))
    libraries = {kind: library_of_class(kind) for kind in kinds if kind is not NoneType}
    if NoneType not in kinds and len(set(libraries.values())) == 1:
        return dict.fromkeys(libraries.values(), arrays)
    found: dict[Library, list[Any]] = {library: [] for library in libraries.values()}
    for array in arrays:
        if array is not None:
            found[libraries[type(array)]].append(array)
    return found


def note_writes(arrays: list[Any]) -> None:
    """After this, autograd refuses to go back through a graph that saved the old contents."""
    for library, own in by_library(arrays).items():
        library.note_write(own)


def device_of(array: Any) -> Device:
    return library_of(array).device(array)


def view_of(array: Any, label: str) -> View:
    try:
        return library_of(array).view(array)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidArgumentError(f"{label} cannot be used: {error}") from error


def is_array(item: object) -> bool:
    return hasattr(item, "__dlpack__") and not isinstance(item, type)


def as_array(item: Any, label: str) -> Any:
    """Lets a number or nested lists stand for an array that is only read."""
    if isinstance(item, type) or (is_array(item) and not isinstance(item, np.generic)):
        return item  # a class passed by mistake gets a clear error from `view_of`
    try:
        return np.asarray(item)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"{label} cannot be used: {error}") from error
