"""Puts pyrift's step, norm and clipping in the place of Trainer's."""

import inspect
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.nn import Module
from transformers import Trainer, TrainerCallback

import pyrift.torch
from pyrift.errors import InvalidArgumentError
from pyrift.torch._muon.joint import by_role
from pyrift.torch._muon.roles import roles_in
from pyrift.torch._optimizer.guarding import Guarding
from pyrift.torch._settings import DEFAULT_EXTRAS, STORAGE_KEYWORDS, Extras
from pyrift.transformers._patching import is_trainers_own, tell

_NORM_METHODS = "_clip_grad_norm", "_get_grad_norm"


def check_keywords(keywords: Mapping[str, Any]) -> None:
    for name in keywords.keys() - Extras.__annotations__.keys():
        raise TypeError(
            f"prepare() got an unexpected keyword argument {name!r}. It takes "
            f"{', '.join(Extras.__annotations__)}; the rule's options come from the "
            "TrainingArguments"
        )


class Stepping(TrainerCallback):
    """Acts when Trainer makes its optimizer, since `model_init` and FSDP1 change the model."""

    def __init__(self, trainer: Trainer, keywords: dict[str, Any]) -> None:
        self.keywords, self.wants_muon = keywords, False
        self._trainer: Any = trainer
        self._create_optimizer, self._log = trainer.create_optimizer, trainer.log
        self._norm_methods = {name: getattr(trainer, name, None) for name in _NORM_METHODS}
        self._has_usual_norm = all(is_trainers_own(trainer, name) for name in _NORM_METHODS)
        self._optimizer: Guarding | None = None
        self._users: dict[str, Any] = {}  # the keywords of an optimizer of ours that the user made
        self._takes_norm = False
        self._previous_step: object = None
        self._has_overflowed = False  # whether GradScaler skipped the latest step

    def install(self) -> None:
        trainer = self._trainer
        trainer.create_optimizer, trainer.log = self.create_optimizer, self.log
        trainer.add_callback(self)

    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        # Last in line, to see a save or a stop that any other callback asks for.
        trainer.remove_callback(self)
        trainer.add_callback(self)
        is_users = trainer.optimizer is not None
        self._create_optimizer(*arguments, **options)
        theirs = trainer.optimizer
        while isinstance(theirs, AcceleratedOptimizer):  # from an earlier `train()`
            theirs = theirs.optimizer
        model = next(iter((*arguments, *options.values())), None)
        model = trainer.model if model is None else model
        keywords = self._keywords_for(theirs, model)
        # The user, or a scheduler, may hold on to an optimizer that exists already.
        is_replaceable = not is_users and trainer.lr_scheduler is None
        if self.wants_muon and not (isinstance(theirs, Guarding) and theirs._shares_work):
            self._optimizer = self._with_muon(theirs, keywords, is_replaceable)
        else:
            self._optimizer = self._take_over(theirs, keywords, is_replaceable)
        if self._optimizer not in (None, theirs):
            trainer.optimizer = self._optimizer
        if self._has_usual_norm:
            for name, method in self._norm_methods.items():
                setattr(trainer, name, self._skip_norm if self._takes_norm else method)
        return trainer.optimizer

    def _keywords_for(self, theirs: Any, model: Any) -> dict[str, Any]:
        """Also decides who takes the norm. What the user has set on our optimizer is kept."""
        keywords: dict[str, Any] = {"model": model, "max_grad_norm": None}
        is_fsdp1 = isinstance(model, FullyShardedDataParallel)
        if is_fsdp1 and model.sharding_strategy is not ShardingStrategy.NO_SHARD:
            keywords["shard_group"] = model.process_group
        if theirs is not self._optimizer:  # or it has what an earlier `train()` gave it
            given = DEFAULT_EXTRAS.items() if isinstance(theirs, Guarding) else ()
            self._users = {k: getattr(theirs, k) for k, v in given if getattr(theirs, k) != v}
        keywords |= self._users
        stepped = {id(each) for group in theirs.param_groups for each in group["params"]}
        self._takes_norm = (
            self._has_usual_norm
            and not self._trainer.is_deepspeed_enabled
            and (keywords | self.keywords).get("validation") != "none"
            # Trainer's norm also covers gradients that the optimizer does not know of.
            and all(id(each) in stepped for each in model.parameters() if each.requires_grad)
        )
        limit = self._trainer.args.max_grad_norm
        if self._takes_norm and limit and limit > 0:
            keywords["max_grad_norm"] = min(limit, keywords["max_grad_norm"] or math.inf)
        return keywords | self.keywords

    def _with_muon(self, theirs: Any, keywords: dict[str, Any], is_replaceable: bool) -> Guarding:
        if self._trainer.is_deepspeed_enabled:
            raise InvalidArgumentError("muon=True cannot work under DeepSpeed, which flattens")
        if not is_replaceable or not isinstance(theirs, torch.optim.AdamW):
            raise InvalidArgumentError(
                "muon=True replaces the AdamW that Trainer makes, and this one has a schedule or "
                f"a {type(theirs).__name__} already: leave those out, or use muon_with_adamw"
            )
        shared = {name: theirs.defaults[name] for name in ("lr", "weight_decay")}
        groups = [{k: group[k] for k in ("params", *shared)} for group in theirs.param_groups]
        adamw = shared | {name: theirs.defaults[name] for name in ("betas", "eps", "amsgrad")}
        return by_role(groups, roles_in(keywords["model"]), shared, adamw, **keywords)

    def _take_over(
        self, theirs: Any, keywords: dict[str, Any], is_replaceable: bool
    ) -> Guarding | None:
        if isinstance(theirs, Guarding):
            for name, value in keywords.items():
                setattr(theirs, name, value)
            return theirs
        name = type(theirs).__name__
        ours = getattr(pyrift.torch, name, None)
        homes: list[object] = [torch.optim]
        if not self._trainer.is_deepspeed_enabled:  # which our Schedule-Free refuses
            homes.append(sys.modules.get("schedulefree"))
        if ours and is_replaceable and any(type(theirs) is getattr(m, name, None) for m in homes):
            accepted = inspect.signature(ours).parameters
            defaults = {key: value for key, value in theirs.defaults.items() if key in accepted}
            twin: Guarding = ours(theirs.param_groups, **defaults, **keywords)
            return twin
        kept = f"kept the {name} of {type(theirs).__module__.partition('.')[0]} that you chose"
        for keyword in STORAGE_KEYWORDS:
            if keywords.get(keyword, DEFAULT_EXTRAS[keyword]) != DEFAULT_EXTRAS[keyword]:
                raise InvalidArgumentError(
                    f"{keyword} is only for pyrift's rules, and pyrift {kept}: choose one from "
                    "pyrift.torch, or leave the choice to the TrainingArguments' defaults"
                )
        if self._trainer.is_deepspeed_enabled:
            tell(self._trainer, f"{kept}, and left its steps to DeepSpeed")
            return None
        tell(self._trainer, f"{kept}, and only guards its steps")
        return pyrift.torch.Guarded([theirs], **keywords)

    def _skip_norm(self, model: Module, grad_norm: None = None) -> None:
        """Stands in for both of Trainer's passes. The step measures and clips on its way."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Muon finds the other ranks by the wrapper, which Trainer makes after the optimizer."""
        optimizer, trainer = self._optimizer, self._trainer
        if optimizer and optimizer._shares_work and optimizer.model is trainer.model:
            optimizer.model = trainer.model_wrapped

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Trainer enters Schedule-Free's eval mode to evaluate, but not to save or to end.

        By `on_train_end` it may have loaded the best model, which a change of mode would spoil.
        """
        if control.should_save or control.should_training_stop:
            getattr(self._optimizer, "eval", lambda: None)()

    on_epoch_end = on_step_end

    def _has_scaler(self) -> bool:
        """Only then is each step looked at, which makes a capturable optimizer wait for its GPU."""
        return getattr(self._trainer.optimizer, "scaler", None) is not None

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._optimizer is not None and self._has_scaler():
            self._previous_step = self._optimizer.last_step

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._optimizer is None or not self._has_scaler():
            return
        step = self._optimizer.last_step
        self._has_overflowed = step is None or step is self._previous_step
        if self._has_overflowed:
            # Trainer then holds the schedule back, unless the optimizer is a fused one, and
            # accelerate takes ours for one of those.
            self._trainer.optimizer._is_overflow = not self._optimizer.defaults.get("fused")

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        if self._optimizer is not None and "loss" in logs and "learning_rate" in logs:
            if self._takes_norm:
                step = self._optimizer.last_step
                norm = math.nan if step is None else step.gradient_norm
                logs["grad_norm"] = math.inf if self._has_overflowed else norm
            logs["skipped_steps"] = self._optimizer.skipped_step_count
            logs["spikes"] = self._optimizer.spike_count
        self._log(logs, *arguments, **options)
