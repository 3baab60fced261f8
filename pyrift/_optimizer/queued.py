"""Steps that a GPU decides by itself, so that the host never waits for them."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from pyrift._arrays.libraries import device_of, is_array, library_of, view_of
from pyrift._arrays.library import Library
from pyrift._arrays.tables import GradientTable
from pyrift._arrays.views import NATIVE_TYPES, Device
from pyrift._ffi.native import lib, new_struct
from pyrift._optimizer.binding import step_and_finish
from pyrift._optimizer.stats import StepStats
from pyrift.errors import InvalidArgumentError

if TYPE_CHECKING:
    from pyrift._optimizer.optimizer import Optimizer


class Queue:
    """How an optimizer steps with `capturable=True`."""

    def __init__(self, device: Device) -> None:
        self._is_on_gpu = device.backend == lib.RT_BACKEND_CUDA
        self._latest: weakref.ref[LateStats] | None = None

    @staticmethod
    def options_for(given: dict[str, Any]) -> dict[str, Any]:
        rate = given.get("learning_rate")
        if is_array(rate) and device_of(rate).backend == lib.RT_BACKEND_CUDA:
            raise InvalidArgumentError(
                "a learning_rate on the GPU would be read only once here; pass it to step()"
            )
        return given if given.get("validation") == "none" else {"on_nonfinite": "skip"} | given

    def step(
        self, optimizer: "Optimizer", passed: GradientTable | None, scale: float, rate: Any
    ) -> "StepStats | LateStats":
        if not self._is_on_gpu:
            return _step_at_once(optimizer, passed, scale, rate)
        binding, progress = optimizer._open(), optimizer._stats
        request, libraries = request_for(passed, scale, rate, binding.device)

        def queue() -> None:
            progress.step = progress.skipped = 0  # the step counts as taken, for all the host knows
            optimizer._run(binding, libraries, lib.rt_adam_queue_step, request)

        step_and_finish(queue, progress, partial(binding.finish_step, passed, progress))
        if earlier := self._latest and self._latest():
            earlier.expire()
        stats = LateStats(optimizer)
        self._latest = weakref.ref(stats)
        return stats


def _step_at_once(
    optimizer: "Optimizer", passed: GradientTable | None, scale: float, rate: Any
) -> StepStats:
    usual = optimizer.learning_rate if rate is not None else None
    try:
        if rate is not None:
            optimizer.learning_rate = rate
        return optimizer._step_and_wait(optimizer._open(), passed, scale)
    finally:
        if usual is not None:
            optimizer.learning_rate = usual


def request_for(
    passed: GradientTable | None, gradient_scale: float, rate: Any, device: Device
) -> tuple[Any, list[Library]]:
    """An rt_queued_step, and the libraries of its arrays. `rate` is None or on the device."""
    request = new_struct("rt_queued_step", gradient_scale=gradient_scale)
    libraries = []
    if passed is not None:
        request.gradients, request.count = passed.table, len(passed.gradients)
        libraries += passed.libraries
    if rate is not None:
        view = view_of(rate, "learning_rate")
        if view.device != device or view.dtype not in NATIVE_TYPES or any(view.shape):
            raise InvalidArgumentError(
                f"learning_rate must be a 0-d array of floats on {device}, not {view.dtype} of "
                f"shape {view.shape} on {view.device}"
            )
        request.learning_rate = view.row
        libraries.append(library_of(rate))
    return request, libraries


class LateStats:
    """Stands for the `StepStats` of a queued step, and waits for the GPU when it is first read."""

    __slots__ = ("__weakref__", "_optimizer", "_stats")

    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer: Optimizer | None = optimizer
        self._stats: StepStats | None = None

    def expire(self) -> None:
        """Called at the next step, since the GPU keeps the stats of only its latest one."""
        self._optimizer = None

    def _read(self) -> StepStats:
        if self._stats is None:
            if self._optimizer is None:
                raise InvalidArgumentError("a step's stats must be read before the next is queued")
            self._stats = self._optimizer.last_step
        return self._stats

    def __getattr__(self, name: str) -> Any:
        if not hasattr(StepStats, name):
            raise AttributeError(name)
        return getattr(self._read(), name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]

    def __eq__(self, other: object) -> bool:
        return other == self._read()

    def __repr__(self) -> str:
        return repr(self._stats) if self._stats else "StepStats(not read yet)"
