"""The fused head under `prepare`, against the stock Trainer."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, Trainer

from pyrift.transformers import _head_call, prepare
from tests.torch.trainers import (
    FAMILIES,
    LENGTH,
    VOCABULARY,
    compare,
    doubling,
    examples,
    tiny,
    trainer_of,
)

NEEDS_LOGITS = "needs the logits"


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_as_under_the_stock_trainer(family):
    compare(lambda: trainer_of(tiny(family), gradient_accumulation_steps=2))


def test_a_masked_model_is_fused_too():
    def make():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 8}
        config = AutoConfig.for_model("bert", vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
        return trainer_of(AutoModelForMaskedLM.from_config(config))

    compare(make)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mixtral"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_label_smoothing(family, accumulation):
    options = {"label_smoothing_factor": 0.2, "gradient_accumulation_steps": accumulation}
    compare(lambda: trainer_of(tiny(family), **options))


def test_labels_that_the_collator_has_shifted():
    rows = [row | {"shift_labels": row["labels"].roll(-2)} for row in examples()]
    compare(lambda: trainer_of(tiny(), given={"train_dataset": rows}, remove_unused_columns=False))


def test_a_model_that_returns_tuples():
    def make():
        model = tiny()
        model.register_forward_hook(lambda _, __, output: output.to_tuple())
        return trainer_of(model)

    compare(make)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "phi"])
@pytest.mark.parametrize("is_autocast", [False, True], ids=["weights", "autocast"])
def test_bfloat16(family, is_autocast):
    dtype = torch.float32 if is_autocast else torch.bfloat16
    options = {"bf16": is_autocast, "learning_rate": 1e-3}
    compare(lambda: trainer_of(tiny(family, dtype), **options), tolerance=2e-2)


def test_the_loss_of_bfloat16_weights_is_not_rounded():
    batch = torch.utils.data.default_collate(examples(8))
    model = tiny(dtype=torch.bfloat16).train()
    loss = prepare(trainer_of(model)).compute_loss(model, batch)
    torch.testing.assert_close(loss, model(**batch).loss, rtol=1e-4, atol=0)


def test_without_waiting_a_bad_label_gives_nan():
    batch, model = torch.utils.data.default_collate(examples(8)), tiny().train()
    trainer = prepare(trainer_of(model), wait=False)
    torch.testing.assert_close(trainer.compute_loss(model, batch), model(**batch).loss)
    batch["labels"][3, -1] = VOCABULARY
    assert trainer.compute_loss(model, batch).isnan()
    with pytest.raises(ValueError, match="of targets is"):
        prepare(trainer_of(model)).compute_loss(model, batch)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_activations(reentrant):
    def make():
        model = tiny("gpt2")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return trainer_of(model)

    compare(make)


def test_a_frozen_head():
    def make():
        model = tiny("phi")
        model.lm_head.requires_grad_(False)
        return trainer_of(model)

    compare(make)


@pytest.mark.parametrize(
    ("config", "told"),
    [
        (LoraConfig(target_modules="all-linear", lora_dropout=0.1), None),
        (LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), None),
        (PromptTuningConfig(num_virtual_tokens=3), None),
        (LoraConfig(target_modules=["q_proj", "lm_head"]), "not a plain linear layer"),
    ],
    ids=["lora", "modules_to_save", "prompt", "lora on the head"],
)
def test_peft(config, told):
    def make():
        config.task_type = "CAUSAL_LM"
        model = get_peft_model(tiny(), copy.deepcopy(config))
        return trainer_of(model, gradient_accumulation_steps=2)

    compare(make, told=told, fused=told is None)


def test_model_init():
    compare(lambda: trainer_of(None, given={"model_init": lambda: tiny("gemma2")}))


def shifted_loss(logits, labels, **options):
    rows = logits[..., :-1, :].contiguous().view(-1, VOCABULARY)
    return functional.cross_entropy(rows, labels[..., 1:].flatten(), **options)


def written_through_a_view(logits):
    logits[:, 1:].mul_(2)
    return logits


def with_loss(function):
    model = tiny("phi")
    model.loss_function = lambda logits, labels, **_: function(logits, labels)
    return trainer_of(model)


@pytest.mark.parametrize(
    "function",
    [
        lambda z, y: shifted_loss(z, y, weight=torch.linspace(1, 2, VOCABULARY)),
        lambda z, y: shifted_loss(z, y, reduction="none", label_smoothing=0.1).square().mean(),
        lambda z, y: shifted_loss(3 * (z.to(torch.float32) / 7).tanh(), y),
        lambda z, y: shifted_loss(z[:1], y[:1]),
    ],
    ids=["weights", "per token", "a cap and a scale", "some rows"],
)
def test_a_loss_that_the_model_spells_out_is_fused(function):
    compare(lambda: with_loss(function))


@pytest.mark.parametrize(
    "change",
    [
        lambda z: z + torch.linspace(0, 3, VOCABULARY),
        lambda z: z * torch.tensor(2.0),
        lambda z: z.tanh().tanh(),
        lambda z: z.flip(-1),
        lambda z: torch.cat([z[..., 5:], z[..., :5]], -1),
        lambda z: z.div(0.5, rounding_mode="floor") + z,
        written_through_a_view,
    ],
)
def test_a_model_that_does_more_to_its_logits_gets_the_real_ones(change):
    def make():
        return with_loss(lambda logits, labels: shifted_loss(change(logits), labels))

    compare(make, told=NEEDS_LOGITS, fused=0)


def test_logits_that_go_into_a_custom_autograd_function():
    compare(lambda: trainer_of(doubling(tiny("gpt2"))), told=NEEDS_LOGITS, fused=0)


def test_logits_that_are_needed_after_the_loss():
    def function(logits, labels):
        return shifted_loss(logits, labels) + logits.logsumexp(-1).square().mean()

    compare(lambda: with_loss(function), told=NEEDS_LOGITS, fused=1)


def test_a_fused_loss_that_differs_is_never_used(monkeypatch):
    function = _head_call.linear_cross_entropy

    def uncapped(*tensors, softcap, **options):
        return function(*tensors, **options)

    monkeypatch.setattr(_head_call, "linear_cross_entropy", uncapped)
    compare(lambda: trainer_of(tiny("gemma2")), told="differed from the model's own", fused=0)


def test_a_hook_on_the_head():
    def make():
        model = tiny()
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.clamp(max=1))
        return trainer_of(model)

    compare(make, told="it has hooks", fused=0)


def test_compute_loss_func():
    given = {"compute_loss_func": lambda outputs, labels, **_: shifted_loss(outputs.logits, labels)}
    compare(lambda: trainer_of(tiny(), given=given), told="compute_loss_func", fused=0)


def test_a_torch_whose_modules_cannot_be_intercepted(monkeypatch):
    monkeypatch.setattr("pyrift._arrays.torch_private.CAN_INTERCEPT_MODULES", False)
    compare(lambda: trainer_of(tiny()), told="this version of torch", fused=0)


def test_a_compiled_model():
    options = {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 2}
    compare(lambda: trainer_of(tiny(), **options), told="compiled", fused=0)


class Halving(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss / 2


class Penalizing(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        with torch.no_grad():
            guesses = outputs.logits.argmax(-1)
        return loss + outputs["logits"].gather(-1, guesses[..., None]).mean()


class Unlabelled(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return shifted_loss(model(inputs["input_ids"]).logits, inputs["labels"])


@pytest.mark.parametrize(
    ("kind", "told", "fused"),
    [(Halving, None, True), (Penalizing, NEEDS_LOGITS, 1), (Unlabelled, NEEDS_LOGITS, 0)],
)
@pytest.mark.parametrize("bf16", [False, True])
def test_subclasses(kind, told, fused, bf16):
    def make():
        return trainer_of(tiny("gemma2"), kind, bf16=bf16, learning_rate=1e-3)

    compare(make, told=told, fused=fused, tolerance=2e-2 if bf16 else 1e-4)


def test_no_tensor_has_the_logits_of_a_whole_batch():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,):
                self.size = max(self.size, result.untyped_storage().nbytes() // 4)
            return result

    model, batch = tiny("gemma2").train(), torch.utils.data.default_collate(examples())
    batch["labels"][:, :-2] = -100
    sizes = []
    for trainer in (trainer_of(model), prepare(trainer_of(model))):
        with Largest() as largest:
            trainer.compute_loss(model, batch).backward()
        sizes.append(largest.size // VOCABULARY)
    assert sizes[0] == 32 * LENGTH
    assert sizes[1] <= 32 * 2


def test_evaluation_generation_and_copies_stay_as_they_were():
    model = tiny("gpt2")
    attributes = [set(vars(module)) for module in (model.lm_head, *model.transformer.modules())]
    trainer = prepare(trainer_of(model))
    trainer.train()
    assert attributes == [set(vars(m)) for m in (model.lm_head, *model.transformer.modules())]
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    prompt = examples()[0]["input_ids"][None]
    predictions = trainer.predict(examples(4))
    assert predictions.predictions.shape == (4, LENGTH, VOCABULARY)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        theirs = trainer_of(twin).predict(examples(4))
        assert (predictions.predictions == theirs.predictions).all()
        assert predictions.metrics["test_loss"] == theirs.metrics["test_loss"]
        assert model.generate(prompt, max_new_tokens=3).equal(
            twin.generate(prompt, max_new_tokens=3)
        )


def test_an_error_in_the_forward_pass_leaves_the_model_as_it_was():
    model = tiny().train()
    batch = {"input_ids": torch.tensor([[VOCABULARY]]), "labels": torch.tensor([[1]])}
    with pytest.raises(IndexError):
        prepare(trainer_of(model)).compute_loss(model, batch)
    assert type(model(torch.tensor([[1]])).logits) is torch.Tensor


def test_a_gelu_that_is_spelled_out_keeps_one_tensor_in_training(tmp_path):
    tiny("gpt2", n_inner=40).save_pretrained(tmp_path)
    batch = torch.utils.data.default_collate(examples(2))
    counts = []
    for change in (lambda trainer: trainer, prepare):
        trainer = change(trainer_of(AutoModelForCausalLM.from_pretrained(tmp_path)))
        trainer.current_gradient_accumulation_steps, kept = 1, []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, k=kept: k.append(x) or x, lambda x: x
        ):
            trainer.training_step(trainer.model, batch)
        counts.append(len({x.data_ptr() for x in kept if x.numel() == 2 * LENGTH * 40}))
    assert counts == [5, 2]  # one is the next layer's input
