"""A NumPy generator in a checkpoint: its state, and the seed sequence that `spawn()` draws on."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from pyrift.errors import CheckpointError


def generator_fields(rng: "np.random.Generator") -> dict[str, Any]:
    source = rng.bit_generator
    fields: dict[str, Any] = {"rng": source.state}
    if isinstance(source.seed_seq, np.random.SeedSequence):
        fields["rng_seed_sequence"] = source.seed_seq.state
    return fields


def check_generator(rng: "np.random.Generator", saved: Mapping[str, Any]) -> None:
    if "rng" not in saved:
        raise CheckpointError("it was saved without an rng")
    try:
        restore_generator(copy.deepcopy(rng), saved)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"its rng is a {saved['rng']['bit_generator']} ({error})") from error


def restore_generator(rng: "np.random.Generator", saved: Mapping[str, Any]) -> None:
    source = rng.bit_generator
    sequence = source.seed_seq
    if "rng_seed_sequence" in saved:
        sequence = np.random.SeedSequence(**saved["rng_seed_sequence"])
    # `seed_seq` is read-only, so this sets it in the way that pickle does.
    source.__setstate__((saved["rng"], sequence))  # type: ignore[attr-defined]
