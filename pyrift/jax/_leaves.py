"""Takes a pytree's leaves to the host, and makes new ones that are like them."""

from contextlib import suppress
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from pyrift._arrays.views import NATIVE_TYPES, name_of_type
from pyrift.errors import InvalidArgumentError
from pyrift.jax._private import Placement, is_tracer
from pyrift.jax._snapshots import Snapshots

_NO_HOST_COPY = (TypeError, ValueError, RuntimeError)
# A smaller array is simply copied: malloc has memory at hand for it, and threads would not help.
_LENT_BYTES = 1 << 20
_sharding_of = attrgetter("sharding")
_plain_classes: set[type] = set()


def is_plain(item: Any) -> bool:
    """Whether it is a JAX array of numbers. Tracers and random keys count as jax.Array too."""
    if type(item) in _plain_classes:
        return True
    if not isinstance(item, jax.Array) or is_tracer(item):
        return False
    if jax.numpy.issubdtype(item.dtype, jax.dtypes.extended):
        return False
    _plain_classes.add(type(item))
    return True


class Leaf:
    """Something other than an array or a float, which is handed back as it came."""

    value: np.ndarray | None = None
    """The host's copy, if the leaf can be trained."""
    carried: np.ndarray | None = None
    """The host's copy, if the leaf is an array that cannot."""

    def __init__(self, original: Any) -> None:
        self._kept = original

    def publish(self) -> Any:
        """A leaf like the original, which nothing that the optimizer does later can change."""
        return self._kept

    def publish_like(self, array: np.ndarray) -> Any:
        """A leaf of the original's kind with the type and numbers of an array that it may keep."""
        return array

    def frozen(self) -> "Leaf":
        """A leaf with the present contents, which training does not change."""
        return self if self.value is None else HostLeaf(self.value)


class HostLeaf(Leaf):
    """A NumPy array, or a number."""

    def __init__(self, original: Any) -> None:
        self._kind = type(original)
        self._kept = np.array(original, order="C")
        if not self._kept.dtype.isnative:
            self._kept = self._kept.astype(self._kept.dtype.newbyteorder())
        if name_of_type(self._kept.dtype) in NATIVE_TYPES:
            self.value = self._kept
        elif not self._kept.dtype.hasobject:
            self.carried = self._kept

    def publish(self) -> Any:
        if issubclass(self._kind, np.generic):
            return self._kept[()]
        if issubclass(self._kind, float):
            return self._kept.item()
        copy = self._kept.copy()
        copy.flags.writeable = False  # writing would not reach the optimizer
        return copy


class DeviceLeaf(HostLeaf):
    """A JAX array. JAX copies a small one on the spot, and is lent a snapshot of any other."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self._placement = Placement(original)
        # jaxlib 0.10 fails when asked to copy a sharded array that has replicas.
        is_copied = len(original.sharding.device_set) == 1 and self._kept.nbytes < _LENT_BYTES
        self._snapshots = None if is_copied else Snapshots(self._kept)

    def publish(self) -> Any:
        if self._snapshots is None:
            return self._placement.place(self._kept, True)
        return self._placement.place(self._snapshots.take(), False)

    def publish_like(self, array: np.ndarray) -> Any:
        return self._placement.place(array, False)


class KeyLeaf(DeviceLeaf):
    """Random keys, kept as their bits. A copy made by JAX would follow whichever mesh is set."""

    def __init__(self, original: Any) -> None:
        super().__init__(jax.random.key_data(original))
        self._generator = jax.random.key_impl(original)

    def publish(self) -> Any:
        return jax.random.wrap_key_data(super().publish(), impl=self._generator)


def mirror(original: Any, name: str) -> Leaf:
    try:
        return _class_for(original)(original)
    except _NO_HOST_COPY as error:
        raise InvalidArgumentError(f"the value of {name!r} cannot be used: {error}") from error


def _class_for(original: Any) -> type[Leaf]:
    _refuse_unreachable(original)
    if is_plain(original):
        return DeviceLeaf
    if isinstance(original, jax.Array):
        if not jax.numpy.issubdtype(original.dtype, jax.dtypes.prng_key):
            raise TypeError(f"a {type(original).__name__} is not a plain array")
        return KeyLeaf
    if isinstance(original, np.ndarray | np.generic | float):
        return HostLeaf
    if hasattr(original, "shape"):  # an unknown kind of array, which must not go untrained
        raise TypeError(f"a {type(original).__name__} is not a JAX or NumPy array")
    return Leaf


def _refuse_unreachable(array: Any) -> None:
    if is_tracer(array):
        raise TypeError("it is a tracer; pyrift runs outside jit, grad, vmap and scan")
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("its mask would be ignored")
    if isinstance(array, jax.Array):
        _refuse_unreduced(array)
    if is_plain(array) and not array.is_fully_addressable:
        raise ValueError("it is not fully addressable: some of it belongs to another process")


def _refuse_unreduced(array: Any) -> None:
    """JAX 0.10.0 would pass off one device's part of the sum as the whole."""
    sharding = array.sharding
    if type(sharding) is NamedSharding and sharding.spec.unreduced:
        raise ValueError("it is unreduced; sum it with jax.reshard")


def start_fetching(arrays: list[Any]) -> None:
    """Lets the transfers overlap. An array that cannot be fetched is named when it is read."""
    for array in arrays:
        if is_plain(array):
            with suppress(*_NO_HOST_COPY):
                array.copy_to_host_async()


def fetch_all(gradients: list[Any], names: list[str]) -> list[Any]:
    """`fetch` for each, with no Python call per gradient if all are JAX arrays on one device."""
    are_plain = _plain_classes.issuperset(map(type, gradients))
    if are_plain and NamedSharding not in map(type, map(_sharding_of, gradients)):
        with suppress(*_NO_HOST_COPY):  # `fetch` then names the one at fault
            return list(map(np.asarray, gradients))
    return list(map(fetch, gradients, names))


def fetch(gradient: Any, name: str) -> Any:
    """The gradient on the host, or None if there is none. On the CPU platform nothing is copied."""
    try:
        if is_plain(gradient):
            _refuse_unreduced(gradient)
            return np.asarray(gradient)
        _refuse_unreachable(gradient)
    except _NO_HOST_COPY as error:
        raise InvalidArgumentError(f"the gradient of {name!r} cannot be used: {error}") from error
    is_absent = isinstance(gradient, np.ndarray) and gradient.dtype == jax.dtypes.float0
    return None if is_absent else gradient
