"""Computes a head's logits, or its fused loss, inside a call of the head's module.

FSDP and DeepSpeed gather a weight in hooks around its module's `forward`, and hang the backward
pass on what that returns. So the fused loss takes the place of `forward`, and the hooks stay.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter, functional

from pyrift._arrays.torch_private import call_module, has_forward_pre_hooks, hooks_of
from pyrift.torch.functional import linear_cross_entropy
from pyrift.transformers._logits import DeferredLogits, Recipe
from pyrift.transformers._patching import replaced

NEEDS_LOGITS = "the model or the trainer needs the logits themselves"
_CHECKED_TOKENS = 8
_SHARDING_PACKAGES = "torch.distributed.fsdp.", "deepspeed."


@dataclass
class Findings:
    """What has been learned about one model."""

    is_checked: bool = False
    obstacle: str | None = None  # why its head is left alone from now on


def linear_layers(head: Module) -> list[Any]:
    """The layers of which a call of `head` runs one. PEFT's `modules_to_save` keeps several."""
    if type(head).__name__.endswith("ModulesToSaveWrapper"):
        wrapper: Any = head
        return [wrapper.original_module, *wrapper.modules_to_save.values()]
    return [head]


def obstacle_in(head: Module) -> str | None:
    layers = linear_layers(head)
    if any(type(layer).forward is not Linear.forward for layer in layers):
        kind = type(head)
        return f"it is a {kind.__module__}.{kind.__name__}, and not a plain linear layer"
    for module in (head, *layers):
        if "forward" in vars(module) or not all(map(_is_for_sharding, hooks_of(module))):
            return "it has hooks, which may need the logits"
    return None


def _is_for_sharding(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_SHARDING_PACKAGES)


class HeadCall:
    """A call of `head` that the model has made, and that is yet to be carried out."""

    def __init__(self, head: Module, inputs: Tensor, findings: Findings, waits: bool) -> None:
        self._head, self._findings, self._layers = head, findings, linear_layers(head)
        self._waits, self._device_type = waits, inputs.device.type
        self._is_autocast = torch.is_autocast_enabled(self._device_type)
        self._autocast_type = torch.get_autocast_dtype(self._device_type)
        self.class_count: int = self._layers[0].out_features
        self.has_real_logits = self.has_loss = False

    def defer(self, inputs: Tensor) -> DeferredLogits:
        recipe = Recipe(inputs, self._product_type(inputs))
        return DeferredLogits.of(self, recipe, partial(self.logits, inputs))

    def parameters(self) -> list[Tensor]:
        """Those that are trained, or none if hooks gather them only for the length of a call."""
        if any(map(has_forward_pre_hooks, self._head.modules())):
            return []
        return [each for each in self._head.parameters() if each.requires_grad]

    def logits(self, inputs: Tensor) -> Tensor:
        self.has_real_logits = True
        self._findings.obstacle = self._findings.obstacle or NEEDS_LOGITS
        return self._call(inputs)

    def loss(self, recipe: Recipe, target: Tensor, options: dict[str, Any]) -> Tensor:
        losses: list[Tensor] = []

        def forward(layer: Linear, inputs: Tensor) -> Tensor:
            if not self._findings.is_checked:
                self._check(layer, inputs, recipe)
            if self._findings.obstacle:
                return Linear.forward(layer, inputs)
            losses.append(self._fused_loss(layer, inputs, recipe, target, options))
            return losses[0]

        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(replaced(layer, "forward", partial(forward, layer)))
            result = self._call(recipe.inputs)
        self.has_loss = True
        if not losses:
            return functional.cross_entropy(recipe.finish(result), target, **options)
        # FSDP may have rounded the loss to 16 bits. Its hooks still have to see a gradient.
        return result if result.dtype is losses[0].dtype else losses[0] + 0 * result

    def _call(self, inputs: Tensor) -> Tensor:
        with torch.autocast(self._device_type, self._autocast_type, self._is_autocast):
            result: Tensor = call_module(self._head, inputs)
        return result

    def _product_type(self, inputs: Tensor) -> torch.dtype:
        is_cast = self._is_autocast and inputs.dtype is not torch.float64
        return self._autocast_type if is_cast else inputs.dtype

    def _fused_loss(
        self, layer: Linear, inputs: Tensor, recipe: Recipe, target: Tensor, options: dict[str, Any]
    ) -> Tensor:
        dtype = self._product_type(inputs)
        bias: Tensor | None = layer.bias
        # c * tanh(a * z) is a cap of c on the logits c * a * z.
        softcap = None if recipe.tanh_scale is None else recipe.scale
        scale = recipe.scale * (recipe.tanh_scale or 1.0)
        if not math.isclose(scale, 1.0, rel_tol=1e-12):
            inputs, bias = inputs * scale, None if bias is None else bias * scale
        # Under autocast, 16-bit products give a float32 loss.
        is_short = dtype.itemsize == 2
        with torch.autocast(self._device_type, dtype if is_short else None, is_short):
            return linear_cross_entropy(
                inputs,
                layer.weight,
                target,
                linear_bias=bias,
                softcap=softcap,
                wait=self._waits,
                **options,
            )

    @torch.no_grad()
    def _check(self, layer: Linear, inputs: Tensor, recipe: Recipe) -> None:
        """Compares the fused losses of a few tokens with those from the model's own operations."""
        findings, weight = self._findings, layer.weight
        if type(weight) not in (Parameter, Tensor):
            findings.obstacle = f"its weight is a {type(weight).__name__}"
            return
        few = inputs[:: max(len(inputs) // _CHECKED_TOKENS, 1)]
        with torch.autocast(self._device_type, self._autocast_type, self._is_autocast, False):
            logits = recipe.finish(Linear.forward(layer, few)).float()
        target = logits.argmin(-1)  # whose loss depends most on a scale or a cap
        theirs = functional.cross_entropy(logits, target, reduction="none")
        if not (len(few) and theirs.isfinite().all()):
            return  # a bad batch shows nothing, so the next one is checked
        ours = self._fused_loss(layer, few, recipe, target, {"reduction": "none"})
        rounding = max(torch.finfo(each).eps for each in (self._product_type(few), recipe.dtype))
        findings.is_checked = True
        if (ours - theirs).abs().max() > (4 * rounding + 1e-4) * (1 + logits.abs().max()):
            findings.obstacle = "the fused loss differed from the model's own on a few tokens"
