"""Puts a core optimizer behind a pytree."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar, dataclass_transform

import jax
import numpy as np

import pyrift
from pyrift._checkpoint import checkpoint
from pyrift._optimizer.signatures import Keywords, show_keywords
from pyrift._optimizer.together import members_of, one_for_each, with_locks
from pyrift.errors import InvalidArgumentError, RiftError
from pyrift.jax._mirror import Change, Mirror
from pyrift.jax._private import is_tracing
from pyrift.jax._trees import Group, refuse_learning_rate, sort_into

T = TypeVar("T", bound="Optimizer")

if TYPE_CHECKING:  # the constructor's arguments, in the way that `Keywords` gives the core's
    from dataclasses import KW_ONLY, InitVar, dataclass

    @dataclass(eq=False, repr=False)
    class TreeKeywords(Keywords):
        parameters: InitVar[Any]
        _: KW_ONLY
        groups: InitVar[Sequence[Group]] = ()

else:
    TreeKeywords = Keywords


class Optimizer(TreeKeywords):
    """What all rules share. A step either succeeds or changes nothing.

    The optimizer copies the pytree `parameters` to the host, trains its float leaves there, and
    hands out new leaves like the originals. `groups` override options for some of them.

    Options, their defaults, and every attribute not listed here (`learning_rate`, `groups`,
    `step_count`, `state()`, `load_state()` and so on) are those of the class of the same name in
    `pyrift`.
    """

    __slots__ = ("__weakref__", "_core", "_lock", "_mirror")
    _core_class: ClassVar[type[pyrift.Optimizer]] = pyrift.Optimizer
    _own_defaults: ClassVar[Mapping[str, Any]] = {}  # those that differ from the core's

    def __init__(self, parameters: Any, *, groups: Sequence[Group] = (), **options: Any) -> None:
        refuse_learning_rate(parameters, type(self).__name__)
        mirror = Mirror(parameters, allow_infinity=options.get("validation", "full") != "full")
        originals = dict(zip(mirror.names, jax.tree.leaves(parameters), strict=True))
        trained = {name: originals[name] for name in mirror.values}
        members = [
            pyrift.Group({name: mirror.values[name] for name in names}, **overrides)
            for names, overrides in sort_into(groups, trained)
        ]
        self._core = self._make_core(members, options)
        self._mirror: Mirror | None = mirror
        self._lock = threading.RLock()

    def _make_core(self, members: list[pyrift.Group], options: dict[str, Any]) -> pyrift.Optimizer:
        return self._core_class(members, **{**self._own_defaults, **options})

    def step(
        self, gradients: Any, parameters: Any = None, *, gradient_scale: float = 1.0
    ) -> tuple[Any, pyrift.StepStats]:
        """Returns the new parameters, and what the step did. Call it outside `jax.jit`.

        `gradients` has the parameters' structure. A leaf whose gradient is None is left alone.
        `parameters` is the pytree to step from, with any changes that you have made to it. Without
        it, the step goes on from the optimizer's own copy.
        """
        with self._lock:
            mirror = self._open()
            stats = _step(
                [(mirror, mirror.plan_step(gradients, parameters))],
                lambda fetched: self._core.step(fetched[0], gradient_scale=gradient_scale),
            )
            return _publish(mirror, stats), stats

    @property
    def parameters(self) -> Any:
        """The pytree as it is now. Assign to it to change values between steps."""
        with self._lock:
            return self._open().publish()

    @parameters.setter
    def parameters(self, parameters: Any) -> None:
        with self._lock:
            self._open().overwrite(parameters)

    @contextmanager
    def averaged_parameters(self) -> Iterator[Any]:
        """Gives a pytree of the average that `ema_decay` keeps, which stays valid after the block.

        Its leaves are new, so the optimizer's own parameters are the same inside the block.
        """
        with self._lock:
            mirror = self._open()
            with self._core.averaged_parameters():
                averaged = mirror.publish_apart()
        yield averaged

    def full_values(self) -> Any:
        """The pytree as training follows it: 16-bit leaves in float32, with their remainders."""
        with self._lock:
            return self._open().publish_widened(self._core.full_values())

    def save_checkpoint(
        self,
        path: str | os.PathLike[str],
        *,
        rng: np.random.Generator | None = None,
        batch_position: Any = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """`pyrift.save_checkpoint` of the array leaves and the state, straight from the host."""
        with self._lock:
            mirror = self._open()
            arguments = mirror.values, self._core, rng, batch_position, metadata
            checkpoint.save(path, *arguments, carried=mirror.carried_arrays())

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
            return checkpoint.load(path, mirror.values, core, rng, carried=mirror.carried_arrays())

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

    def __repr__(self) -> str:
        return type(self).__name__ + repr(self._core).removeprefix(self._core_class.__name__)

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
        return {*super().__dir__(), *(name for name in dir(self._core_class) if name[0] != "_")}

    def _open(self) -> Mirror:
        if self._mirror is None:
            raise InvalidArgumentError("the optimizer is closed")
        if is_tracing():  # the call would act only once, while the function is being traced
            raise InvalidArgumentError(
                "the optimizer cannot be used under jit, grad, vmap or scan: "
                "return the gradients from the traced function, and step outside it"
            )
        return self._mirror


@dataclass_transform(kw_only_default=True, eq_default=False)
def rule(cls: type[T]) -> type[T]:
    """Puts the core's class of the same name behind this one."""
    core = cls._core_class = getattr(pyrift, cls.__name__)
    for name in vars(cls).keys() & core._rule.of_optimizer.keys():
        delattr(cls, name)  # so that it is looked up in the core
    show_keywords(cls, {"groups": (), **core._rule.defaults, **cls._own_defaults})
    return cls


def step_together(
    optimizers: Iterable[Optimizer],
    gradients: Sequence[Any],
    parameters: Sequence[Any] | None = None,
    *,
    gradient_scale: float = 1.0,
) -> tuple[list[Any], pyrift.StepStats]:
    """`pyrift.step_together` over pytrees. Each list has an entry for each optimizer."""
    members = members_of(optimizers, Optimizer)
    given = one_for_each(members, gradients, "gradients")
    trees = one_for_each(members, parameters, "parameters")
    cores = [member._core for member in members]

    def step() -> tuple[list[Any], pyrift.StepStats]:
        mirrors = [member._open() for member in members]
        stats = _step(
            list(zip(mirrors, map(Mirror.plan_step, mirrors, given, trees), strict=True)),
            lambda fetched: pyrift.step_together(cores, fetched, gradient_scale=gradient_scale),
        )
        return [_publish(mirror, stats) for mirror in mirrors], stats

    return with_locks(members, step)


def _step(
    changes: list[tuple[Mirror, Change]], step_cores: Callable[[list[Any]], pyrift.StepStats]
) -> pyrift.StepStats:
    """The gradients and old leaves are let go on return, as the devices may need their room."""
    for mirror, change in changes:
        mirror.begin_step(change)
    try:
        stats = step_cores([change.gradients for _, change in changes])
    except (RiftError, MemoryError):
        for mirror, change in changes:
            mirror.undo_step(change)
        raise
    if stats.skipped:
        for mirror, change in changes:
            mirror.skip_step(change)
    return stats


def _publish(mirror: Mirror, stats: pyrift.StepStats) -> Any:
    try:
        return mirror.publish()
    except Exception as error:
        error.add_note(f"The step is complete ({stats}): read optimizer.parameters.")
        raise
