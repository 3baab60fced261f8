"""The one optimizer under every rule."""

import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import call
from typing import Any, ClassVar, NoReturn, Self, cast

import numpy as np

from pyrift._arrays.libraries import library_of
from pyrift._arrays.library import Library
from pyrift._arrays.sparse import SparseRows
from pyrift._arrays.streams import Ordered, handle_of
from pyrift._arrays.tables import GradientTable
from pyrift._arrays.views import HOST
from pyrift._ffi.forks import Abandoned, watch_lock_of
from pyrift._ffi.interrupts import carry_through
from pyrift._ffi.native import BACKENDS, check, ffi, lib, name_of, new_struct, number
from pyrift._optimizer.binding import Binding, step_and_finish
from pyrift._optimizer.options import (
    CHOICES,
    Flag,
    GroupOptions,
    Groups,
    NativeOptions,
    RuleOptions,
)
from pyrift._optimizer.parameters import Parameter, Parameters, collect
from pyrift._optimizer.queued import Queue
from pyrift._optimizer.signatures import Keywords
from pyrift._optimizer.state import export_state, import_state
from pyrift._optimizer.stats import StepStats, stats_of
from pyrift.errors import InvalidArgumentError, RiftError


class Optimizer(Keywords):
    """What all rules share. A step either succeeds or changes nothing.

    `parameters` is a mapping of names to `Parameter`s or arrays, a sequence of them (named "0",
    "1", ...), or a list of `Group`s. Besides its own options, every rule takes:

    learning_rate, weight_decay: see the rule's equations.
    maximize=False: ascend instead.
    maximum_gradient_norm: clip by the global L2 norm; None for no clipping.
    ema_decay=0: above 0, keep a moving average of the values. See `averaged_parameters`.
    spike_factor=20: with no maximum, a step whose norm is this many times the recent norms is
        scaled down to them. None turns that off.
    max_consecutive_skips=50: raise at a bad step that follows this many skips; None for no limit.
    on_nonfinite="raise": or "skip" a step with a bad gradient or an overflow.
    validation="full": or "gradients", which does not look for values that are already non-finite;
        or "none", one pass with no guarantee and no clipping.
    state_storage="contiguous": or "paged", in bounded allocations of whole pages.
    page_size=4096: elements per page.
    state_precision="float32": or "bfloat16" or "int8", which round at random from `seed` (0).
    state_spill=None: or a directory for the state of CPU parameters, "host" for that of CUDA ones.
    stream=None: see the `stream` attribute.
    capturable=False: let a CUDA GPU decide each step, which then never waits, and can be captured
        in a CUDA graph. Bad steps are skipped. See `step`.
    """

    # With no __dict__, a misspelt option raises instead of being ignored.
    __slots__ = (
        "__weakref__",
        "_binding",
        "_constructed_options",
        "_constructed_overrides",
        "_fixed_options",
        "_handle",
        "_lock",
        "_overrides",
        "_queue",
        "_release",
        "_stats",
        "_stream",
    )
    _rule: ClassVar[RuleOptions]

    def __init__(self, parameters: Parameters, **options: Any) -> None:
        if not hasattr(self, "_rule"):
            raise InvalidArgumentError("Optimizer is only a base: use a rule, such as Adam or SGD")
        self._lock = threading.RLock()
        watch_lock_of(self)
        self._handle: Any = None
        collected = collect(parameters)
        stream = options.pop("stream", None)
        is_capturable = Flag("capturable").to_c(options.pop("capturable", False))
        given = Queue.options_for(options) if is_capturable else options
        native = NativeOptions(type(self), given, collected.groups)
        native.struct.capturable = is_capturable
        self._binding: Binding | None = Binding(collected)
        self._queue = Queue(self._binding.device) if is_capturable else None
        self.stream = stream
        self._overrides = native.overrides  # librift does not say which options a group overrides
        self._stats = new_struct("rt_step_stats")
        self._fixed_options = native.fixed()
        with self._ordered(self._binding) as native.struct.stream:
            self._handle = self._binding.create_handle(native.struct)
            # The finalizer is tied to the handle, not to the optimizer. In a reference cycle, the
            # optimizer's weak references die before the __del__ of an owner that may still use it.
            address = ffi.cast("void*", self._handle)
            self._release = weakref.finalize(self._handle, _release, address, self._binding.memory)
            self._release.atexit = False  # a daemon thread may still be stepping
        # Loading a checkpoint compares these with the saved run's. A seed not given is None.
        self._constructed_options = self.options | ({} if "seed" in options else {"seed": None})
        self._constructed_overrides = list(map(dict, native.overrides))

    def step(
        self,
        gradients: Mapping[str, Any] | Iterable[Any] | SparseRows | None = None,
        *,
        gradient_scale: float = 1.0,
        learning_rate: Any = None,
    ) -> StepStats:
        """Clips the gradients, updates state and values, and zeroes the bound gradients.

        `gradients`, by name or in order, are used instead of the bound ones, and only read. They
        may be `SparseRows`.
        `gradient_scale` multiplies every gradient first, to undo loss scaling.

        With `capturable`, `learning_rate` is this step's own: a 0-d array on the parameters'
        device, which each replay of a graph reads anew. On CUDA the stats wait for the GPU when
        they are read, which must be before the next step. A step that fails there raises then, or
        at a later step.
        """
        scale = number("gradient_scale", gradient_scale)
        with self._lock:
            binding = self._refreshed()
            passed = binding.read_passed(gradients)
            if self._queue:
                return cast("StepStats", self._queue.step(self, passed, scale, learning_rate))
            if learning_rate is not None:
                raise InvalidArgumentError(
                    "step() takes a learning_rate only with capturable=True; set the attribute"
                )
            return self._step_and_wait(binding, passed, scale)

    def _step_and_wait(
        self, binding: Binding, passed: GradientTable | None, scale: float
    ) -> StepStats:
        stats = self._stats
        if binding.needs_finishing:
            step = partial(self._step, binding, passed, scale)
            step_and_finish(step, stats, partial(binding.finish_step, passed, stats))
        else:
            self._step(binding, passed, scale)
        return stats_of(stats)

    def _step(self, binding: Binding, passed: GradientTable | None, scale: float) -> None:
        if passed is None:
            self._run(binding, (), lib.rt_adam_step, scale, self._stats)
        else:
            arguments = passed.table, len(passed.gradients), scale, self._stats
            self._run(binding, passed.libraries, lib.rt_adam_step_with, *arguments)

    def zero_gradients(self) -> None:
        """Zeroes the bound gradients."""
        with self._lock:
            binding = self._refreshed()

            def zero() -> None:
                self._run(binding, (), lib.rt_adam_zero_gradients)
                binding.finish_zeroing()

            carry_through(zero)

    @contextmanager
    def averaged_parameters(self) -> Iterator[None]:
        """Within the block, the parameters hold the average that `ema_decay` keeps.

        However the block ends, they then get their own values back, bit for bit. Inside it, the
        optimizer refuses to step, and to save or load its state.

        >>> import numpy as np, pyrift
        >>> w = np.zeros(1)
        >>> optimizer = pyrift.SGD([w], learning_rate=1, ema_decay=0.75)
        >>> _ = optimizer.step([np.array([-4.0])]), optimizer.step([np.array([-4.0])])
        >>> with optimizer.averaged_parameters():
        ...     print(w)
        [5.]
        >>> w
        array([8.])
        """
        is_ours = True  # False once this block must not swap out, as when an outer one swapped in

        def put_back() -> None:
            nonlocal is_ours
            if is_ours and not self.closed:
                self._write_values(lib.rt_adam_swap_out_average)
            is_ours = False

        try:
            try:
                self._write_values(lib.rt_adam_swap_in_average)
            except RiftError:
                is_ours = False
                raise
            try:
                yield
            finally:
                put_back()  # a first try, since Ctrl-C could land on the way into carry_through
        finally:
            carry_through(put_back)

    def _write_values(self, function: Any, *arguments: Any) -> None:
        """Calls a function of librift that writes to the values, and tells their autograd."""
        with self._lock:
            binding = self._refreshed()
            try:
                self._run(binding, (), function, *arguments)
            finally:
                for note_write, arrays in binding.values.writes:
                    note_write(arrays)

    def full_values(self) -> dict[str, Any]:
        """Copies of the values as training follows them: 16-bit ones with their remainders added.

        They are float32, or float64 for such a value, in the value's library and on its device.
        Inside `averaged_parameters` they are the average, before it was rounded to 16 bits.

        >>> import ml_dtypes, numpy as np, pyrift
        >>> w = np.ones(1, ml_dtypes.bfloat16)
        >>> optimizer = pyrift.SGD({"w": w}, learning_rate=1e-3)
        >>> _ = optimizer.step([np.ones(1)])
        >>> float(w[0]), optimizer.full_values()
        (1.0, {'w': array([0.999], dtype=float32)})
        """
        with self._lock:
            binding = self._refreshed()
            names, layouts = binding.names, binding.layouts
            copies = [
                library_of(value).empty(view, view.wide_type)
                for value, view in zip(binding.values.arrays, layouts.views, strict=True)
            ]
            made = GradientTable(names, copies, binding.device, layouts, written=True)
            self._run(binding, made.libraries, lib.rt_adam_full_values, made.table, len(names))
            return dict(zip(names, copies, strict=True))

    def gradient_norms(self) -> dict[str, float]:
        """The norm of each parameter's gradient in the latest step, before clipping.

        A step that was skipped or refused has them too: the bad gradients' are not finite. An
        absent gradient's is 0.
        """
        with self._lock:
            names = self._open().names
            norms = ffi.new("double[]", len(names))
            self._call(lib.rt_adam_gradient_norms, norms, len(names))
            return dict(zip(names, norms, strict=True))

    def state(self) -> dict[str, np.ndarray]:
        """Copies of the state: "step", "<slot>.<name>", and "step.<name>" where a count differs."""
        with self._on_stream() as binding:
            return export_state(self._handle, binding.layouts, borrow=False)

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Copies in a whole `state()`, matched by name, or refuses it and changes nothing."""
        with self._on_stream() as binding:
            import_state(self._handle, binding.layouts, state, spill=self.state_spill)

    def close(self) -> None:
        """Frees the state and lets go of the parameters. Closing twice is harmless."""
        if isinstance(self._lock, Abandoned):
            return
        # A signal handler may call this in the middle of another call, which still needs the
        # state. The finalizer then frees it once that call has let go of the handle.
        in_mid_call = self._lock._is_owned()  # type: ignore[attr-defined]
        with self._lock:
            if self._binding and not in_mid_call:  # it may be inside `averaged_parameters`
                with suppress(RiftError):  # a lost device must not keep it open
                    self._run(self._binding, (), lib.rt_adam_swap_out_average)
            self._binding, self._handle = None, ffi.NULL
            if not in_mid_call:
                self._release()

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        try:
            count, options = self.parameter_tensor_count, self.options
        except (InvalidArgumentError, AttributeError):  # closed, or refused at construction
            return f"{type(self).__name__}(closed)"
        listed = ", ".join(f"{name}={value!r}" for name, value in options.items())
        return f"{type(self).__name__}({count} parameter{'s' * (count != 1)}, {listed})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an optimizer cannot be copied or pickled; use state() and load_state()")

    @property
    def closed(self) -> bool:
        return self._binding is None

    @property
    def stream(self) -> Any:
        """The CUDA stream to run on: torch's, CuPy's or an integer handle.

        None, the default, is whichever stream is current in the parameters' library at each call.
        """
        self._open()
        return self._stream

    @stream.setter
    def stream(self, stream: Any) -> None:
        if stream is not None:
            handle_of(stream)
        backend = name_of(self._open().device.backend, BACKENDS)
        if backend != "cuda" and stream is not None:
            raise InvalidArgumentError(f"parameters on the {backend} backend take no stream")
        self._stream = stream

    @property
    def groups(self) -> Sequence[GroupOptions]:
        self._open()
        return Groups(self, len(self._overrides))

    @property
    def options(self) -> dict[str, Any]:
        """The options as they are now, in the form that the constructor takes."""
        return {name: getattr(self, name) for name in self._rule.of_optimizer} | self._fixed_options

    @property
    def backend(self) -> str:
        return name_of(self._query("rt_backend", lib.rt_adam_backend), BACKENDS)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(self._open().names)

    @property
    def parameter_tensor_count(self) -> int:
        return int(self._query("uint64_t", lib.rt_adam_parameter_count))

    @property
    def capturable(self) -> bool:
        self._open()
        return self._queue is not None

    @property
    def last_step(self) -> StepStats:
        """The stats of the latest step that was taken or skipped, by a call or by a graph."""
        stats = new_struct("rt_step_stats")
        self._call(lib.rt_adam_last_step, stats)
        return stats_of(stats)

    @property
    def step_count(self) -> int:
        return int(self._query("int64_t", lib.rt_adam_step_count))

    @property
    def skipped_step_count(self) -> int:
        return int(self._query("int64_t", lib.rt_adam_skipped_step_count))

    @property
    def spike_count(self) -> int:
        """Steps whose gradients were scaled down because of `spike_factor`."""
        return int(self._guard().spike_count)

    @property
    def slow_step_count(self) -> int:
        """Steps too extreme to be proved safe, which ran in double. Ordinary training has none."""
        return int(self._query("int64_t", lib.rt_adam_slow_step_count))

    @property
    def state_storage(self) -> str:
        storage = self._query("rt_state_storage", lib.rt_adam_state_storage)
        return name_of(storage, CHOICES["state_storage"])

    @property
    def state_precision(self) -> str:
        self._open()
        return str(self._fixed_options["state_precision"])

    @property
    def state_spill(self) -> str | None:
        """None, "host", or the absolute path of a directory."""
        self._open()
        place: str | None = self._fixed_options["state_spill"]
        return place

    @property
    def state_page_size(self) -> int:
        return int(self._query("uint64_t", lib.rt_adam_state_page_size))

    page_size = state_page_size

    @property
    def state_page_count(self) -> int:
        """The sum of ceil(size / page_size) over the parameters; 0 for contiguous state."""
        return int(self._query("uint64_t", lib.rt_adam_state_page_count))

    @property
    def state_payload_bytes(self) -> int:
        return int(self._query("uint64_t", lib.rt_adam_state_payload_bytes))

    def _open(self) -> Binding:
        if self._binding is None:
            raise InvalidArgumentError("the optimizer is closed")
        return self._binding

    def _guard(self) -> Any:
        guard = new_struct("rt_guard")
        self._call(lib.rt_adam_get_guard, guard)
        return guard

    def _refreshed(self) -> Binding:
        binding = self._open()
        if binding.epoch is not Parameter._epoch or (
            binding.watches and not all(map(call, binding.watches))
        ):
            if self._queue:  # set the stream first: librift sends new addresses to the GPU on it
                self._run(binding, (), lambda _: lib.RT_OK)
            binding.refresh(self._handle)
        return binding

    def _call(self, function: Any, *arguments: Any) -> None:
        with self._lock:
            binding = self._open()
            if self._queue:  # then any call may queue work, so the stream has to be set
                self._run(binding, (), function, *arguments)
            else:
                check(function(self._handle, *arguments))

    def _query(self, c_type: str, function: Any, *arguments: Any) -> Any:
        result = ffi.new(f"{c_type}*")
        self._call(function, *arguments, result)
        return result[0]

    def _ordered(self, binding: Binding, libraries: Iterable[Library] = ()) -> Ordered:
        chosen = None if self._stream is None else handle_of(self._stream)
        everyone = dict.fromkeys([*binding.libraries, *libraries])
        return Ordered(binding.device, everyone, chosen, self._handle)

    @contextmanager
    def _on_stream(self) -> Iterator[Binding]:
        with self._lock, self._ordered(self._open()) as stream:
            self._call(lib.rt_adam_set_stream, stream)
            yield self._open()

    @contextmanager
    def _borrowed_state(self) -> Iterator[dict[str, np.ndarray]]:
        """`state()` without copies where it can be. Other threads' calls wait for the block."""
        with self._on_stream() as binding:
            handle = self._handle  # keeps the state alive
            state = export_state(handle, binding.layouts, borrow=True, spill=self.state_spill)
            try:
                yield state
            except BaseException as error:
                # The views die with the optimizer. A debugger or test runner that printed them
                # from the traceback after close() would read freed memory.
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                state.clear()

    def _run(
        self, binding: Binding, libraries: Iterable[Library], function: Any, *arguments: Any
    ) -> None:
        if binding.device is HOST:
            check(function(self._handle, *arguments))
            return
        with self._ordered(binding, libraries) as stream:
            check(lib.rt_adam_set_stream(self._handle, stream))
            check(function(self._handle, *arguments))


def _release(handle: Any, _memory: object) -> None:
    """`_memory` has to last until the device has finished with it."""
    lib.rt_adam_release(handle)
