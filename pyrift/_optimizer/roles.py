"""Tells hidden matrices from embeddings, heads and vectors, by a parameter's name and shape."""

import math
import re
from collections.abc import Sequence
from enum import Enum, auto

NO_HIDDEN_MATRIX = "the model has no hidden matrix for Muon to step: use AdamW"

# Each matches a whole part of a name, such as the "lm_head" of "lm_head.weight".
_HEAD = re.compile(r"(\w+_)?(head|classifier|score|logits)", re.IGNORECASE)
_EMBEDDING = re.compile(
    r"\w*emb(ed|edder|eddings?)?(_\w+)?|(\w+_)?(wte|wpe|table|tokens?)", re.IGNORECASE
)
# What PEFT puts after the name of a layer that it adapts.
_ADAPTER = re.compile(r"\.(lora_|base_layer|modules_to_save|original_module).*")


class Role(Enum):
    MATRIX = auto()
    STACK = auto()  # of hidden matrices
    TABLE = auto()  # an embedding or a head, whose rows are learnt each by itself
    VECTOR = auto()


def role_of(
    name: str, shape: Sequence[int], *, is_stack: bool = False, outputs_last: bool = False
) -> Role:
    """With `is_stack` at least the first axis counts layers or experts, whatever the name."""
    lower = name.lower()
    is_stack |= len(shape) == 3 and "expert" in lower and "conv" not in lower
    if is_stack:
        shape = shape[1:][-2:]
    if sum(length > 1 for length in shape) < 2 or name.endswith(("bias", "scale")):
        return Role.VECTOR
    rows = shape[-1 if outputs_last else 0]
    is_one_line = rows in (1, math.prod(shape))
    if is_one_line or names_a_head(name) or _is_named(_EMBEDDING, name):
        return Role.TABLE
    return Role.STACK if is_stack else Role.MATRIX


def names_a_head(name: str) -> bool:
    return _is_named(_HEAD, name)


def _is_named(pattern: re.Pattern[str], name: str) -> bool:
    """Tries only a parameter and its layer, since "time_embed.mlp.weight" is a hidden matrix."""
    parts = re.split(r"[./]", _ADAPTER.sub(".weight", name))
    return any(map(pattern.fullmatch, parts[-2:]))
