"""Saves and restores all that a run needs to go on as if it had never stopped."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError

from pyrift._checkpoint import settings
from pyrift._checkpoint.format import Contents, Tensors, check_finite, read, write
from pyrift._checkpoint.generator import check_generator, generator_fields, restore_generator
from pyrift._checkpoint.model import Value, values_of
from pyrift._ffi.interrupts import carry_through
from pyrift._ffi.native import path_of
from pyrift._optimizer.joint import JointOptimizer
from pyrift._optimizer.optimizer import Optimizer
from pyrift._optimizer.parameters import Parameters
from pyrift.errors import CheckpointError, InvalidArgumentError, NonFiniteError, RiftError

# Annotations quote np.random.Generator, because numpy.random is slow to import.

_MODEL, _STATE, _CARRIED = "model.", "optim.", "carried."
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
    """The optimizer's options when it was saved."""


def save_checkpoint(
    path: str | os.PathLike[str],
    parameters: Parameters,
    optimizer: Optimizer | JointOptimizer | None = None,
    *,
    rng: "np.random.Generator | None" = None,
    batch_position: Any = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes the values, the optimizer's state and options, and the generator to a file.

    The file is on disk when the call returns. If the call fails or is killed, whatever was at
    `path` is still there. `batch_position` and `metadata` take what JSON can hold.
    """
    save(path, parameters, optimizer, rng, batch_position, metadata, carried={})


def save(
    path: str | os.PathLike[str],
    parameters: Parameters,
    optimizer: Optimizer | JointOptimizer | None,
    rng: "np.random.Generator | None",
    batch_position: Any,
    metadata: Mapping[str, Any] | None,
    *,
    carried: Tensors,
) -> None:
    """`carried` are C-ordered arrays of any type that belong to the model but are not trained."""
    file = _check_arguments(path, optimizer, rng)
    _check_type("metadata", metadata, Mapping)
    values = values_of(parameters, written=False)
    fields = {"batch_position": batch_position, "metadata": metadata or {}}
    if rng is not None:
        fields |= generator_fields(rng)
    if carried:
        fields["carried"] = {name: _form_of(array) for name, array in carried.items()}
    borrowed: Any = optimizer._borrowed_state() if optimizer else nullcontext({})
    with _failing_to("save", file), borrowed as state:
        if optimizer:
            first, *others = map(settings.fields_of, _members_of(optimizer))
            fields |= first | ({"joined": others} if others else {})
            fields["optimizer_state"] = {name: getattr(optimizer, name) for name in _DIAGNOSTICS}
        _write(file, values, state, carried, fields)


def _write(
    file: Path,
    values: Mapping[str, Value],
    state: Tensors,
    carried: Tensors,
    fields: dict[str, Any],
) -> None:
    model = {_MODEL + name: value.on_host() for name, value in values.items()}
    rest = {_STATE + key: entry for key, entry in state.items()}
    rest |= {_CARRIED + name: _bytes_of(array) for name, array in carried.items()}
    # The average of an infinite value is infinite too.
    averages = {key: entry for key, entry in rest.items() if key.startswith(_STATE + "ema.")}
    check_finite(model | averages, allow_infinity=_allows_infinity(fields.get("options")))
    check_finite({key: entry for key, entry in rest.items() if key not in averages})
    write(file, Contents(model | rest, fields))


def load_checkpoint(
    path: str | os.PathLike[str],
    parameters: Parameters,
    optimizer: Optimizer | JointOptimizer | None = None,
    *,
    rng: "np.random.Generator | None" = None,
) -> TrainingCheckpoint:
    """Restores the values, the optimizer and the generator in place, or none of them.

    Parameters are matched by name, and gradients are left alone. An option takes the saved run's
    value unless this optimizer was constructed with another value than that one was. A file that is
    damaged, does not match or is too new raises a CheckpointError.
    """
    return load(path, parameters, optimizer, rng, carried={})


def load(
    path: str | os.PathLike[str],
    parameters: Parameters,
    optimizer: Optimizer | JointOptimizer | None,
    rng: "np.random.Generator | None",
    *,
    carried: Tensors,
) -> TrainingCheckpoint:
    """Each of `carried` is overwritten if the file has it."""
    file = _check_arguments(path, optimizer, rng)
    values = values_of(parameters, written=True)
    with optimizer._on_stream() if optimizer else nullcontext(), _failing_to("load", file):
        tensors, fields = read(file)
        state, model = _section(tensors, _STATE), _section(tensors, _MODEL)
        if optimizer and not state:
            raise CheckpointError("it was saved without an optimizer")
        sources = _match_model(values, model)
        options = optimizer.options if optimizer else fields.get("options")
        check_finite(model, allow_infinity=_allows_infinity(options))
        copies = _match_carried(carried, _section(tensors, _CARRIED), fields.get("carried", {}))
        if rng is not None:
            check_generator(rng, fields)
        restore_optimizer = _plan_restoring(optimizer, state, fields) if optimizer else None

        def restore() -> None:
            if restore_optimizer:  # first, as the one part that can still refuse
                restore_optimizer()
            for name, value in values.items():
                value.overwrite(sources[name])
            for target, source in copies:
                target[...] = source
            if rng is not None:
                restore_generator(rng, fields)

        carry_through(restore)
    step = int(state["step"]) if state else None
    return TrainingCheckpoint(
        step, fields["batch_position"], fields["metadata"], fields.get("options")
    )


def _check_arguments(path: str | os.PathLike[str], optimizer: object, rng: object) -> Path:
    if hasattr(optimizer, "save_checkpoint") and not isinstance(optimizer, Optimizer):
        raise InvalidArgumentError("use this optimizer's own save_checkpoint and load_checkpoint")
    if hasattr(optimizer, "state_dict") and not isinstance(optimizer, Optimizer):
        raise InvalidArgumentError("a torch optimizer, pyrift's too, goes through its state_dict")
    if not isinstance(optimizer, JointOptimizer):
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


def _allows_infinity(options: Mapping[str, Any] | None) -> bool:
    """An optimizer that does not check the values trains around infinite ones, such as masks."""
    return options is not None and options["validation"] != "full"


def _form_of(array: np.ndarray) -> list[Any]:
    return [str(array.dtype), list(array.shape)]


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _section(tensors: Tensors, prefix: str) -> Tensors:
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}


def _match_model(values: Mapping[str, Value], saved: Tensors) -> Tensors:
    if missing := values.keys() - saved.keys():
        raise CheckpointError(f"it has no parameter {min(missing)!r}")
    if extra := saved.keys() - values.keys():
        raise CheckpointError(f"it has a parameter {min(extra)!r}, which the model lacks")
    return {name: value.in_memory_order(name, saved[name]) for name, value in values.items()}


def _match_carried(
    carried: Tensors, saved: Tensors, forms: Mapping[str, Any]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The bytes of each array that the file has, and the bytes to overwrite them with."""
    names = [name for name in carried if name in saved]
    for name in names:
        if forms[name] != _form_of(carried[name]):
            raise CheckpointError(f"its {name!r} is {forms[name]}, not {_form_of(carried[name])}")
    return [(_bytes_of(carried[name]), saved[name]) for name in names]


def _members_of(optimizer: Optimizer | JointOptimizer) -> tuple[Optimizer, ...]:
    return optimizer.optimizers if isinstance(optimizer, JointOptimizer) else (optimizer,)


def _plan_restoring(
    optimizer: Optimizer | JointOptimizer, state: Tensors, fields: Mapping[str, Any]
) -> Callable[[], None]:
    """A function that restores the optimizer or changes nothing, however often it is called."""
    members, saved = _members_of(optimizer), [fields, *fields.get("joined", [])]
    if len(saved) != len(members):
        raise CheckpointError(
            f"it was saved from {len(saved)} joined optimizers, not {len(members)}"
        )
    before = list(map(settings.settings_of, members))
    after = list(map(settings.resumed, members, saved))

    def apply(chosen: list[settings.Settings]) -> None:
        for own, member in zip(chosen, members, strict=True):
            settings.apply(own, member)

    def restore() -> None:
        try:
            apply(after)  # before the state, which could not be put back
            optimizer.load_state(state)
        except (RiftError, MemoryError) as error:
            apply(before)
            if isinstance(error, InvalidArgumentError):
                raise CheckpointError(f"it does not match the optimizer: {error}") from error
            raise
        apply(after)  # loading the state has restarted the guard

    return restore
