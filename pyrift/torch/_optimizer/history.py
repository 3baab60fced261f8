"""What an optimizer remembers of its steps besides the state: the spike guard, and skips."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from pyrift._ffi.native import check, integer, lib, new_struct, number
from pyrift._optimizer.stats import StepStats
from pyrift.errors import InvalidArgumentError
from pyrift.torch._optimizer.handle import Handle
from pyrift.torch._optimizer.scaler import Attempts

if TYPE_CHECKING:
    from pyrift.torch._optimizer.queue import Queue

_GUARD_COUNTS = "measured_steps", "spike_count", "consecutive_skips"


class History:
    def __init__(self) -> None:
        self.guard = new_struct("rt_guard")
        self.step_count = self.skipped_step_count = 0
        # The guard starts afresh at a parameter's first step. Where the state keeps no count, as
        # under plain SGD, only these ids tell which parameters have had one.
        self.stepped: set[int] = set()
        self.scaler_attempts = Attempts()
        self.is_averaged = False  # the parameters hold the average in place of their values
        self.last_step: StepStats | None = None
        self.queue: Callable[[], Queue | None] = lambda: None  # set while steps are queued on a GPU
        self.has_graph = False

    def check_no_graph(self, change: str) -> None:
        if self.has_graph:
            raise InvalidArgumentError(
                f"a step was captured in a CUDA graph, which would miss {change}. Call "
                "optimizer.forget_graphs() first, then take a step and capture again"
            )

    def check_average_is_out(self) -> None:
        if self.is_averaged:
            raise InvalidArgumentError(
                "the average is swapped into the parameters: leave averaged_parameters() first"
            )

    def saved(self, parameters: Sequence[Tensor]) -> dict[str, Any]:
        """Plain numbers, or nothing while there is nothing to remember.

        A reader that fills in a fresh optimizer's `state_dict` then asks no file for these keys.
        """
        numbers = {name: getattr(self.guard, name) for name in ("reference", *_GUARD_COUNTS)}
        numbers["skipped_step_count"] = self.skipped_step_count
        waiting = [place for place, each in enumerate(parameters) if id(each) not in self.stepped]
        return numbers | {"never_stepped": waiting} if any(numbers.values()) else {}

    @classmethod
    def loaded(cls, saved: Any, parameters: Sequence[Tensor], checker: Handle) -> "History":
        """Refuses numbers that librift would, by handing them to `checker`."""
        history = cls()
        if not saved:
            return history
        if not isinstance(saved, Mapping):
            raise InvalidArgumentError(f"the saved guard is a {type(saved).__name__}, not a dict")
        history.guard.reference = number("the guard's reference", saved.get("reference"))
        for name in _GUARD_COUNTS:
            setattr(history.guard, name, integer(f"the guard's {name}", saved.get(name), "int64_t"))
        check(lib.rt_adam_set_guard(checker.pointer, history.guard))
        skips = saved.get("skipped_step_count")
        history.skipped_step_count = integer("skipped_step_count", skips, "uint64_t")
        waiting = set(saved.get("never_stepped", ()))
        history.stepped = {id(each) for n, each in enumerate(parameters) if n not in waiting}
        return history
