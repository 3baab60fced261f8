"""Saves and restores all that a run needs to go on as if it had never stopped."""

import copy
import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError

from pyrift._checkpoint.format import Contents, Tensors, check_finite, read, write
from pyrift._checkpoint.model import Value, values_of
from pyrift._ffi.interrupts import carry_through
from pyrift._ffi.native import path_of
from pyrift._optimizer.optimizer import Optimizer
from pyrift._optimizer.parameters import Parameters
from pyrift.errors import CheckpointError, InvalidArgumentError, NonFiniteError

# Annotations quote np.random.Generator, because numpy.random is slow to import.

_MODEL, _STATE = "model.", "optim."
_DIAGNOSTICS = (
    "backend",
    "state_storage",
    "state_page_size",
    "state_page_count",
    "state_payload_bytes",
)


class TrainingCheckpoint(NamedTuple):
    """What a checkpoint holds besides the arrays and the generator."""

    step: int | None
    """The optimizer's step count; None if it was saved without an optimizer."""
    batch_position: Any
    metadata: dict[str, Any]
    options: dict[str, Any] | None
    """The optimizer's options when it was saved. Loading does not apply them."""


def save_checkpoint(
    path: str | os.PathLike[str],
    parameters: Parameters,
    optimizer: Optimizer | None = None,
    *,
    rng: "np.random.Generator | None" = None,
    batch_position: Any = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes the values, the optimizer's state and the generator's state to a safetensors file.

    The file is on disk when the call returns. If the call fails or is killed, whatever was at
    `path` is still there. `batch_position` and `metadata` take what JSON can hold.
    """
    file = _check_arguments(path, optimizer, rng)
    _check_type("metadata", metadata, Mapping)
    values = values_of(parameters, written=False)
    fields = {"batch_position": batch_position, "metadata": metadata or {}}
    if rng is not None:
        fields["rng"] = rng.bit_generator.state
    with _failing_to("save", file):
        if optimizer is None:
            write(file, Contents(_tensors_of(values, {}), fields))
            return
        with optimizer._borrowed_state() as state:
            fields["options"] = optimizer.options
            fields["optimizer_state"] = {name: getattr(optimizer, name) for name in _DIAGNOSTICS}
            write(file, Contents(_tensors_of(values, state), fields))


def load_checkpoint(
    path: str | os.PathLike[str],
    parameters: Parameters,
    optimizer: Optimizer | None = None,
    *,
    rng: "np.random.Generator | None" = None,
) -> TrainingCheckpoint:
    """Restores the values, the optimizer's state and the generator in place, or none of them.

    Parameters are matched by name. The optimizer keeps the options that it has, and gradients are
    left alone. A file that is damaged, does not match or is too new raises a CheckpointError.
    """
    file = _check_arguments(path, optimizer, rng)
    values = values_of(parameters, written=True)
    with optimizer._on_stream() if optimizer else nullcontext(), _failing_to("load", file):
        tensors, fields = read(file)
        state = _section(tensors, _STATE)
        if optimizer and not state:
            raise CheckpointError("it was saved without an optimizer")
        sources = _match_model(values, _section(tensors, _MODEL))
        if rng is not None:
            _match_generator(rng, fields.get("rng"))

        def restore() -> None:
            if optimizer:  # first, as the one part that can still refuse
                _load_state(optimizer, state)
            for name, value in values.items():
                value.overwrite(sources[name])
            if rng is not None:
                rng.bit_generator.state = fields["rng"]

        carry_through(restore)
    step = int(state["step"]) if state else None
    return TrainingCheckpoint(
        step, fields["batch_position"], fields["metadata"], fields.get("options")
    )


def _check_arguments(path: str | os.PathLike[str], optimizer: object, rng: object) -> Path:
    if hasattr(optimizer, "save_checkpoint") and not isinstance(optimizer, Optimizer):
        raise InvalidArgumentError("use this optimizer's own save_checkpoint and load_checkpoint")
    _check_type("optimizer", optimizer, Optimizer)
    if rng is not None:  # naming the class imports its package, which takes time and memory
        _check_type("rng", rng, np.random.Generator)
    file, text = path_of(path, "path"), os.fsdecode(path)
    if text.rpartition("/")[2] in ("", ".", ".."):  # a Path would drop the ending
        raise CheckpointError(f"{text!r} names a directory; a checkpoint must be a regular file")
    return file


def _check_type(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise InvalidArgumentError(
            f"{name} is a {type(value).__name__}; it must be a {kind.__name__} or None"
        )


@contextmanager
def _failing_to(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, NonFiniteError, OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        kind = MemoryError if getattr(error, "errno", None) == errno.ENOMEM else CheckpointError
        raise kind(f"cannot {verb} {str(path)!r}: {cause}") from error


def _tensors_of(values: Mapping[str, Value], state: Tensors) -> Tensors:
    model = {_MODEL + name: value.on_host() for name, value in values.items()}
    return model | {_STATE + key: entry for key, entry in state.items()}


def _section(tensors: Tensors, prefix: str) -> Tensors:
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}


def _match_model(values: Mapping[str, Value], saved: Tensors) -> Tensors:
    if missing := values.keys() - saved.keys():
        raise CheckpointError(f"it has no parameter {min(missing)!r}")
    if extra := saved.keys() - values.keys():
        raise CheckpointError(f"it has a parameter {min(extra)!r}, which the model lacks")
    check_finite(saved)
    return {name: value.in_memory_order(name, saved[name]) for name, value in values.items()}


def _match_generator(rng: "np.random.Generator", saved: Any) -> None:
    if saved is None:
        raise CheckpointError("it was saved without an rng")
    try:
        copy.deepcopy(rng.bit_generator).state = saved
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"its rng is a {saved['bit_generator']} ({error})") from error


def _load_state(optimizer: Optimizer, state: Tensors) -> None:
    try:
        optimizer.load_state(state)
    except InvalidArgumentError as error:
        raise CheckpointError(f"it does not match the optimizer: {error}") from error
