"""A pytree's values on the host, and the leaves that were last made from them."""

from itertools import compress, count
from operator import is_not
from typing import Any, NamedTuple

import jax
import numpy as np

from pyrift._ffi.interrupts import carry_through
from pyrift.errors import InvalidArgumentError, NonFiniteError
from pyrift.jax._leaves import Leaf, fetch_all, is_plain, mirror, start_fetching
from pyrift.jax._trees import names_of

_STALE = object()


class Change(NamedTuple):
    """What a step with some gradients and edits needs, and what undoes it if it is refused."""

    gradients: dict[str, Any]
    edits: dict[int, Leaf]  # by the leaf's index
    originals: dict[int, Leaf]
    published: list[Any]


class Mirror:
    def __init__(self, tree: Any, *, allow_infinity: bool) -> None:
        self._allow_infinity = allow_infinity
        entries, structure = jax.tree.flatten_with_path(tree)
        self._structure: Any = structure
        self.names = names_of([path for path, _ in entries])
        originals = [leaf for _, leaf in entries]
        start_fetching(originals)
        self._leaves = list(map(mirror, originals, self.names))
        self.values = {
            name: leaf.value
            for name, leaf in zip(self.names, self._leaves, strict=True)
            if leaf.value is not None
        }
        self._carried = [name for name in self.names if name not in self.values]
        # On the CPU platform, only an array that is split between devices has to be transferred.
        self._transfers = jax.default_backend() != "cpu" or any(
            is_plain(leaf) and not leaf.is_fully_replicated for leaf in originals
        )
        self.forget_published()

    def fetch(self, gradients: Any) -> dict[str, Any]:
        """The gradients of `values` on the host, or None where there is none."""
        listed = self._flatten(gradients, "gradients")
        if self._transfers:
            start_fetching(listed)
        fetched = dict(zip(self.names, fetch_all(listed, self.names), strict=True))
        for name in self._carried:
            if fetched.pop(name) is not None:
                raise InvalidArgumentError(
                    f"{name!r} is not float32, float64, bfloat16 or float16, and cannot be "
                    "trained; its gradient must be None or float0"
                )
        return fetched

    def forget_published(self) -> None:
        self.published = [_STALE] * len(self.names)

    def carried_arrays(self) -> dict[str, np.ndarray]:
        """The host's copies of the arrays that are not trained, such as counters and keys."""
        pairs = zip(self.names, self._leaves, strict=True)
        return {name: leaf.carried for name, leaf in pairs if leaf.carried is not None}

    def plan_step(self, gradients: Any, parameters: Any) -> Change:
        """Checks a step's arguments, and changes nothing."""
        fetched = self.fetch(gradients)
        if parameters is None:
            return Change(fetched, {}, {}, self.published)
        edits = self._edits_in(parameters)
        originals = {index: self._leaves[index].frozen() for index in edits}
        return Change(fetched, edits, originals, self.published)

    def begin_step(self, change: Change) -> None:
        """Forgets each published leaf that the step will outdate, and takes in the edits.

        Forgetting them before the step means that no interrupt can pass old leaves off as new.
        """
        gradients = change.gradients
        self.published = [
            leaf if gradients.get(name) is None else _STALE
            for name, leaf in zip(self.names, self.published, strict=True)
        ]
        if change.edits:
            self._take(change.edits)

    def skip_step(self, change: Change) -> None:
        """The step wrote nothing, but the edits stand."""
        edits = change.edits
        self.published = [_STALE if i in edits else old for i, old in enumerate(change.published)]

    def undo_step(self, change: Change) -> None:
        self._take(change.originals)
        self.published = change.published

    def publish(self) -> Any:
        published = self.published
        for index, leaf in enumerate(published):
            if leaf is _STALE or (isinstance(leaf, jax.Array) and leaf.is_deleted()):
                published[index] = self._leaves[index].publish()
        return self._structure.unflatten(published)

    def publish_apart(self) -> Any:
        """A pytree of what the values hold for the moment, which is not remembered."""
        return self._structure.unflatten([leaf.publish() for leaf in self._leaves])

    def publish_widened(self, full: dict[str, np.ndarray]) -> Any:
        """A pytree in which each 16-bit leaf that is trained has given way to its `full` array."""
        return self._structure.unflatten(
            leaf.publish_like(full[name])
            if leaf.value is not None and leaf.value.itemsize == 2
            else leaf.publish()
            for name, leaf in zip(self.names, self._leaves, strict=True)
        )

    def overwrite(self, tree: Any) -> None:
        """Takes every leaf of `tree`, or none."""
        self._take(self._edits_in(tree))

    def _edits_in(self, tree: Any) -> dict[int, Leaf]:
        """Checked copies of the leaves that are not the very ones last handed out."""
        listed = self._flatten(tree, "new parameters")
        edited = list(compress(count(), map(is_not, listed, self.published)))
        start_fetching([listed[index] for index in edited])
        edits = {}
        for index in edited:
            name = self.names[index]
            leaf = edits[index] = mirror(listed[index], name)
            _check_replacement(name, self.values.get(name), leaf.value, self._allow_infinity)
            if not jax.tree_util.all_leaves([listed[index]]):
                raise InvalidArgumentError(f"{name!r} cannot change from a leaf to a subtree")
        return edits

    def _take(self, edits: dict[int, Leaf]) -> None:
        def take() -> None:
            for index, new in edits.items():
                self.published[index] = _STALE
                value = self._leaves[index].value
                if value is None:
                    self._leaves[index] = new
                else:
                    value[...] = new.value

        carry_through(take)

    def _flatten(self, tree: Any, what: str) -> list[Any]:
        try:
            return list(self._structure.flatten_up_to(tree))
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"the {what} do not have the structure of the parameters: {error}"
            ) from error


def _check_replacement(
    name: str, old: np.ndarray | None, new: np.ndarray | None, allow_infinity: bool
) -> None:
    was, now = (
        "untrained" if value is None else f"{value.dtype}{list(value.shape)}"
        for value in (old, new)
    )
    if was != now:
        raise InvalidArgumentError(f"the value of {name!r} cannot change from {was} to {now}")
    if new is not None and (np.isnan(new).any() if allow_infinity else not np.isfinite(new).all()):
        raise NonFiniteError(f"the new value of {name!r} is not finite")
