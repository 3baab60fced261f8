"""Logits that are not computed until it is known what they are for.

The model's own code runs on a `DeferredLogits`, which takes note of casts, reshapes, scales and a
cap. If it reaches `cross_entropy`, the fused head computes the loss. Any other use computes the
real logits and goes on with those, so that no model gets a different result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

Step = Callable[[Tensor], Tensor]

_QUERIES = {"size", "dim", "numel", "is_floating_point", "__len__"}
_ATTRIBUTES = {"shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "requires_grad"}
_CASTS = {"float", "to", "type_as", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten"}
_PRODUCTS = {"mul", "__mul__", "__rmul__"}
_QUOTIENTS = {"div", "__truediv__"}


@dataclass(frozen=True)
class Recipe:
    """The logits are `steps` applied to the head's output z for `inputs`.

    The steps come to scale * z, or with a `tanh_scale` to scale * tanh(tanh_scale * z).
    """

    inputs: Tensor
    dtype: torch.dtype
    steps: tuple[Step, ...] = ()
    scale: float = 1.0
    tanh_scale: float | None = None

    def finish(self, logits: Tensor) -> Tensor:
        for step in self.steps:
            logits = step(logits)
        return logits


class Head(Protocol):
    """One call of a head, which all the logits that derive from it share."""

    class_count: int
    has_real_logits: bool

    def parameters(self) -> list[Tensor]: ...
    def logits(self, inputs: Tensor) -> Tensor: ...
    def loss(self, recipe: Recipe, target: Tensor, options: dict[str, Any]) -> Tensor: ...


class DeferredLogits(Tensor):
    _head: Head
    _recipe: Recipe
    _compute: Callable[[], Tensor]
    _real: Tensor | None

    @classmethod
    def of(cls, head: Head, recipe: Recipe, compute: Callable[[], Tensor]) -> "DeferredLogits":
        blank = _Blank.apply(head, recipe, recipe.inputs, *head.parameters())  # type: ignore[no-untyped-call]
        self: DeferredLogits = blank.as_subclass(cls)
        self._head, self._recipe, self._compute, self._real = head, recipe, compute, None
        return self

    def computed(self) -> Tensor:
        """The real logits, as they would have been without the delay."""
        if self._real is None:
            with torch.inference_mode(False), torch.enable_grad():
                self._real = self._compute()
        return self._real

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _QUERIES or (name == "__get__" and func.__self__.__name__ in _ATTRIBUTES):
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        first, *rest = args or [None]
        is_alone = not _holds_deferred((rest, kwargs))
        if isinstance(first, cls) and is_alone and first._can_wait():
            if func is functional.cross_entropy and _is_fusable(first, *rest, **kwargs):
                names = "weight", "ignore_index", "reduction", "label_smoothing"
                return first._head.loss(first._recipe, rest[0], {k: kwargs[k] for k in names})

            def step(logits: Tensor) -> Any:
                return func(logits, *rest, **kwargs)

            if recipe := first._recipe_after(name, step, [*rest, *kwargs.values()]):
                return cls.of(first._head, recipe, lambda: step(first.computed()))
        return func(*_with_real_logits(args), **_with_real_logits(kwargs))

    def _can_wait(self) -> bool:
        """Real logits may have been written to, which the recipe would not know."""
        return torch.is_grad_enabled() and not self._head.has_real_logits

    def _recipe_after(self, name: str, step: Step, operands: list[Any]) -> Recipe | None:
        """None for an operation that the fused head cannot follow."""
        recipe, inputs = self._recipe, self._recipe.inputs
        if name in _RESHAPES or (name == "__getitem__" and _keeps_classes(operands[0], self.ndim)):
            result = step(inputs.new_empty((), dtype=recipe.dtype).expand(self.shape))
            if result.shape[-1:] != self.shape[-1:] or result.dtype is not recipe.dtype:
                return None
            rows = inputs if name in _RESHAPES else step(inputs)
            return replace(recipe, inputs=rows.reshape(*result.shape[:-1], inputs.shape[-1]))
        recipe = replace(recipe, steps=(*recipe.steps, step))
        if name in _CASTS:
            result = step(inputs.new_empty(0, dtype=recipe.dtype))
            is_followed = result.device == inputs.device and result.is_floating_point()
            return replace(recipe, dtype=result.dtype) if is_followed else None
        if name == "tanh" and not operands and recipe.tanh_scale is None:
            return replace(recipe, scale=1.0, tanh_scale=recipe.scale)
        match operands:
            case [int() | float() as number] if 0 < number < math.inf:
                if name in _PRODUCTS:
                    return replace(recipe, scale=recipe.scale * number)
                if name in _QUOTIENTS:
                    return replace(recipe, scale=recipe.scale / number)
        return None


def _holds_deferred(item: Any) -> bool:
    if isinstance(item, dict | list | tuple):
        return any(map(_holds_deferred, item.values() if isinstance(item, dict) else item))
    return isinstance(item, DeferredLogits)


def _with_real_logits(item: Any) -> Any:
    if not _holds_deferred(item):
        return item
    if isinstance(item, dict):
        return {key: _with_real_logits(each) for key, each in item.items()}
    if isinstance(item, DeferredLogits):
        return item.computed()
    return (list if isinstance(item, list) else tuple)(map(_with_real_logits, item))


def _is_fusable(logits: Tensor, target: Tensor, **options: Any) -> bool:
    has_old_options = options["size_average"] is not None or options["reduce"] is not None
    is_beside = target.device == logits.device
    return logits.ndim == 2 and target.dtype is torch.int64 and is_beside and not has_old_options


def _keeps_classes(index: Any, axis_count: int) -> bool:
    """Whether an index only slices the rows, as logits[..., :-1, :] does."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is ... or isinstance(part, slice) for part in parts):
        return False
    stops_short = ... not in parts and len(parts) < axis_count
    return stops_short or parts[-1] == slice(None)


class _Blank(torch.autograd.Function):
    """One NaN in the shape of the logits, with their place in the graph.

    A custom autograd.Function takes its arguments without asking their class, and sends their
    gradient here. That is the only way to reach `backward`.
    """

    @staticmethod
    def forward(
        ctx: Any, head: Head, recipe: Recipe, inputs: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.head, ctx.recipe, ctx.parameters = head, recipe, parameters
        nan = inputs.new_full((), math.nan, dtype=recipe.dtype)
        return nan.expand(*inputs.shape[:-1], head.class_count)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.recipe.inputs.detach().requires_grad_()
        with torch.enable_grad():
            logits = ctx.recipe.finish(ctx.head.logits(inputs))
        if not ctx.parameters:
            torch.autograd.backward(logits, upstream)
            return None, None, inputs.grad
        sources = inputs, *ctx.parameters
        return None, None, *torch.autograd.grad(logits, sources, upstream, allow_unused=True)
