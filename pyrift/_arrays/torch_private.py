"""Every private interface of torch that pyrift uses. Each has a slower stand-in for when it goes.

Importing this module imports torch.
"""

import ctypes
import functools
import itertools
import pkgutil
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter, call, is_
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


def _find(name: str) -> Any:
    """None if this version of torch lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


_keys_of = _find("torch._C:_dispatch_keys")
_raw_stream = _find("torch._C:_cuda_getCurrentRawStream")
_storage_use_count = _find("torch._C:_storage_Use_Count")
_is_profiling = _find("torch._C._autograd:_profiler_enabled")
_keeps_graph = _find("torch._C._autograd:_get_current_graph_task_keep_graph")
_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
_top_saved_tensor_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks")
_function_modes = _find("torch.overrides:_get_current_function_mode_stack")
_device_mode = _find("torch.utils._device:DeviceContext")
_function_base = _find("torch._C:_FunctionBase")
_onednn_has_bfloat16 = _find("torch:ops.mkldnn._is_mkldnn_bf16_supported")
_global_pre_hooks = _find("torch.optim.optimizer:_global_optimizer_pre_hooks")
_global_post_hooks = _find("torch.optim.optimizer:_global_optimizer_post_hooks")
_copy_each, _scale_each = _find("torch:_foreach_copy_"), _find("torch:_foreach_mul_")
_zero_each = _find("torch:_foreach_zero_")
_sparse_indices, _sparse_values = _find("torch:Tensor._indices"), _find("torch:Tensor._values")
_sees_observers = None not in (_is_profiling, _global_pre_hooks, _global_post_hooks)
_new_numbers = itertools.count()
_MOST_HEADER_WORDS = 32

# A number that changes whenever torch writes to the tensor. The stand-in changes at every look.
version_of: Callable[[Tensor], int] = (
    attrgetter("_version") if _find("torch:Tensor._version") else lambda _: next(_new_numbers)
)
# In a backward pass, whether it has retain_graph=True. The stand-in assumes so.
keeps_graph: Callable[[], bool] = _keeps_graph or (lambda: True)
# Whether a dispatch mode, such as make_fx's, is watching torch's operations. The stand-in says so.
is_dispatch_intercepted: Callable[[], object] = _dispatch_modes or (lambda: True)
# The hooks that now pack saved tensors, as a checkpoint's do, or None. The stand-in assumes some.
saved_tensor_hooks: Callable[[], object] = (
    functools.partial(_top_saved_tensor_hooks, True) if _top_saved_tensor_hooks else lambda: True
)


def may_multiply_bfloat16() -> bool:
    """False if oneDNN has been held to instructions that lack it. The stand-in says yes."""
    return _onednn_has_bfloat16 is None or bool(_onednn_has_bfloat16())


def modes_only_set_device() -> bool:
    """Whether `set_default_device` or `with torch.device` made every function mode that is on."""
    return bool(_function_modes) and all(type(mode) is _device_mode for mode in _function_modes())


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Its `apply`, without the layer in Python that only torch.func needs."""
    native = _function_base and vars(_function_base).get("apply")
    apply: Callable[..., Tensor] = native.__get__(None, function) if native else function.apply
    return apply


def current_stream(ordinal: int) -> int:
    """The cudaStream_t that is current on a GPU."""
    if _raw_stream is None:
        return int(torch.cuda.current_stream(ordinal).cuda_stream)
    return int(_raw_stream(ordinal))


def _word_with(number: int, address: int, limit: int = _MOST_HEADER_WORDS) -> int:
    """The index of the first 64-bit word from `address` on that holds `number`."""
    words = (ctypes.c_uint64 * limit).from_address(address)
    for index in range(limit):  # one at a time, since the object may end before the limit
        if words[index] == number:
            return index
    raise ValueError


def _places_in(tensor: Any) -> tuple[int, ...]:
    storage = tensor.untyped_storage()
    return (
        _word_with(tensor._cdata, id(tensor), Tensor.__basicsize__ // 8),
        _word_with(storage._cdata, tensor._cdata),
        _word_with(_keys_of(tensor).raw_repr(), tensor._cdata),
        _word_with(storage.data_ptr(), storage._cdata),
        _word_with(storage.nbytes(), storage._cdata),
    )


def _shows_every_change(first: int, last: int) -> bool:
    """Whether these words of a header tell apart tensors that differ in just one respect."""
    whole = torch.zeros(4, 4, dtype=torch.float16, device="cpu")
    tensor: Any = whole[:2, :2].detach()
    views = whole[:2, :2], whole[:2, :3], whole[:2, :2].t(), whole[:2, 1:3]
    others = (*views, views[0].view(torch.bfloat16))

    def words_as(other: Tensor) -> bytes:
        tensor.data = other
        return ctypes.string_at(tensor._cdata + 8 * first, 8 * (last + 1 - first))

    return len(set(map(words_as, others))) == len(others)


def _map_headers() -> bytes:
    pairs = torch.zeros(1013, dtype=torch.complex64, device="cpu")
    samples = pairs[5:], pairs.conj(), pairs.clone()[7:].imag, pairs.conj().imag
    ((header, storage, keys, data, capacity),) = set(map(_places_in, samples))
    plain, conjugated, part, negated = (_keys_of(each).raw_repr() for each in samples)
    lazy_signs = (plain ^ conjugated) | (part ^ negated)
    # The reader copies the words from `storage` to `keys`, and from `data` to `capacity`.
    are_ranges = storage < keys and data < capacity
    if not (lazy_signs.bit_count() == 2 and are_ranges and _shows_every_change(storage, keys)):
        raise ValueError
    return struct.pack("6Q", header, storage, keys, lazy_signs, data, capacity)


@functools.cache
def map_headers() -> bytes | None:
    """Where torch's C++ objects keep what DLPack does not tell. None if that cannot be found.

    Asking torch for a tensor's lazy signs and its storage's size takes several times as long as
    all else that the reader does, and lets go of the GIL. So the reader looks for itself. Each
    place is found by searching sample tensors for a known number. All the samples have to agree,
    and a change of shape, strides, offset or type has to show in the words that are watched.
    The result is a `header_map` of bindings/python/reader/view.h.
    """
    try:
        # In a thread of its own, no mode of the caller's can make the samples fake.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_map_headers).result()
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None


def remember_members(model: torch.nn.Module) -> Callable[[], bool]:
    """A test of whether the model still has the same modules and buffers. The stand-in says no.

    Going through them in the public way takes many times as long.
    """
    try:
        readers = [r.values for each in model.modules() for r in (each._modules, each._buffers)]
    except AttributeError:
        return lambda: False

    def read() -> list[object]:
        return list(itertools.chain.from_iterable(map(call, readers)))

    known = read()
    return lambda: len(found := read()) == len(known) and all(map(is_, found, known))


def local_part(distributed: Any) -> Tensor:
    """The tensor inside a DTensor: the same object each time, outside autograd."""
    part: Tensor | None = getattr(distributed, "_local_tensor", None)
    if part is None:
        with torch.no_grad():
            part = distributed.to_local()
    return part


def for_summing(sparse: Tensor) -> Tensor:
    """In float32 at least, since torch sums repeated rows in the tensor's own type."""
    return sparse.detach().to(torch.promote_types(sparse.dtype, torch.float32))


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse COO tensor. The stand-in has to sum the repeats first."""
    if _sparse_indices and _sparse_values:
        return _sparse_indices(tensor), _sparse_values(tensor)
    coalesced = for_summing(tensor).coalesce()
    return coalesced.indices(), coalesced.values()


def shares_storage(tensor: Tensor) -> bool:
    """False only if no view, `.data` or NumPy array of the tensor's memory is alive."""
    try:
        # The tensor counts once, and the storage's Python object once.
        return bool(_storage_use_count(tensor.untyped_storage()._cdata) > 2)
    except (TypeError, AttributeError):
        return True


def is_flat_shard(parameter: Tensor) -> bool:
    """Whether FullyShardedDataParallel has cut the parameter up."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def free_gathered_values(wrapper: Any) -> None:
    """Makes a FullyShardedDataParallel gather its own values anew, unless it is using them now.

    Nothing public does that, so this has no stand-in.
    """
    handle = wrapper._handle
    if handle is None or wrapper._is_root is None:  # it has no parameters, or has never run
        return
    is_idle = handle._training_state.name == "IDLE"
    if is_idle and handle.uses_sharded_strategy and not handle.needs_unshard():
        handle.reshard(True)


def allows_uneven_inputs(wrapper: Module) -> bool:
    """Whether a DistributedDataParallel has been put under a `Join`. The stand-in assumes so."""
    return bool(getattr(getattr(wrapper, "_join_config", None), "enable", True))


def may_be_observed(optimizer: Any) -> bool:
    """False only if no hook and no profiler is waiting for the optimizer's step."""
    try:
        return bool(
            not _sees_observers
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_pre_hooks
            or _global_post_hooks
            or _is_profiling()
        )
    except AttributeError:
        return True


def _outside_autograd(tensors: list[Tensor]) -> list[Tensor]:
    """Detaches them. `torch.no_grad()` would do too, but Ctrl-C can leave that mode on."""
    return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, torch's `_foreach_copy_` does all the copies in one launch."""
    targets, sources = _outside_autograd(targets), _outside_autograd(sources)
    if _copy_each and targets:
        _copy_each(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def zero_each(tensors: list[Tensor]) -> None:
    if _zero_each and tensors:
        _zero_each(tensors)
        return
    for tensor in tensors:
        tensor.zero_()


def scale_each(tensors: list[Tensor], factor: float | Tensor) -> None:
    """In place."""
    tensors = _outside_autograd(tensors)
    if _scale_each and tensors:
        _scale_each(tensors, factor)
        return
    for tensor in tensors:
        tensor.mul_(factor)


_HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
# The attribute through which a call of a module runs its hooks and its `forward`.
MODULE_CALL = "_call_impl"
# If not, none of the three functions below may be called.
CAN_INTERCEPT_MODULES = _find("torch.nn:Module._call_impl") is not None and all(
    hasattr(Module(), name) for name in _HOOK_TABLES
)


def call_module(module: Module, *arguments: Any, **keywords: Any) -> Any:
    """Runs a module with its hooks, even while the module has its own MODULE_CALL."""
    return getattr(type(module), MODULE_CALL)(module, *arguments, **keywords)


def hooks_of(module: Module) -> list[object]:
    return [hook for name in _HOOK_TABLES for hook in getattr(module, name).values()]


def has_forward_pre_hooks(module: Module) -> bool:
    return bool(module._forward_pre_hooks)


def is_compiled_in_place(module: Module) -> bool:
    """Whether its `compile` method was called."""
    return getattr(module, "_compiled_call_impl", None) is not None
