"""The roles of a model's parameters, by what its modules tell beyond their names and shapes."""

import re
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pyrift._arrays.torch_private import is_flat_shard
from pyrift._optimizer.roles import Role, names_a_head, role_of
from pyrift.errors import InvalidArgumentError

_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag
_NORMS = nn.LayerNorm, nn.RMSNorm  # whose gains may have several axes


def roles_in(model: nn.Module, tables: Iterable[nn.Module | Tensor] = ()) -> dict[int, Role]:
    """By the parameters' ids. `tables` get Role.TABLE, besides the embeddings and heads found."""
    named: dict[str, Tensor] = dict(model.named_parameters())
    for name, parameter in named.items():
        if is_lazy(parameter) or is_flat_shard(parameter):
            raise InvalidArgumentError(
                f"Muon needs the shape of {name!r}: give a lazy module its first batch, and shard "
                "with fully_shard, since FullyShardedDataParallel flattens"
            )
    roles = {id(each): role_of(name, each.shape) for name, each in named.items()}
    for norm in _modules_of_kind(model, _NORMS):
        roles |= dict.fromkeys(map(id, norm.parameters(recurse=False)), Role.VECTOR)
    matrices = {name: each for name, each in named.items() if roles[id(each)] is not Role.VECTOR}
    heads = _heads(model, matrices)
    complex_ones = (each for each in named.values() if each.is_complex())
    for table in (*tables, *_modules_of_kind(model, _EMBEDDINGS), *heads, *complex_ones):
        for parameter in table.parameters() if isinstance(table, nn.Module) else [table]:
            if id(parameter) not in roles:
                raise InvalidArgumentError(
                    f"also_adamw has a {type(table).__name__} that is not in the model; it takes "
                    "the modules or parameters themselves"
                )
            if roles[id(parameter)] is not Role.VECTOR:
                roles[id(parameter)] = Role.TABLE
    return roles


def _modules_of_kind(model: nn.Module, kinds: tuple[type, ...]) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, kinds)]


def _heads(model: nn.Module, matrices: dict[str, Tensor]) -> list[nn.Module | Tensor]:
    """Those that the model declares or names as such, or else its last layer."""
    declared = (getattr(each, "get_output_embeddings", lambda: None)() for each in model.modules())
    heads: list[nn.Module | Tensor] = [each for each in declared if isinstance(each, nn.Module)]
    heads += [each for name, each in matrices.items() if names_a_head(name)]
    return heads or _last_layer(model)


def _last_layer(model: nn.Module) -> list[nn.Module | Tensor]:
    """Nothing if the model ends in one of several like blocks, and so has no head."""
    listed = model.named_parameters(remove_duplicate=False)  # a tied head is listed last
    weights = [(name, each) for name, each in listed if each.dim() > 1]
    # Without its block's number: "layers.3.out.weight" is of a kind with "layers.0.out.weight".
    kinds = [(re.sub(r"(?<![^.])\d+\.(?=.+\.)", "", name), each.shape) for name, each in weights]
    return [weights[-1][1]] if weights and kinds[-1] not in kinds[:-1] else []
