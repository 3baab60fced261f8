"""Puts a core optimizer behind a pytree."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

import pyrift
from pyrift.errors import InvalidArgumentError, RiftError
from pyrift.jax._mirror import Mirror
from pyrift.jax._trees import Group, sort_into

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


class Optimizer:
    """What all rules share. A step either succeeds or changes nothing.

    The optimizer copies the pytree `parameters` to the host, trains its float leaves there, and
    hands out new leaves like the originals. `groups` override options for some of them.

    Options, their defaults, and every attribute not listed here (`learning_rate`, `groups`,
    `step_count`, `state()`, `load_state()` and so on) are those of the class of the same name in
    `pyrift`.
    """

    __slots__ = ("__weakref__", "_core", "_lock", "_mirror")
    _rule: ClassVar[type[pyrift.Optimizer]] = pyrift.Optimizer

    def __init__(self, parameters: Any, *, groups: Sequence[Group] = (), **options: Any) -> None:
        mirror = Mirror(parameters)
        originals = dict(zip(mirror.names, jax.tree.leaves(parameters), strict=True))
        trained = {name: originals[name] for name in mirror.values}
        members = [
            pyrift.Group({name: mirror.values[name] for name in names}, **overrides)
            for names, overrides in sort_into(groups, trained)
        ]
        self._core = self._rule(members, **options)
        self._mirror: Mirror | None = mirror
        self._lock = threading.RLock()

    def step(self, gradients: Any, *, gradient_scale: float = 1.0) -> tuple[Any, pyrift.StepStats]:
        """Returns the new parameters, and what the step did. Call it outside `jax.jit`.

        `gradients` has the parameters' structure. A leaf whose gradient is None is left alone.
        """
        with self._lock:
            mirror = self._open()
            fetched = mirror.fetch(gradients)
            # Forgotten beforehand, so that no interrupt can leave old leaves passing for new ones.
            unchanged = mirror.published
            mirror.forget_trained(fetched)
            try:
                stats = self._core.step(fetched, gradient_scale=gradient_scale)
            except RiftError:
                mirror.published = unchanged
                raise
            if stats.skipped:
                mirror.published = unchanged
            del unchanged, fetched  # the devices may need the room
            try:
                return mirror.publish(), stats
            except Exception as error:
                error.add_note(f"The step is complete ({stats}): read optimizer.parameters.")
                raise

    @property
    def parameters(self) -> Any:
        """The pytree as it is now. Assign to it to change values between steps."""
        with self._lock:
            return self._open().publish()

    @parameters.setter
    def parameters(self, parameters: Any) -> None:
        with self._lock:
            self._open().overwrite(parameters)

    def save_checkpoint(
        self,
        path: str | os.PathLike[str],
        *,
        rng: np.random.Generator | None = None,
        batch_position: Any = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """`pyrift.save_checkpoint` of the float leaves and the state, straight from the host."""
        with self._lock:
            pyrift.save_checkpoint(
                path,
                self._open().values,
                self._core,
                rng=rng,
                batch_position=batch_position,
                metadata=metadata,
            )

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        *,
        rng: np.random.Generator | None = None,
        state: bool = True,
    ) -> pyrift.TrainingCheckpoint:
        """`pyrift.load_checkpoint` into `parameters` and, if `state`, into the optimizer."""
        with self._lock:
            mirror = self._open()
            mirror.forget_published()
            core = self._core if state else None
            return pyrift.load_checkpoint(path, mirror.values, core, rng=rng)

    def close(self) -> None:
        """Frees the state and the host's copies. Leaves that were handed out stay valid."""
        with self._lock:
            self._mirror = None
            self._core.close()

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        self._core.__reduce__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._core, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._core, name, value)

    def __dir__(self) -> set[str]:
        return {*super().__dir__(), *(name for name in dir(self._rule) if name[0] != "_")}

    def _open(self) -> Mirror:
        if self._mirror is None:
            raise InvalidArgumentError("the optimizer is closed")
        if get_opaque_trace_state() != _EAGER:  # it would act once, as the function is traced
            raise InvalidArgumentError(
                "the optimizer cannot be used under jit, grad, vmap or scan: "
                "return the gradients from the traced function, and step outside it"
            )
        return self._mirror
