"""Everything that one step covers, ready to be stepped again for as long as nothing changes."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from pyrift._ffi.native import check, decode, ffi, lib, new_struct, query
from pyrift._optimizer.binding import step_and_finish
from pyrift.errors import NonFiniteError
from pyrift.torch._optimizer import notices
from pyrift.torch._optimizer.handle import Handle, norms_by_name
from pyrift.torch._optimizer.keywords import Keywords
from pyrift.torch._ranks.exchange import Exchange
from pyrift.torch._ranks.phases import Phases
from pyrift.torch._ranks.ranks import Placed, Ranks

if TYPE_CHECKING:
    from pyrift.torch._optimizer.queue import Queue


class Part(Protocol):
    """The parameters of one optimizer."""

    handles: list[Handle]
    exchange: Exchange | None

    def follow(self, placed: Placed) -> bool:
        """Takes in this step's gradients and options. False if that needs a new plan."""

    def prepare(self) -> None:
        """The last of what can fail on this rank alone."""

    def commit(self) -> None:
        """Catches up with a step that librift has taken. Doing it again changes nothing."""

    def release(self) -> None:
        """Lets go of what only the step needed."""


class Plan:
    def __init__(
        self, parts: Sequence[Part], ranks: Ranks, keywords: Keywords, names: dict[int, str]
    ) -> None:
        """`names` are by the parameters' ids, in the order of the model."""
        self.parts, self.ranks, self.keywords, self.names = parts, ranks, dict(keywords), names
        self.handles = [handle for part in parts for handle in part.handles]
        self.queue: Queue | None = None  # if the steps can be queued
        self.is_outdated = False  # it has been kept only for the sake of its queue
        self.stats = new_struct("rt_step_stats")
        self._phases = Phases(self.handles, ranks, [p.exchange for p in parts if p.exchange])
        self._is_one_call = not ranks.groups and len(self.handles) == 1

    def resume(self, step_count: int, guard: Any) -> None:
        count = ffi.new("int64_t*", step_count)
        for handle in self.handles:
            handle.bind_state({"step": (int(ffi.cast("uintptr_t", count)), 1, lib.RT_INT64)})
            check(lib.rt_adam_set_guard(handle.pointer, guard))

    def step(self, report: Callable[[], None], scale: float = 1, is_vetoed: bool = False) -> None:
        """Calls `report` once `stats` is filled in, and again if Ctrl-C interrupts that."""
        stats, phases = self.stats, self._phases
        is_one_call = self._is_one_call and not is_vetoed

        def finish() -> None:
            if not is_one_call:
                phases.apply(stats)
            if stats.step >= 0:
                if not stats.skipped:
                    for part in self.parts:
                        part.commit()
                report()

        def take() -> None:
            if is_one_call:
                (only,) = self.handles
                check(lib.rt_adam_step_with(only.pointer, only.gradients, only.count, scale, stats))
            else:
                phases.agree(scale, is_vetoed)

        try:
            step_and_finish(take, stats, finish)
            if not is_one_call:
                phases.raise_errors()
        except NonFiniteError as error:
            raise NonFiniteError(self._about_whole_model(str(error))) from None
        finally:
            if not is_one_call:
                phases.forget()
            self.release()

    def release(self) -> None:
        for part in self.parts:
            part.release()

    def gradient_norms(self) -> dict[str, float]:
        return norms_by_name(self.handles, lambda handle: handle.norms(), self.names)

    def explain_skip(self) -> str:
        texts = (decode(query("char*", lib.rt_adam_explain_skip, h.pointer)) for h in self.handles)
        return self._about_whole_model(notices.most_telling(texts))

    def _about_whole_model(self, message: str) -> str:
        for handle in self.handles:
            message = handle.reword(message)
        return notices.about_whole_model(message, self.gradient_norms())
