"""Which parameters `muon_with_adamw` gives to which rule, and the optimizer that it makes."""

import copy
import pickle

import lightning
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.optim import lr_scheduler

import pyrift
from pyrift.torch import muon_with_adamw
from tests.torch.muons import in_float64
from tests.torch.trainers import tiny
from tests.torch.twins import assert_same, randn, snapshot, through_a_file


def given_to_muon(model, stacked=False, **options):
    optimizer = muon_with_adamw(model, **options)
    listed = [id(each) for group in optimizer.param_groups for each in group["params"]]
    assert sorted(listed) == sorted(map(id, model.parameters()))
    groups = (each for each in optimizer.optimizers[0].param_groups if each["stacked"] == stacked)
    hidden = {id(each) for group in groups for each in group["params"]}
    return {name for name, each in model.named_parameters() if id(each) in hidden}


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


def network(dtype=torch.float32):
    torch.manual_seed(0)
    hidden = nn.Linear(6, 10), nn.Tanh(), nn.LayerNorm(10), nn.Linear(10, 6)
    return nn.Sequential(nn.Embedding(7, 6), *hidden, nn.Linear(6, 7)).to(dtype)


def test_the_head_of_a_plain_model_is_its_last_layer():
    model = network()
    assert given_to_muon(model) == {"1.weight", "4.weight"}
    model[5].weight = model[0].weight
    assert given_to_muon(model) == {"1.weight", "4.weight"}
    for kept in ([model[1]], [model[1].weight], model[1], model[1].weight):
        assert given_to_muon(model, also_adamw=kept) == {"4.weight"}
    images = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, groups=4), nn.Linear(4, 1))
    assert given_to_muon(images) == {"0.weight", "1.weight"}


def test_heads_are_known_by_name_and_a_stack_of_blocks_has_none():
    layers = {name: nn.Linear(4, 4) for name in ("policy_head", "value_head", "trunk", "ahead")}
    assert given_to_muon(nn.ModuleDict(layers)) == {"trunk.weight", "ahead.weight"}
    blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    assert given_to_muon(blocks) == {n for n, each in blocks.named_parameters() if each.dim() == 2}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (network().parameters(), {}, "takes the model"),
        (nn.Linear(3, 3), {}, "no hidden matrix"),
        (nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 3)), {}, "'0.weight'.*lazy"),
        (network(), {"also_adamw": [nn.Linear(2, 2)]}, "not in the model"),
    ],
)
def test_what_cannot_be_divided_is_refused(model, options, message):
    with pytest.raises(pyrift.InvalidArgumentError, match=message):
        muon_with_adamw(model, **options)


def loss_of(model, step):
    tokens = torch.arange(7, device=model[0].weight.device)
    return (1 + step % 3) * (model(tokens) - randn((7, 7), step).to(tokens.device)).square().sum()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def test_it_is_torchs_two_under_one_norm(place):
    model, twin = network(torch.float64).to(place), network(torch.float64)
    adam = {"betas": (0.7, 0.8), "eps": 1e-3}
    ours = muon_with_adamw(model, 0.05, 0.2, momentum=0.6, ns_steps=4, max_grad_norm=30, **adam)
    tables, vectors = (
        [twin[0].weight, twin[5].weight],
        [p for p in twin.parameters() if p.dim() < 2],
    )
    groups = [{"params": tables, "weight_decay": 0.2}, {"params": vectors, "weight_decay": 0}]
    hidden = twin[1].weight, twin[4].weight
    muon = torch.optim.Muon(hidden, 0.05, 0.2, 0.6, ns_steps=4, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(groups, 0.05, **adam)
    for step in range(4):
        train(model, ours, [step])
        twin.zero_grad()
        loss_of(twin, step).backward()
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 30).item()
        assert ours.last_step.gradient_norm == pytest.approx(norm) and norm > 30
        with in_float64():
            muon.step()
        adamw.step()
    torch.testing.assert_close(model.cpu().state_dict(), twin.state_dict())


@pytest.mark.parametrize("name", ["1.weight", "1.bias"])
def test_a_bad_gradient_under_either_rule_stops_both(place, name):
    model = network().to(place)
    train(model, optimizer := muon_with_adamw(model), [0])
    before = snapshot(optimizer)
    model.get_parameter(name).grad[0] = torch.nan
    with pytest.warns(RuntimeWarning, match=name):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5),
        lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, 1, 5),
    ],
)
def test_a_scheduler_reaches_both_rules(schedule):
    model = network()
    optimizer, plain = muon_with_adamw(model, 0.1), torch.optim.AdamW(network().parameters(), 0.1)
    schedules = schedule(optimizer), schedule(plain)
    for step in range(4):
        train(model, optimizer, [step])
        plain.step()
        for each in schedules:
            each.step()
        assert {group["lr"] for group in optimizer.param_groups} == {plain.param_groups[0]["lr"]}


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_it_resumes_bit_for_bit(place, precision):
    model = network(torch.bfloat16).to(place)
    train(model, optimizer := muon_with_adamw(model, 0.05, state_precision=precision), [0, 1])
    loaded = muon_with_adamw(copy.deepcopy(model), state_precision=precision)
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    twins = [loaded, pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer)]
    for each in (optimizer, *twins):
        train(each.model, each, [2, 3])
    for twin in twins:
        assert_same(snapshot(twin), snapshot(optimizer))


def test_under_a_grad_scaler(place):
    model, twin = network().to(place), network().to(place)
    optimizer, scaler = muon_with_adamw(model, max_grad_norm=30), torch.amp.GradScaler(place, 1024)
    for step, factor in [(0, 1), (1, torch.inf), (1, 1), (2, 1)]:
        optimizer.zero_grad()
        scaler.scale(factor * loss_of(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
    train(twin, muon_with_adamw(twin, max_grad_norm=30), range(3))
    assert scaler.get_scale() == 512
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_under_lightning():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, step):
            return loss_of(self.model, step)

        def configure_optimizers(self):
            return muon_with_adamw(self, max_grad_norm=30)

    module, twin = Module(), network()
    lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True).fit(module, range(3))
    train(twin, muon_with_adamw(twin, max_grad_norm=30), range(3))
    assert_same(module.model.state_dict(), twin.state_dict())
