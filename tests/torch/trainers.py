"""Tiny random language models under Hugging Face Trainer."""

import tempfile
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from pyrift.transformers import _head_call, prepare

VOCABULARY, LENGTH = 97, 12
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,  # for logits large enough that a wrong scale or cap shows
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "gpt2": {},  # tied, with dropout
    "llama": _LLAMA,
    "gemma2": _LLAMA | {"final_logit_softcapping": 2.0},
    "cohere": _LLAMA | {"logit_scale": 0.5},
    "granite": _LLAMA | {"logits_scaling": 3.0},
    "phi": {"intermediate_size": 24},  # with a bias
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 8, "init_std": 0.3},
    "mixtral": _LLAMA
    | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def tiny(family="llama", dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | options)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    return model


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2


def doubling(model):
    """Makes `model` pass its logits through a function that autograd cannot see into."""
    loss = model.loss_function
    model.loss_function = lambda logits, *rest, **more: loss(Doubled.apply(logits), *rest, **more)
    return model


def examples(count=32):
    """Each has a prompt of its own length, whose labels are ignored."""
    tokens = torch.randint(3, VOCABULARY, (count, LENGTH), generator=torch.manual_seed(1))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(LENGTH) < index % 9, -100)}
        for index, row in enumerate(tokens)
    ]


def arguments(folder=None, kind=TrainingArguments, **options):
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-4,  # or gradients that are zero but for rounding would move weights
        "max_grad_norm": 0.7,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    return kind(str(folder or tempfile.gettempdir()), **defaults | options)


def trainer_of(model, kind=Trainer, given=None, **options):
    """`given` is for the trainer, and `options` are for its arguments."""
    given = {"train_dataset": examples()} | (given or {})
    trainer = kind(model, args=arguments(**options), **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def weights(trainer):
    named = trainer.model.state_dict().items()
    return {name: getattr(each, "full_tensor", each.detach)() for name, each in named}


@contextmanager
def watching():
    """Yields what happened: the number of fused losses with a gradient, and pyrift's warnings."""
    seen = mock.Mock(fused=0)
    function = _head_call.linear_cross_entropy

    def counted(*tensors, **options):
        seen.fused += torch.is_grad_enabled()
        return function(*tensors, **options)

    patch = mock.patch.object(_head_call, "linear_cross_entropy", counted)
    with patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield seen
    seen.told = [str(each.message) for each in caught if str(each.message).startswith("pyrift")]


def assert_same_run(ours, theirs, tolerance=1e-4):
    for key in ("loss", "grad_norm", "learning_rate"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=tolerance), key
    assert len(logged(ours, "loss")) == ours.args.max_steps
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=tolerance, atol=tolerance)


def compare(make, *, told=None, fused=True, tolerance=1e-4, **keywords):
    """Trains what `make` returns with and without `prepare`, and returns the former."""
    theirs = make()
    theirs.train()
    with watching() as seen:
        ours = prepare(make(), **keywords)
        ours.train()
    assert_same_run(ours, theirs, tolerance)
    batches = ours.args.max_steps * ours.args.gradient_accumulation_steps
    assert seen.fused == (batches if fused is True else fused), seen.told
    if ours.is_world_process_zero():
        assert len(seen.told) == (told is not None), seen.told
        assert told is None or told in seen.told[0], seen.told
    return ours
