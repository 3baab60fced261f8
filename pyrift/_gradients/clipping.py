"""The norm and clipping, for gradients that no optimizer is stepping.

Each takes `Parameter`s or bare gradient arrays, in a mapping or any iterable, and passes over None.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pyrift._arrays.libraries import device_of, is_array, make_safe_to_write, note_writes
from pyrift._arrays.library import Library
from pyrift._arrays.streams import Ordered
from pyrift._arrays.tables import GradientTable
from pyrift._arrays.views import HOST, Device
from pyrift._ffi.interrupts import carry_through
from pyrift._ffi.native import check, encode, ffi, lib, number
from pyrift._optimizer.parameters import Parameter, Parameters, collect
from pyrift.errors import InvalidArgumentError

_GRADIENTS, _GRADIENTS_SIZE = ffi.typeof("rt_gradients*"), ffi.sizeof("rt_gradients")
_NAMING_ERRORS = lib.RT_ERROR_INVALID_ARGUMENT, lib.RT_ERROR_NONFINITE


def global_gradient_norm(parameters: Parameters) -> float:
    """The L2 norm over all the gradients; not finite if one of their elements is not.

    >>> import numpy as np
    >>> global_gradient_norm({"a": np.float32([3]), "b": np.float32([4])})
    5.0
    """
    norm = ffi.new("double*")
    _run(lib.rt_global_gradient_norm, parameters, norm, has_changed=None)
    return float(norm[0])


def clip_gradient_norm(parameters: Parameters, maximum: float) -> float:
    """Scales the gradients in place to a global norm of at most `maximum`; returns the old norm.

    >>> import numpy as np
    >>> gradients = [np.float32([3]), np.float32([4])]
    >>> clip_gradient_norm(gradients, 1), gradients
    (5.0, [array([0.6], dtype=float32), array([0.8], dtype=float32)])
    """
    norm, limit = ffi.new("double*"), number("maximum", maximum)
    _run(lib.rt_clip_gradient_norm, parameters, limit, norm, has_changed=lambda: norm[0] > limit)
    return float(norm[0])


def clip_gradient_value(parameters: Parameters, limit: float) -> None:
    """Clamps every element of the gradients to [-limit, limit], in place."""
    _run(lib.rt_clip_gradient_value, parameters, number("limit", limit), has_changed=lambda: True)


def call_on_gradients(
    function: Any,
    names: list[str],
    table: Any,
    device: Device,
    libraries: Iterable[Library],
    *arguments: Any,
) -> None:
    """Calls a function of librift whose first argument is an rt_gradients."""
    gradients = ffi.new(_GRADIENTS, (_GRADIENTS_SIZE, table, ffi.NULL, len(names), device))
    if device is HOST:
        _call_with_names(function, gradients, names, arguments)
        return
    with Ordered(device, libraries) as gradients.stream:
        _call_with_names(function, gradients, names, arguments)


def _call_with_names(function: Any, gradients: Any, names: list[str], arguments: Any) -> None:
    """Encoding names is slow, so only a refused call is made again with them, for its message."""
    status = function(gradients, *arguments)
    if status in _NAMING_ERRORS:
        texts = [encode(str(name), "a name") for name in names]
        gradients.names = _pointers = ffi.new("char*[]", texts)
        status = function(gradients, *arguments)
    check(status)


def _run(
    function: Any, parameters: Parameters, *arguments: Any, has_changed: Callable[[], bool] | None
) -> None:
    """`has_changed` tells afterwards whether the function wrote. None if it only ever reads."""
    written = has_changed is not None
    names, gradients, _, _ = collect(parameters)
    device = HOST
    if set(map(type, gradients)) != {np.ndarray}:
        gradients = list(map(_gradient_of, gradients, names))
        device = next(map(device_of, filter(is_array, gradients)), HOST)
        if written:
            make_safe_to_write(gradients)
    table = GradientTable(names, gradients, device, None, written=written)
    if has_changed is None:
        call_on_gradients(function, names, table.table, device, table.libraries, *arguments)
        return
    table.check_converted_apart(names)

    def finish() -> None:
        table.write_back()
        if has_changed() and any(library.has_autograd for library in table.libraries):
            note_writes(gradients)

    def clip() -> None:
        call_on_gradients(function, names, table.table, device, table.libraries, *arguments)
        finish()

    carry_through(clip, finish)


def _gradient_of(item: Any, name: str) -> Any:
    if isinstance(item, Parameter):
        return item.gradient
    if getattr(item, "requires_grad", None) is True and item.is_leaf:
        raise InvalidArgumentError(f"{name!r} is a torch parameter, not a gradient: pass its .grad")
    return item
