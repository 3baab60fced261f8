"""Muon on Hugging Face's models, and `prepare(trainer, muon=True)` against torch's two rules."""

import peft
import pytest
import torch
import transformers

import pyrift.torch
from pyrift.errors import InvalidArgumentError
from pyrift.transformers import prepare
from tests.torch.muons import given_to_muon, in_float64
from tests.torch.trainers import assert_same_run, logged, tiny, trainer_of, weights
from tests.torch.twins import assert_same


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama", "phi", "mixtral"])
def test_a_language_model_has_only_its_blocks_matrices_chosen(family, is_tied):
    model = tiny(family, tie_word_embeddings=is_tied)
    in_blocks = {name: each.dim() for name, each in model.named_parameters() if ".0." in name}
    assert given_to_muon(model) == {name for name, rank in in_blocks.items() if rank == 2}
    experts = given_to_muon(model, stacked=True)
    assert experts == {name for name, rank in in_blocks.items() if rank == 3}
    assert bool(experts) == (family == "mixtral")


def test_adapters_go_with_the_layers_that_they_adapt():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens", "lm_head"])
    chosen = given_to_muon(peft.get_peft_model(tiny(), config))
    assert {name.split(".")[-4] for name in chosen if "lora" in name} == {"q_proj"}


def test_a_vision_transformer_keeps_its_tokens_positions_and_classifier_from_muon():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "image_size": 4, "patch_size": 2}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    chosen = given_to_muon(transformers.ViTForImageClassification(config))
    outside = {name for name in chosen if ".0." not in name}
    assert outside == {"vit.embeddings.patch_embeddings.projection.weight"}


def torchs_two(model):
    """With the options of `trainers.arguments`."""
    named = dict(model.named_parameters())
    hidden = [named.pop(name) for name in list(named) if name.endswith("proj.weight")]
    norms = [named.pop(name) for name in list(named) if "norm" in name]
    groups = [{"params": list(named.values())}, {"params": norms, "weight_decay": 0}]
    muon = torch.optim.Muon(hidden, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    return pyrift.torch.Guarded([muon, torch.optim.AdamW(groups, 0.01, (0.8, 0.9), 1e-4, 0.1)])


def test_the_arguments_reach_both_rules():
    model = tiny(dtype=torch.float64)
    theirs = trainer_of(model, given={"optimizers": (torchs_two(model), None)})
    with in_float64():
        theirs.train()
    ours = prepare(trainer_of(tiny(dtype=torch.float64)), muon=True)
    ours.train()
    assert_same_run(ours, theirs)
    assert min(logged(ours, "grad_norm")) > ours.optimizer.optimizer.max_grad_norm == 0.7


def test_an_optimizer_of_the_users_own_trains_alike():
    model = tiny()
    own = pyrift.torch.muon_with_adamw(model, 0.01, 0.1, betas=(0.8, 0.9), eps=1e-4)
    trainers = trainer_of(model, given={"optimizers": (own, None)}), trainer_of(tiny())
    for trainer in trainers:
        prepare(trainer, muon=True).train()
    assert trainers[0].optimizer.optimizer is own
    assert_same(*map(weights, trainers))


def test_a_resumed_run_ends_bit_for_bit_the_same(tmp_path):
    saving = {"folder": tmp_path, "save_strategy": "steps", "save_steps": 2}
    whole, resumed = (
        prepare(trainer_of(tiny(), **saving), muon=True, state_precision="int8") for _ in "ab"
    )
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_same(weights(resumed), weights(whole))
    state = resumed.optimizer.state[resumed.model.model.layers[0].self_attn.q_proj.weight]
    assert "momentum_buffer_codes" in state


def test_another_choice_of_optimizer_is_not_overruled():
    model = tiny()
    given = {"optimizers": (torch.optim.AdamW(model.parameters()), None)}
    for trainer in (trainer_of(tiny(), optim="sgd"), trainer_of(model, given=given)):
        with pytest.raises(InvalidArgumentError, match="muon_with_adamw"):
            prepare(trainer, muon=True).train()
