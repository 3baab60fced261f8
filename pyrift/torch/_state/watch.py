"""Notices when the caller replaces or moves state that librift has checked, or may have written it.

A write through `.data` or NumPy leaves no trace, and reading the state at every step to find one
would be slow. But whoever writes has to get hold of the state first. So `optimizer.state` notes
that it was asked for, and the state is checked at each step until nobody else refers to it.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain, compress, repeat
from operator import call, eq, is_
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from pyrift._arrays.references import are_held
from pyrift._arrays.torch import has_memory
from pyrift._arrays.torch_private import shares_storage, version_of
from pyrift._arrays.watch import TensorWatch
from pyrift.torch._state.spill import is_spilled
from pyrift.torch._tensors import local

Entry = dict[str, Any]  # the state of one parameter
State = dict[Tensor, Entry]  # the caller may add any other keys and values

_watches: "weakref.WeakValueDictionary[int, Watch]" = weakref.WeakValueDictionary()  # by id(state)
_HAS_SAVED, _IS_TORCHS = "_has_saved_state", "_pyrift_knows_it_is_torchs"


class StateAttribute:
    """`optimizer.state`, as everyone but the step gets it."""

    def __get__(self, optimizer: Any, owner: object = None) -> Any:
        if optimizer is None:
            return self
        if "state" not in vars(optimizer):
            raise AttributeError("state")  # so that a wrapper's __getattr__ is asked
        state = vars(optimizer)["state"]
        if watch := _watches.get(id(state)):
            if watch.catch_up:
                with optimizer._lock:  # or a step in another thread would change its stream
                    catch_up(state)
            watch.is_within_reach = watch.needs_check = True
        return state

    def __set__(self, optimizer: object, state: State) -> None:
        vars(optimizer)["state"] = state


def catch_up(state: State) -> None:
    """Brings the counts in the state up to date with steps that were queued, and waits for them."""
    watch = _watches.get(id(state))
    if watch and watch.catch_up and (method := watch.catch_up()):
        method(state)


def state_for_step(optimizer: object) -> State:
    """The optimizer's state, taken without counting as the caller's doing."""
    attributes = vars(optimizer)
    watch = _watches.get(id(attributes["state"]))
    if watch and watch.is_within_reach:
        watch.is_within_reach = False  # first, for another thread may set it during the search
        if _any_is_held(map(attributes.get, ["state"])) or watch.is_held(
            attributes["state"], _HAS_SAVED in attributes
        ):
            watch.is_within_reach = True
    state: State = attributes["state"]
    return state


def note_saving(optimizer: object) -> None:
    vars(optimizer)[_HAS_SAVED] = True


def is_in_shared_memory(item: object) -> bool:
    """torch calls every CUDA tensor shared."""
    return isinstance(item, Tensor) and item.is_cpu and local(item).untyped_storage().is_shared()


def _any_is_held(items: Iterable[object]) -> bool:
    return any(are_held(items))


def _is_public(tensor: Tensor) -> bool:
    """Whether another process, or another library such as NumPy, may own the tensor's memory.

    Only torch's own can be resized. But `torch.load` and `.numpy()` take that away, so a storage
    that is known to be torch's is marked.
    """
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage.is_shared():
        return True
    if storage.resizable():
        setattr(storage, _IS_TORCHS, True)
        return False
    return bool(tensor.numel()) and not (hasattr(storage, _IS_TORCHS) or is_spilled(tensor))


def note_unpickled(state: State) -> None:
    """The tensors of a pickle are in memory that torch has allocated."""
    for item in chain.from_iterable(map(dict.values, _entries_of(state))):
        if isinstance(item, Tensor) and has_memory(own := local(item)):
            setattr(own.untyped_storage(), _IS_TORCHS, True)


def _entries_of(state: State) -> Iterable[Entry]:
    return filter(dict.__instancecheck__, state.values())


def _contents_of(state: State, entries: Collection[Entry]) -> tuple[list[int], list[str]]:
    """What is in the dicts, by identity, and under which keys."""
    items = chain.from_iterable(map(dict.values, entries))
    return list(map(id, chain(state, items))), list(chain.from_iterable(entries))


def _places_of(state: State, keys: Collection[str]) -> set[tuple[int, str, int]]:
    return {
        (id(parameter), key, id(item))
        for parameter, entry in state.items()
        if isinstance(parameter, Tensor) and isinstance(entry, dict)
        for key, item in entry.items()
        if key in keys
    }


class Watch:
    """Holds no tensor of the state, so that a caller who offloads it gets the memory back.

    A step pushes these objects out of the CPU's cache, so the usual path touches few of them.
    """

    is_within_reach = True  # the caller may have a reference into the state now
    needs_check = True  # the caller may have had one since the last check
    catch_up: "weakref.WeakMethod[Callable[[State], None]] | None" = None  # set if steps are queued
    _are_entries_kept = True  # as of the last `is_held`

    def __init__(
        self,
        state: State,
        keys: Collection[str],
        witness: Tensor,
        *,
        has_float16: bool,
        has_shared_counter: bool,
    ) -> None:
        """`keys` are those of an entry that a step may read."""
        self._state_id, self._keys, self._has_float16 = id(state), keys, has_float16
        self._places: set[tuple[int, str, int]] = set()
        self._contents: object = None
        self._is_sharded, self._is_public = False, has_shared_counter
        # An id stands for its object only as long as that lives.
        self._dead: list[object] = []
        self._slots: list[weakref.ref[Tensor]] = []
        self._tensors: list[weakref.ref[Tensor]] = []
        self._witness = witness
        self._independent: list[Any] = []  # references to slots that do not share its version
        self._watch = TensorWatch([])
        _watches[id(state)] = self

    def add(self, entries: State, slots: Sequence[Tensor], numbers: Sequence[Tensor]) -> None:
        """Takes in more of the state. If this is cut short, the state is found to have changed."""
        self._contents = None
        self._places |= _places_of(entries, self._keys)
        parts, on_death = list(map(local, slots)), repeat(self._dead.append)
        self._is_sharded |= not all(map(is_, parts, slots))
        self._is_public |= any(map(_is_public, parts))
        references = list(map(weakref.ref, slots, on_death))
        self._slots += references
        self._tensors += [*references, *map(weakref.ref, numbers, on_death)]
        self._watch.extend([*parts, *numbers])

        # Slots that the caller made have version counters of their own.
        versioned = [*slots, *parts] if self._is_sharded else parts
        before = list(map(version_of, versioned))
        increment_version(self._witness)
        independent = compress(versioned, map(eq, map(version_of, versioned), before))
        self._independent += map(weakref.ref, independent, on_death)

    def _local_parts(self, references: Iterable[Any]) -> Iterable[Tensor]:
        tensors: Iterable[Any] = map(call, references)
        return map(local, tensors) if self._is_sharded else tensors

    def _have_changed(self) -> object:
        if self._is_sharded:
            return self._watch.change_in(list(self._local_parts(self._tensors)))
        return self._watch.change_behind(self._tensors)

    def _are_in_place(self, state: State) -> bool:
        try:
            contents = _contents_of(state, state.values())
        except TypeError:  # such as state["epoch"] = 3
            contents = _contents_of(state, list(_entries_of(state)))
        if contents == self._contents:
            return True
        if _places_of(state, self._keys) != self._places:
            return False
        self._contents = contents  # the caller has only updated keys of its own
        return True

    def is_in_place(self, state: State) -> bool:
        """Whether the state still consists of the same tensors, laid out in the same memory.

        Sets `needs_check` if torch has written to one since the last `announce_write`.
        """
        if not (
            not self._dead
            and id(state) == self._state_id
            and (not (self.needs_check or self._are_entries_kept) or self._are_in_place(state))
            and not self._have_changed()
        ):
            return False
        if self._versions != self._read_versions():
            self.needs_check = True
        return True

    def is_held(self, state: State, has_saved: bool) -> bool:
        """Whether the caller can get at a slot without asking the optimizer.

        A `state_dict` holds the entries, and scripts often keep one by accident. So that this does
        not slow every step, kept entries do not count once the state has been saved. They do with
        float16 values, which even a slot that is set to zero can overflow.
        """
        entries = (state[key] for key in state if isinstance(key, Tensor))
        self._are_entries_kept = _any_is_held(entries)
        return (
            self._is_public
            or bool(self._dead)
            or (self._are_entries_kept and (self._has_float16 or not has_saved))
            or _any_is_held(map(call, self._slots))
            or (self._is_sharded and _any_is_held(self._local_parts(self._slots)))
            or any(map(shares_storage, self._local_parts(self._slots)))
        )

    def _read_versions(self) -> object:
        version, others = version_of(self._witness), self._independent
        return (version, *map(version_of, map(call, others))) if others else version

    def announce_write(self) -> None:
        increment_version(self._witness)
        if self._independent:
            increment_version(list(map(call, self._independent)))
        self._versions = self._read_versions()
