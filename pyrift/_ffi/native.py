"""librift, and the conversion of what crosses into and out of it."""

import numbers
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pyrift._ffi.loading import load
from pyrift.errors import (
    BackendUnavailableError,
    DeviceError,
    InvalidArgumentError,
    NonFiniteError,
    RiftError,
)

ffi, lib, library_path = load()

BACKENDS = {"cpu": lib.RT_BACKEND_CPU, "cuda": lib.RT_BACKEND_CUDA, "metal": lib.RT_BACKEND_METAL}

_ERRORS: dict[int, type[Exception]] = {
    lib.RT_ERROR_INVALID_ARGUMENT: InvalidArgumentError,
    lib.RT_ERROR_NONFINITE: NonFiniteError,
    lib.RT_ERROR_OVERFLOW: NonFiniteError,
    lib.RT_ERROR_OUT_OF_MEMORY: MemoryError,
    lib.RT_ERROR_BACKEND_UNAVAILABLE: BackendUnavailableError,
    lib.RT_ERROR_DEVICE: DeviceError,
    lib.RT_ERROR_ELSEWHERE: RiftError,
    lib.RT_ERROR_PRODUCT: RiftError,
}
_thread = threading.local()


def decode(text: Any) -> str:
    # A long name in a message may have been cut in mid-character.
    return str(ffi.string(text), "utf-8", "replace")


def shown(value: object) -> str:
    """For messages. Python refuses to print an integer of thousands of digits."""
    try:
        return repr(value)
    except ValueError:
        return f"<{type(value).__name__} too long to print>"


def encode(text: object, what: str) -> Any:
    """A C string, which lives as long as the returned object."""
    try:
        if isinstance(text, str) and "\0" not in text:
            return ffi.new("char[]", text.encode())
    except UnicodeEncodeError:
        pass
    raise InvalidArgumentError(
        f"{what} must be a valid string with no NUL in it, not {shown(text)}"
    )


def path_of(value: object, what: str) -> Path:
    with suppress(UnicodeEncodeError):
        if isinstance(value, str | os.PathLike) and b"\0" not in os.fsencode(value):
            return Path(os.fsdecode(value))
    raise InvalidArgumentError(
        f"{what} must be a str or a Path with no NUL or stray surrogate in it, not {shown(value)}"
    )


def keep_error(_kind: object, error: BaseException, _traceback: object) -> None:
    """For a callback's `onerror`. No exception can pass through librift, so `check` raises it."""
    _thread.error = error


def check(status: int) -> None:
    if status:
        if status == lib.RT_ERROR_PRODUCT and "error" in vars(_thread):
            raise vars(_thread).pop("error")
        raise _ERRORS[status](decode(lib.rt_last_error()))


def query(c_type: str, function: Any, *arguments: Any) -> Any:
    """Calls a function whose last argument receives its result."""
    result = ffi.new(c_type + "*")
    check(function(*arguments, result))
    return result[0]


def new_struct(c_type: str, **fields: Any) -> Any:
    return ffi.new(c_type + "*", {"struct_size": ffi.sizeof(c_type), **fields})


def number(name: str, value: Any) -> float:
    """Takes Python and NumPy numbers and 0-d arrays, but no text and no truth value."""
    if type(value) is float or (type(value) is int and abs(value) < 1 << 53):
        return float(value)
    scalar = value.item() if getattr(value, "shape", None) == () else value
    try:
        if isinstance(scalar, numbers.Real | np.floating) and not isinstance(scalar, bool):
            return float(scalar)
    except OverflowError:
        pass
    raise InvalidArgumentError(f"{name} must be a finite number, not {shown(value)}")


def integer(name: str, value: Any, c_type: str) -> int:
    """Takes a whole number that fits the C type."""
    if type(value) is int and abs(value) < 1 << 31 and (value >= 0 or c_type[0] != "u"):
        return value
    scalar = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(scalar, numbers.Integral) or isinstance(scalar, bool):
        raise InvalidArgumentError(f"{name} must be an integer, not {shown(value)}")
    if int(ffi.cast(c_type, int(scalar))) != scalar:
        raise InvalidArgumentError(f"{name} is {shown(scalar)}, which is out of range")
    return int(scalar)


def choose(name: str, value: object, choices: dict[str, int]) -> int:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InvalidArgumentError(f"{name} is {shown(value)}; it must be one of {listed}")
    return choices[value]


def name_of(code: int, choices: dict[str, int]) -> str:
    return next(name for name, candidate in choices.items() if candidate == code)
