"""One optimizer for a whole model: Muon for its hidden matrices, and AdamW for the rest."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from torch import Tensor
from torch.nn import Module

from pyrift._optimizer.roles import NO_HIDDEN_MATRIX, Role
from pyrift.errors import InvalidArgumentError
from pyrift.torch._muon.roles import roles_in
from pyrift.torch._muon.rule import COEFFICIENTS, Coefficients, Muon
from pyrift.torch._optimizer.guarded import Guarded
from pyrift.torch._rules import AdamW
from pyrift.torch._settings import Extras, ParamGroup


def muon_with_adamw(
    model: Module,
    lr: float | Tensor = 1e-3,
    weight_decay: float = 0.1,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    momentum: float = 0.95,
    ns_coefficients: Coefficients = COEFFICIENTS,
    ns_steps: int = 5,
    also_adamw: Module | Tensor | Iterable[Module | Tensor] = (),
    **extras: Any,
) -> Guarded:
    """Steps hidden matrices by Muon, and embeddings, heads and vectors by AdamW, as one optimizer.

    Muon's updates are scaled to the size of AdamW's, so one rate and one decay serve both. Vectors
    do not decay. `betas` and `eps` are AdamW's, and the next three options are Muon's. `also_adamw`
    lists further modules or parameters to keep from Muon. The other keywords are `Guarded`'s, such
    as `max_grad_norm`. Under DistributedDataParallel pass the wrapper: its ranks share the work.

    >>> from torch import nn
    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 9))
    >>> muon, adamw = muon_with_adamw(model, lr=0.01, max_grad_norm=1).optimizers
    >>> [tuple(each.shape) for each in muon.param_groups[0]["params"]]
    [(6, 4)]
    """
    if not isinstance(model, Module):
        raise InvalidArgumentError(
            f"muon_with_adamw takes the model, to find its layers, and not a {type(model).__name__}"
        )
    if isinstance(also_adamw, Module | Tensor):
        also_adamw = [also_adamw]
    roles = roles_in(model, also_adamw)
    vectors = [each for each in model.parameters() if roles[id(each)] is Role.VECTOR]
    others = [each for each in model.parameters() if roles[id(each)] is not Role.VECTOR]
    groups: list[ParamGroup] = [{"params": others}, {"params": vectors, "weight_decay": 0.0}]
    shared = {"lr": lr, "weight_decay": weight_decay}
    muon = shared | {"momentum": momentum, "ns_coefficients": ns_coefficients, "ns_steps": ns_steps}
    adamw = shared | {"betas": betas, "eps": eps}
    return by_role(groups, roles, muon, adamw, model=model, **extras)


def by_role(
    groups: Sequence[ParamGroup],
    roles: Mapping[int, Role],
    muon_options: Mapping[str, Any],
    adamw_options: Mapping[str, Any],
    **extras: Unpack[Extras],
) -> Guarded:
    """Divides each group between the two rules."""

    def parts(*wanted: Role, **options: Any) -> list[dict[str, Any]]:
        chosen = ([p for p in group["params"] if roles[id(p)] in wanted] for group in groups)
        pairs = zip(groups, chosen, strict=True)
        return [{**group, **options, "params": own} for group, own in pairs if own]

    hidden = parts(Role.MATRIX) + parts(Role.STACK, stacked=True)
    if not hidden:
        raise InvalidArgumentError(NO_HIDDEN_MATRIX)
    muon = Muon(hidden, adjust_lr_fn="match_rms_adamw", **muon_options)
    rest = parts(Role.TABLE, Role.VECTOR)
    return Guarded([muon, AdamW(rest, **adamw_options)] if rest else [muon], **extras)
