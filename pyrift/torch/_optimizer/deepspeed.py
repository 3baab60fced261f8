"""DeepSpeed's ZeRO calls the step once per group, with this rank's shard of it.

No such call sees the whole gradient, so none may clip or skip by what it sees. DeepSpeed has
measured the whole norm by then, and that decides a skip for all of them.
"""

import math
import weakref
from typing import Any, NoReturn

from pyrift.errors import InvalidArgumentError, NonFiniteError
from pyrift.torch._callers import enclosing_deepspeed, is_stepping_deepspeeds_copies
from pyrift.torch._optimizer.keywords import Keywords


def refuse_averages() -> None:
    if is_stepping_deepspeeds_copies():
        raise InvalidArgumentError(
            "under DeepSpeed the optimizer has only copies of the parameters, so an average could "
            "never reach the model: for ema_decay or Schedule-Free, use fully_shard"
        )


def adapt(keywords: Keywords) -> tuple[Keywords, Any]:
    """The keywords that a step can honour, and a weak reference to DeepSpeed if it is calling."""
    caller = enclosing_deepspeed()
    if caller is None:
        return keywords, None
    if keywords["max_grad_norm"] is not None:
        raise InvalidArgumentError(
            "under DeepSpeed's ZeRO a step sees one shard of one group, so max_grad_norm cannot "
            'work: set "gradient_clipping" in DeepSpeed\'s configuration instead'
        )
    return keywords | {"spike_factor": None, "shard_group": None}, weakref.ref(caller)


def has_bad_norm(caller: Any) -> bool:
    """Some of its versions give -1 for a norm that is not finite."""
    norm = getattr(caller, "_global_grad_norm", None)
    return norm is not None and not 0 <= float(norm) < math.inf


def refuse_partial_skip(cause: str) -> NoReturn:
    raise NonFiniteError(
        f"{cause}. Under DeepSpeed's ZeRO only this shard could be skipped, while the others "
        'step: set "gradient_clipping" in its configuration, so that it checks the whole gradient'
    )
