"""A pytree's values on the host, and the leaves that were last made from them."""

from typing import Any

import jax
import numpy as np

from pyrift.errors import InvalidArgumentError, NonFiniteError
from pyrift.jax._leaves import ConcreteArray, fetch, mirror, start_fetching
from pyrift.jax._trees import names_of

_STALE = object()


class Mirror:
    def __init__(self, tree: Any) -> None:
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
        # Otherwise gradients are on the host already, each in one piece.
        self._transfers = jax.default_backend() != "cpu" or any(
            type(leaf) is ConcreteArray and not leaf.is_fully_replicated for leaf in originals
        )
        self.forget_published()

    def fetch(self, gradients: Any) -> dict[str, Any]:
        """The gradients of `values` on the host, or None where there is none."""
        listed = self._flatten(gradients, "gradients")
        if self._transfers:
            start_fetching(listed)
        fetched = dict(zip(self.names, map(fetch, listed, self.names), strict=True))
        for name in self._carried:
            if fetched.pop(name) is not None:
                raise InvalidArgumentError(
                    f"{name!r} is not float32, float64, bfloat16 or float16, and cannot be "
                    "trained; its gradient must be None or float0"
                )
        return fetched

    def forget_published(self) -> None:
        self.published = [_STALE] * len(self.names)

    def forget_trained(self, gradients: dict[str, Any]) -> None:
        """Replaces `published`, keeping only what a step with these gradients leaves alone."""
        self.published = [
            leaf if gradients.get(name) is None else _STALE
            for name, leaf in zip(self.names, self.published, strict=True)
        ]

    def publish(self) -> Any:
        published = self.published
        for index, leaf in enumerate(published):
            if leaf is _STALE or (isinstance(leaf, jax.Array) and leaf.is_deleted()):
                published[index] = self._leaves[index].publish()
        return self._structure.unflatten(published)

    def overwrite(self, tree: Any) -> None:
        """Takes every leaf of `tree`, or none."""
        originals = self._flatten(tree, "new parameters")
        start_fetching(originals)
        leaves = list(map(mirror, originals, self.names))
        for name, leaf in zip(self.names, leaves, strict=True):
            _check_replacement(name, self.values.get(name), leaf.value)
        for name, original in zip(self.names, originals, strict=True):
            if not jax.tree_util.all_leaves([original]):
                raise InvalidArgumentError(f"{name!r} cannot change from a leaf to a subtree")
        self.forget_published()
        for index, (old, new) in enumerate(zip(self._leaves, leaves, strict=True)):
            if old.value is None:
                self._leaves[index] = new
            else:
                old.value[...] = new.value

    def _flatten(self, tree: Any, what: str) -> list[Any]:
        try:
            return list(self._structure.flatten_up_to(tree))
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"the {what} do not have the structure of the parameters: {error}"
            ) from error


def _check_replacement(name: str, old: np.ndarray | None, new: np.ndarray | None) -> None:
    was, now = (
        "untrained" if value is None else f"{value.dtype}{list(value.shape)}"
        for value in (old, new)
    )
    if was != now:
        raise InvalidArgumentError(f"the value of {name!r} cannot change from {was} to {now}")
    if new is not None and not np.isfinite(new).all():
        raise NonFiniteError(f"the new value of {name!r} is not finite")
