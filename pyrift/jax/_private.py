"""Every interface of JAX that pyrift uses and that may go. Each has a slower, public stand-in."""

import pkgutil
from contextlib import suppress
from typing import Any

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


class Placement:
    """Makes arrays that are where another is, and that a jitted function takes for its like."""

    __slots__ = ("_devices", "_indices", "_is_committed", "_sharding", "_type")

    def __init__(self, like: Any) -> None:
        parts = like.sharding.addressable_devices_indices_map(like.shape)
        self._type, self._sharding = jax.typeof(like), like.sharding
        self._devices, self._is_committed = list(parts), like.committed
        self._indices = None if like.is_fully_replicated else list(parts.values())

    def place(self, whole: np.ndarray, copy: bool) -> Any:
        """A JAX array of these elements and type. Without `copy`, JAX may keep their memory."""
        devices, indices, kind = self._devices, self._indices, self._type
        parts = [whole] * len(devices) if indices is None else [whole[part] for part in indices]
        try:
            if whole.dtype is not kind.dtype:
                kind = kind.update(dtype=whole.dtype)
            # This is the call that jax.device_put ends in, after taking six times as long.
            return _batched_device_put(
                kind,
                self._sharding,
                parts,
                devices,
                self._is_committed,
                force_copy=copy,
                enable_x64=True,
            )
        except (AttributeError, TypeError):  # it has gone, or takes other arguments
            return self._place_publicly(whole.copy() if copy else whole)

    def _place_publicly(self, whole: np.ndarray) -> Any:
        """Only a Python number gives a weak type, so a weak array of several elements loses it."""
        source = whole.item() if self._type.weak_type and not whole.ndim else whole
        with jax.enable_x64(whole.itemsize > 4):
            if self._is_committed:
                return jax.device_put(source, self._sharding)
            with jax.default_device(self._devices[0]):
                return jax.device_put(source)
