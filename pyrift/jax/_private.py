"""Every interface of JAX that pyrift uses and that may go. Each has a slower, public stand-in."""

import pkgutil
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np


def _find(name: str) -> Any:
    """None if this version of JAX lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


_batched_device_put = _find("jaxlib.xla_client:batched_device_put")
_trace_state = _find("jax.extend.core:get_opaque_trace_state")
_tracer = _find("jax.core:Tracer")
_eager_state = None
with suppress(TypeError), _find("jax.core:eval_context")():  # TypeError if either has gone
    _eager_state = _trace_state()


def is_tracer(item: object) -> bool:
    if _tracer is None:
        return any(base.__name__ == "Tracer" for base in type(item).__mro__)
    return isinstance(item, _tracer)


def is_tracing() -> bool:
    """Whether a transformation is tracing the caller.

    The stand-in sees those that stage operations out, such as jit and scan.
    """
    if _eager_state is None:
        return is_tracer(jax.lax.iota(np.int32, 1))
    return bool(_trace_state() != _eager_state)


class Placement(NamedTuple):
    """Where an array is, and its type as a jitted function sees it."""

    type: Any
    sharding: Any
    devices: list[Any]
    indices: list[Any] | None  # each device's part; None if every device has the whole
    is_committed: bool


def place(whole: np.ndarray, placement: Placement, *, copy: bool) -> Any:
    """A JAX array with these elements. Without `copy`, JAX may keep the memory of `whole`."""
    kind, sharding, devices, indices, is_committed = placement
    shards = [whole] * len(devices) if indices is None else [whole[index] for index in indices]
    try:
        # This is the call that jax.device_put ends in, after taking six times as long.
        return _batched_device_put(
            kind, sharding, shards, devices, is_committed, force_copy=copy, enable_x64=True
        )
    except TypeError:  # it has gone, or takes other arguments
        return _place_publicly(whole.copy() if copy else whole, placement)


def _place_publicly(whole: np.ndarray, placement: Placement) -> Any:
    """Only a Python number gives a weak type, so a weak array of several elements loses it."""
    source = whole.item() if placement.type.weak_type and not whole.ndim else whole
    with jax.enable_x64(whole.itemsize > 4):
        if placement.is_committed:
            return jax.device_put(source, placement.sharding)
        with jax.default_device(placement.devices[0]):
            return jax.device_put(source)
