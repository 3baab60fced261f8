"""Two ranks under Trainer, with and without `prepare`. Arguments: the rank and a folder."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import pyrift.torch
from pyrift.torch._ranks import exchange
from pyrift.transformers import _head_call, prepare
from tests.torch.rank_group import joined
from tests.torch.trainers import (
    assert_same_run,
    compare,
    doubling,
    tiny,
    trainer_of,
    watching,
    weights,
)
from tests.torch.twins import assert_same


class Penalizing(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return outputs.loss + outputs.logits.square().mean()


def ddp(folder):
    for unused in (False, True):
        options = {"gradient_accumulation_steps": 2, "ddp_find_unused_parameters": unused}
        trainer = compare(lambda options=options: trainer_of(tiny("gpt2"), **options))
        assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    compare(lambda: trainer_of(tiny(), label_smoothing_factor=0.1))
    compare(lambda: trainer_of(tiny(), Penalizing), told="needs the logits", fused=1)
    compare(lambda: trainer_of(doubling(tiny("gpt2"))), told="needs the logits", fused=0)


def ranks_decide_alike(folder):
    function = _head_call.linear_cross_entropy
    offset = dist.get_rank()  # spoils the check on the second rank only
    with mock.patch.object(
        _head_call, "linear_cross_entropy", lambda *a, **k: function(*a, **k) + offset
    ):
        compare(lambda: trainer_of(tiny()), told="another rank", fused=1 - offset)


def sharded(model, kind=Trainer, fsdp=(), **options):
    """accelerate only turns FSDP on for accelerators, though nothing in it needs one."""
    start = AcceleratorState.__init__

    def start_with_fsdp(state, *arguments, fsdp_plugin=None, **keywords):
        start(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    with mock.patch.object(AcceleratorState, "__init__", start_with_fsdp):
        return trainer_of(model, kind, fsdp=True, fsdp_config=dict(fsdp), **options)


def fsdp2(folder):
    for family in ("gemma2", "phi"):  # tied and not
        trainer = compare(lambda f=family: sharded(tiny(f), gradient_accumulation_steps=2))
        assert isinstance(trainer.model.lm_head, FSDPModule)
    # Trainer does not know the model under its new class name, and smooths the labels unshifted.
    compare(lambda: sharded(tiny(), label_smoothing_factor=0.1), told="needs the logits", fused=0)
    compare(lambda: sharded(tiny(), bf16=True, learning_rate=1e-3), tolerance=2e-2)
    compare(lambda: sharded(tiny(), Penalizing), told="custom code", fused=0)
    compare(lambda: sharded(doubling(tiny("phi"))), told="custom code", fused=0)
    lora = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
    compare(lambda: sharded(get_peft_model(tiny(), LoraConfig(**lora))))


def fsdp2_with_a_head_that_is_sharded_again_at_once(folder):
    def make():
        model = tiny("phi")
        torch.distributed.fsdp.fully_shard(model.lm_head, reshard_after_forward=True)
        return sharded(model)

    compare(make)


def fsdp2_resumes(folder):
    options = {"folder": folder / "run", "save_strategy": "steps", "save_steps": 2}
    fsdp = {"state_dict_type": "SHARDED_STATE_DICT"}
    whole = prepare(sharded(tiny(), fsdp=fsdp, **options))
    whole.train()
    resumed = prepare(sharded(tiny(), fsdp=fsdp, **options))
    with watching() as seen:
        resumed.train(str(folder / "run" / "checkpoint-2"))
    assert seen.fused == 2
    assert_same(weights(resumed), weights(whole))


def muon(folder):
    """Under DDP and FSDP2 the ranks share its work, and come to the same weights."""
    trainers = []
    for make in (trainer_of, sharded):
        trainers.append(trainer := prepare(make(tiny(dtype=torch.float64)), muon=True))
        with mock.patch.object(exchange, "orthogonalize", wraps=exchange.orthogonalize) as spy:
            trainer.train()
        count = sum(len(call.args[1]) for call in spy.call_args_list)
        assert 0 < count < 7 * 4, (make, count)  # of 7 matrices, in 4 steps
    assert_same_run(*trainers)


def under_deepspeed(folder):
    import deepspeed  # patches torch, so it comes last

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for a minute
    os.environ["ACCELERATE_USE_FSDP"] = "false"
    for stage in (2, 3):
        config = {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": 10_000,
                "stage3_param_persistence_threshold": 0,
            },
        }
        options = {"deepspeed": config, "use_cpu": False, "gradient_accumulation_steps": 2}

        def make(options=options):
            unset_hf_deepspeed_config()  # or the second model would be made in shards, and differ
            return trainer_of(tiny("phi"), **options)

        trainer = compare(make)
        assert type(trainer.model_wrapped.basic_optimizer) is pyrift.torch.AdamW
    with pytest.raises(pyrift.InvalidArgumentError, match="muon=True cannot work under DeepSpeed"):
        prepare(make(), muon=True).train()


SCENARIOS = {
    each.__name__: each
    for each in (
        ddp,
        ranks_decide_alike,
        fsdp2,
        fsdp2_with_a_head_that_is_sharded_again_at_once,
        fsdp2_resumes,
        muon,
        under_deepspeed,
    )
}


def main(rank, folder):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in ranks.items()}, MASTER_ADDR="127.0.0.1")
    with joined(rank, folder):
        for name, scenario in SCENARIOS.items():
            scenario(folder)
            print(f"{name} passed", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
