"""What an optimizer says of the steps that it has skipped or scaled down."""

import re
from collections.abc import Iterable, Mapping

from pyrift._ffi.native import decode, encode, lib, query

# The end of librift's message about a bad gradient, which speaks of one handle's parameters.
_BOUNDARY = re.compile(r"\d+ of \d+ gradients (is|are) not finite.*")


def is_due(earlier_count: int, count: int) -> bool:
    """A warning comes with the first event, the second, the fourth, and so on."""
    return count.bit_length() > earlier_count.bit_length()


def of_skip(count: int, explanation: str) -> str:
    return f"skipped a step ({count} so far) at {explanation}"


def of_spike(
    count: int, step: int, norm: float, clip_scale: float, norms: Mapping[str, float]
) -> str:
    return (
        f"scaled down a spike ({count} so far) at step {step}: the gradient norm, {norm:.3g}, was "
        f"{1 / max(clip_scale, 1e-308):.3g} times the recent ones, and largest in "
        f"{max(norms, key=norms.__getitem__)!r}. "
        "If such gradients are the signal, as rare rewards are, set spike_factor=None"
    )


def blames_another(message: str) -> bool:
    """Whether librift's message only says that the cause is in another handle or rank."""
    return "another participant" in message


def most_telling(messages: Iterable[str]) -> str:
    """Of several handles' messages about one step, that of the handle with the cause."""
    return min(messages, key=blames_another)


def about_whole_model(message: str, norms: Mapping[str, float]) -> str:
    """Rewrites where the bad gradients begin, going by all parameters in the model's order."""
    names = [encode(name, "a parameter's name") for name in norms]
    arguments = names, list(norms.values()), len(norms)
    boundary = decode(query("char*", lib.rt_explain_gradient_norms, *arguments))
    return _BOUNDARY.sub(lambda _: boundary, message)
