"""The format: a safetensors file whose metadata holds JSON fields and checksums.

docs/formats.md specifies it. Messages here complete "cannot save <path>: " or "cannot load".
"""

import json
import math
import mmap
import os
import stat
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from pyrift._arrays.views import NATIVE_TYPES, name_of_type, numpy_type
from pyrift._checkpoint.disk import opened, replacing
from pyrift._ffi.runtime import thread_count
from pyrift._gradients.clipping import global_gradient_norm
from pyrift.errors import CheckpointError, InvalidArgumentError, NonFiniteError

FORMAT, VERSION = "pyrift", 2
_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
}
_CODES = {name: code for code, name in _TYPES.items()}
_BYTES_PER_THREAD = 8 << 20
_WRITER_BYTES, _WRITER_BYTES_PER_TENSOR = 4 << 20, 4 << 10
# What safetensors says of a file that does not end where its header says.
_SIGNS_OF_TRUNCATION = ("header too small", "invalid header length", "file not fully covered")

Tensors = Mapping[str, np.ndarray]


class Contents(NamedTuple):
    tensors: Tensors  # in C order
    fields: Mapping[str, Any]  # what JSON can hold


def write(path: Path, contents: Contents) -> None:
    tensors = contents.tensors
    header = {name: _to_json(name, value) for name, value in contents.fields.items()}
    checksums = _checksums_of(tensors)
    header |= {"format": FORMAT, "format_version": str(VERSION), "checksums": _json(checksums)}
    header["header_checksum"] = _checksum_of_header(header, tensors)
    # safetensors ends the process if it cannot allocate, so first see that the memory is there.
    mmap.mmap(-1, _WRITER_BYTES + _WRITER_BYTES_PER_TENSOR * len(tensors), mmap.MAP_PRIVATE).close()
    with replacing(path) as draft:
        safetensors.numpy.save_file(dict(tensors), draft, header)
        if changed := _first_mismatch(tensors, checksums):
            raise CheckpointError(f"{changed!r} was changed while it was being saved")


def read(path: Path) -> Contents:
    """The verified contents. The tensors are read-only views of the mapped file."""
    header, tensors = _map(path)
    if header.pop("header_checksum", None) != _checksum_of_header(header, tensors):
        raise CheckpointError("it is corrupt: its header does not match its checksum")
    del header["format"], header["format_version"]
    fields = {name: json.loads(text) for name, text in header.items()}
    if damaged := _first_mismatch(tensors, fields.pop("checksums")):
        raise CheckpointError(f"it is corrupt: {damaged!r} does not match its checksum")
    return Contents(tensors, fields)


def check_finite(tensors: Tensors, *, allow_infinity: bool = False) -> None:
    floats = {name: t for name, t in tensors.items() if name_of_type(t.dtype) in NATIVE_TYPES}
    with suppress(NonFiniteError):  # finite elements can have too large a norm
        if math.isfinite(global_gradient_norm(floats)):  # the quickest look at every element
            return
    for name, tensor in floats.items():
        fine = ~np.isnan(tensor) if allow_infinity else np.isfinite(tensor)
        if not fine.all():
            index = tuple(map(int, np.unravel_index(fine.argmin(), tensor.shape)))
            raise NonFiniteError(f"element {index} of {name!r} is {tensor[index]}")


def _map(path: Path) -> tuple[dict[str, str], Tensors]:
    """safetensors validates and describes the file; its own getters would copy every tensor."""
    with opened(path) as descriptor:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise CheckpointError("it is not a regular file")
        try:
            # Through the descriptor, since a save may put another file at `path` at any moment.
            with safetensors.safe_open(f"/dev/fd/{descriptor}", "numpy") as file:
                header = file.metadata() or {}
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
                layout = [(name, s.get_dtype(), s.get_shape()) for name, s in slices.items()]
        except safetensors.SafetensorError as error:
            if any(sign in str(error) for sign in _SIGNS_OF_TRUNCATION):
                raise CheckpointError(f"it is truncated, or a size is corrupt ({error})") from error
            raise CheckpointError(f"it is corrupt, or not a checkpoint ({error})") from error
        _check_version(header)
        mapped = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    # The tensors lie back to back and end with the file.
    tensors, offset = {}, len(mapped)
    for name, type_name, shape in reversed(layout):
        if type_name not in _TYPES:
            raise CheckpointError(f"it is corrupt: {name!r} has the type {type_name}")
        dtype = numpy_type(_TYPES[type_name])
        offset -= math.prod(shape) * dtype.itemsize
        tensors[name] = np.ndarray(shape, dtype, mapped, offset)
    return header, dict(reversed(tensors.items()))


def _check_version(header: Mapping[str, str]) -> None:
    version = header.get("format_version", "")
    if header.get("format") != FORMAT or not version.isdecimal() or int(version) < 1:
        raise CheckpointError("it is corrupt, or a safetensors file that pyrift did not write")
    if int(version) > VERSION:
        raise CheckpointError(
            f"its format version, {version}, is newer than {VERSION}; upgrade pyrift to read it"
        )


def _checksum_of_header(header: Mapping[str, str], tensors: Tensors) -> str:
    layout = {name: [_CODES[name_of_type(t.dtype)], t.shape] for name, t in tensors.items()}
    text = json.dumps([header, layout], sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_64_hexdigest(text.encode())


def _checksums_of(tensors: Tensors) -> dict[str, str]:
    """Uses plain threads, because a thread pool refuses work from a save that runs at exit."""
    pending = deque(sorted(tensors, key=lambda name: tensors[name].nbytes))
    checksums = {}

    def work() -> None:
        with suppress(IndexError):
            while True:
                name = pending.pop()
                contents = tensors[name].reshape(-1).view(np.uint8)  # a buffer cannot be bfloat16
                checksums[name] = xxhash.xxh3_64_hexdigest(contents.data)

    total = sum(tensor.nbytes for tensor in tensors.values())
    threads = []
    with suppress(RuntimeError):  # if no thread can be started, this one does all the work
        for _ in range(min(thread_count(), total // _BYTES_PER_THREAD) - 1):
            thread = threading.Thread(target=work)
            thread.start()
            threads.append(thread)
    try:
        work()
    finally:
        for thread in threads:
            thread.join()
    return {name: checksums[name] for name in tensors}


def _first_mismatch(tensors: Tensors, expected: Mapping[str, str]) -> str | None:
    actual = _checksums_of(tensors)
    return next((name for name in tensors if actual[name] != expected.get(name)), None)


def _to_json(name: str, value: Any) -> str:
    try:
        text = _json(_plain(value), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} cannot be stored as JSON: {error}") from error
    # Lone surrogates, which file names can hold, have no UTF-8; this writes JSON's escape for them.
    return text.encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # an array or a scalar of any library
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):  # JSON would silently turn it into a string
                raise TypeError(f"the key {key!r} is not a string")
        return {key: _plain(item) for key, item in value.items()}
    return value


def _json(value: object, *, ensure_ascii: bool = True) -> str:
    """Without spaces, since the size of the header limits the number of parameters."""
    return json.dumps(value, ensure_ascii=ensure_ascii, separators=(",", ":"))
