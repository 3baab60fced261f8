"""Tells a model's hidden matrices from its embeddings, heads and vectors."""

import math
import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pyrift._arrays.torch_private import is_flat_shard
from pyrift.errors import InvalidArgumentError

_TABLES = nn.Embedding, nn.EmbeddingBag
_HEAD_NAME = re.compile(r"(^|\.)(\w+_)?(head|classifier|score)\.(weight$|lora_|modules_to_save)")
# For tables that are bare parameters, such as a vision transformer's `pos_embed`.
_TABLE_NAME = re.compile(r"(emb|embed|embeddings?(_[AB]\.\w+)?|_table|_tokens?)$")


class Role(Enum):
    MATRIX = auto()
    STACK = auto()  # of hidden matrices
    TABLE = auto()  # an embedding or a head, whose rows are learnt each by itself
    VECTOR = auto()


def roles_in(model: nn.Module, tables: Iterable[nn.Module | Tensor] = ()) -> dict[int, Role]:
    """By the parameters' ids. `tables` are taken for such, beside those that are recognised."""
    named: dict[str, Tensor] = dict(model.named_parameters())
    for name, parameter in named.items():
        if is_lazy(parameter) or is_flat_shard(parameter):
            raise InvalidArgumentError(
                f"Muon needs the shape of {name!r}: give a lazy module its first batch, and shard "
                "with fully_shard, since FullyShardedDataParallel flattens"
            )
    roles = {id(each): _role_by_shape(name, each) for name, each in named.items()}
    matrices = {name: each for name, each in named.items() if roles[id(each)] is not Role.VECTOR}
    for table in (*tables, *_embeddings(model), *_heads(model, matrices)):
        for parameter in table.parameters() if isinstance(table, nn.Module) else [table]:
            if id(parameter) not in roles:
                raise InvalidArgumentError("also_adamw has something that is not in the model")
            if roles[id(parameter)] is not Role.VECTOR:
                roles[id(parameter)] = Role.TABLE
    return roles


def _role_by_shape(name: str, parameter: Tensor) -> Role:
    shape = parameter.shape
    if sum(length > 1 for length in shape) < 2 or name.endswith("bias"):
        return Role.VECTOR
    is_stack = len(shape) == 3 and "expert" in name and "conv" not in name
    sides = shape[1:] if is_stack else (shape[0], math.prod(shape[1:]))
    if min(sides) == 1 or parameter.is_complex() or _TABLE_NAME.search(name):
        return Role.TABLE
    return Role.STACK if is_stack else Role.MATRIX


def _embeddings(model: nn.Module) -> Iterator[nn.Module]:
    return (module for module in model.modules() if isinstance(module, _TABLES))


def _heads(model: nn.Module, matrices: dict[str, Tensor]) -> list[nn.Module | Tensor]:
    """Those that the model declares or names as such, or else its last layer."""
    declared = (getattr(each, "get_output_embeddings", lambda: None)() for each in model.modules())
    heads: list[nn.Module | Tensor] = [each for each in declared if isinstance(each, nn.Module)]
    heads += [each for name, each in matrices.items() if _HEAD_NAME.search(name)]
    return heads or _last_layer(model)


def _last_layer(model: nn.Module) -> list[nn.Module | Tensor]:
    """Nothing if the model ends in one of several like blocks, and so has no head."""
    listed = model.named_parameters(remove_duplicate=False)  # a tied head is listed last
    weights = [(name, each) for name, each in listed if each.dim() > 1]
    # Without its block's number: "layers.3.out.weight" is of a kind with "layers.0.out.weight".
    kinds = [(re.sub(r"(?<![^.])\d+\.(?=.+\.)", "", name), each.shape) for name, each in weights]
    return [weights[-1][1]] if weights and kinds[-1] not in kinds[:-1] else []
