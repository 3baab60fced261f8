"""Defers a model's logits for the length of each of Trainer's `compute_loss` calls in training."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn import DataParallel, Module
from transformers import Trainer

from pyrift._arrays import torch_private
from pyrift._arrays.torch_private import MODULE_CALL, call_module
from pyrift.transformers._head_call import Findings, HeadCall, obstacle_in
from pyrift.transformers._logits import DeferredLogits
from pyrift.transformers._patching import base_of, is_compiled, is_trainers_own, replaced, tell
from pyrift.transformers._smoothing import FusedSmoother

_FUSES_ITS_OWN = "the trainer or the model computes its loss without it, or fuses it already"


class HeadFusion:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._compute_loss = trainer.compute_loss
        self._is_custom = not is_trainers_own(trainer, "compute_loss")
        self._findings = Findings()
        self._model: Callable[[], Module | None] | None = None  # the one that they are about
        self._has_told = False
        self.waits = True

    def install(self) -> None:
        self._trainer.compute_loss = self.compute_loss

    def __getstate__(self) -> dict[str, Any]:
        """A hyperparameter search may pickle the trainer."""
        return vars(self) | {"_model": None}

    def compute_loss(self, model: Module, inputs: Any, *arguments: Any, **options: Any) -> Any:
        wants_outputs = arguments[0] if arguments else options.get("return_outputs")
        if wants_outputs or not (model.training and torch.is_grad_enabled()):
            return self._compute_loss(model, inputs, *arguments, **options)
        inner = self._trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
        is_first = self._model is None or self._model() is not inner
        if is_first:
            self._model, self._findings, self._has_told = weakref.ref(inner), Findings(), False
            self._findings.obstacle = self._obstacle_around(model, inner)
        findings, head = self._findings, _head_of(inner)
        if not findings.obstacle:
            findings.obstacle = obstacle_in(head) if head else "the model has no output embeddings"
        if findings.obstacle or head is None:
            loss = self._compute_loss(model, inputs, *arguments, **options)
        else:
            with self._deferring(model, inner, head, inputs):
                loss = self._compute_loss(model, inputs, *arguments, **options)
        if is_first:
            self._agree_with_other_ranks()
        if findings.obstacle and not self._has_told:
            self._has_told = True
            tell(self._trainer, f"left the model's head alone: {findings.obstacle}")
        return loss

    def _obstacle_around(self, model: Module, inner: Module) -> str | None:
        trainer, modules = self._trainer, model.modules()
        if not torch_private.CAN_INTERCEPT_MODULES:
            return "this version of torch calls its modules in a way that pyrift does not know"
        if trainer.compute_loss_func is not None:
            return "compute_loss_func needs the logits"
        if isinstance(model, DataParallel):
            return "DataParallel copies it at every step; launch with torchrun instead"
        if is_compiled(model):
            return "the model is compiled"
        is_sharded = any(isinstance(m, FSDPModule | FullyShardedDataParallel) for m in modules)
        if (is_sharded or trainer.is_deepspeed_enabled) and not self._is_known_code(inner):
            return "it is sharded, and custom code may ask for the logits when its weight is gone"
        return None

    def _is_known_code(self, inner: Module) -> bool:
        """Whether only Transformers' own code sees the logits."""
        model: Any = base_of(inner)
        functions = type(model).forward, getattr(model, "loss_function", None)
        modules = (str(getattr(each, "__module__", "")) for each in functions)
        is_replaced = self._is_custom or self._trainer.args.use_liger_kernel
        return not is_replaced and all(each.startswith("transformers.") for each in modules)

    def _agree_with_other_ranks(self) -> None:
        accelerator, findings = self._trainer.accelerator, self._findings
        if accelerator.num_processes > 1:
            mine = torch.tensor(float(findings.obstacle is not None), device=accelerator.device)
            if accelerator.reduce(mine, "sum") and not findings.obstacle:
                findings.obstacle = "another rank could not fuse it"

    @contextmanager
    def _deferring(self, model: Module, inner: Module, head: Module, inputs: Any) -> Iterator[None]:
        smoother = None if self._is_custom else FusedSmoother.of(self._trainer, inner, inputs)
        forward = _Forward(head, self._findings, smoother, self.waits)
        with ExitStack() as stack:
            stack.enter_context(inner.register_forward_pre_hook(forward.begin, with_kwargs=True))
            stack.enter_context(inner.register_forward_hook(forward.end, prepend=True))
            stack.callback(forward.patches.close)
            if self._is_custom:
                stack.enter_context(model.register_forward_hook(forward.put_logits_back))
            if smoother:
                stack.enter_context(replaced(self._trainer, "label_smoother", smoother))
            yield
        if not forward.has_deferred:
            self._findings.obstacle = _FUSES_ITS_OWN


def _head_of(model: Module) -> Module | None:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return head if isinstance(head, Module) else None


class _Forward:
    """Hooks for the forward passes of one `compute_loss`."""

    def __init__(
        self, head: Module, findings: Findings, smoother: FusedSmoother | None, waits: bool
    ) -> None:
        self._head, self._findings, self._smoother = head, findings, smoother
        self._waits = waits
        self._calls: list[HeadCall] = []
        self._withheld: dict[Any, DeferredLogits] = {}
        self.patches = ExitStack()
        self.has_deferred = False

    def begin(self, model: Module, arguments: Any, keywords: dict[str, Any]) -> None:
        self._calls, self._withheld = [], {}
        if not keywords.get("fused_lm_head"):  # TRL's switch for its own
            # Replacing `forward` would be too late: hooks gather a sharded weight before it.
            self.patches.enter_context(replaced(self._head, MODULE_CALL, self._call_head))

    def _call_head(self, *arguments: Any, **keywords: Any) -> Any:
        match arguments:
            case [Tensor() as inputs] if not keywords and self._can_defer(inputs):
                self.has_deferred = True
                self._calls.append(HeadCall(self._head, inputs, self._findings, self._waits))
                return self._calls[-1].defer(inputs)
        return call_module(self._head, *arguments, **keywords)

    def _can_defer(self, inputs: Tensor) -> bool:
        is_plain = type(inputs) is Tensor and not inputs.is_nested and inputs.ndim > 1
        return is_plain and torch.is_grad_enabled() and not self._findings.obstacle

    def end(self, model: Module, arguments: Any, output: Any) -> Any:
        """Takes deferred logits out of the output, where DDP or FSDP would have them computed."""
        self.patches.close()
        deferred = {k: v for k, v in _entries(output).items() if isinstance(v, DeferredLogits)}
        changes: dict[Any, Any] = {}
        for key, logits in deferred.items():
            if self._smoother and key in ("logits", 0):
                changes[key] = self._smoother.take(logits)
            elif all(call.has_loss and not call.has_real_logits for call in self._calls):
                changes[key], self._withheld[key] = None, logits
            else:
                changes[key] = logits.computed()
        return _with_entries(output, changes)

    def put_logits_back(self, model: Module, arguments: Any, output: Any) -> Any:
        """A custom `compute_loss` that reads them has them computed then."""
        return _with_entries(output, self._withheld)


def _entries(output: Any) -> dict[Any, Any]:
    if isinstance(output, Tensor):
        return {None: output}
    if isinstance(output, dict):
        return dict(output)
    return dict(enumerate(output)) if isinstance(output, tuple | list) else {}


def _with_entries(output: Any, changes: dict[Any, Any]) -> Any:
    if not changes:
        return output
    if isinstance(output, Tensor):
        return changes[None]
    entries = _entries(output) | changes
    if isinstance(output, dict):
        return type(output)(**entries)
    return getattr(output, "_make", type(output))(entries.values())
