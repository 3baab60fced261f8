"""Which parameters `muon_with_adamw` gives to which rule, and the optimizer that it makes."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import pyrift
from pyrift.torch import muon_with_adamw
from tests.torch.muons import given_to_muon, in_float64
from tests.torch.twins import assert_same, randn, snapshot, through_a_file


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


def test_a_norms_gain_of_several_axes_is_a_vector():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm((3, 4)), nn.Linear(4, 2))
    assert given_to_muon(model) == {"0.weight"}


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
        (network(), {"also_adamw": ["1.weight"]}, "a str .* modules or parameters"),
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
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 5),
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


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=2),
    ],
)
def test_a_cycle_moves_the_momentum_of_both_rules(schedule):
    model, twin = network(torch.float64), network(torch.float64)
    ours, apart = muon_with_adamw(model), muon_with_adamw(twin).optimizers
    schedules = list(map(schedule, (ours, *apart)))
    for step in range(5):
        train(model, ours, [step])
        twin.zero_grad()
        loss_of(twin, step).backward()
        for each in (*apart, *schedules):
            each.step()
        ours.load_state_dict(through_a_file(ours.state_dict()))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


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


def test_both_rules_keep_an_average(place):
    model = network().to(place)
    optimizer, seen = muon_with_adamw(model, 0.05, ema_decay=0.75), []
    for step in range(2):
        train(model, optimizer, [step])
        seen.append(copy.deepcopy(model.state_dict()))
    with optimizer.averaged_parameters():
        expected = {name: first.lerp(seen[1][name], 0.25) for name, first in seen[0].items()}
        torch.testing.assert_close(model.state_dict(), expected)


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
    lightning = pytest.importorskip("lightning")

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
