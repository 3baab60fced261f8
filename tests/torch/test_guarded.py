"""Several optimizers under one norm and one verdict."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import pyrift
import pyrift.torch
from pyrift.torch import Guarded
from tests.torch.twins import assert_near, assert_same, randn, snapshot, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:(skipped a step|scaled down a spike)")


class Run:
    """A sparse table, a matrix and the rest, each with an optimizer of its own."""

    def __init__(self, package=pyrift.torch, dtype=torch.float32, **extras):
        torch.manual_seed(0)
        layers = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)
        self.model = model = nn.Sequential(*layers).to(dtype)
        self.inner = [
            torch.optim.SparseAdam(model[0].parameters(), 0.01, eps=1e-3),
            package.AdamW([model[1].bias, model[3].weight], 0.01, eps=1e-3),
            torch.optim.Adamax([model[1].weight], 0.01, eps=1e-3),
            package.SGD([model[3].bias], 0.01, momentum=0.9),
        ]
        if package is pyrift.torch:
            self.optimizer = Guarded(self.inner, model=model, **extras)

    def backward(self, step, factor=1):
        self.model.zero_grad()
        tokens = torch.tensor([step % 9, 2, 2, 5])
        ((self.model(tokens) - 1).square().mean() * factor).backward()

    def train(self, steps, factor=1):
        for step in steps:
            self.backward(step, factor)
            self.optimizer.step()
        return self


def test_one_norm_clips_all():
    run, oracle = Run(max_grad_norm=0.1), Run(torch.optim, torch.float64)
    for step in range(5):
        oracle.backward(step)
        gradients = {name: each.grad for name, each in oracle.model.named_parameters()}
        norms = {name: each.to_dense().norm().item() for name, each in gradients.items()}
        for gradient in gradients.values():
            gradient.mul_(0.1 / math.hypot(*norms.values()))
        for each in oracle.inner:
            each.step()
        assert run.train([step]).optimizer.gradient_norms() == pytest.approx(norms, rel=1e-5)
    for ours, theirs in zip(run.model.parameters(), oracle.model.parameters(), strict=True):
        assert_near(ours, theirs)
    assert run.inner[1].last_step == run.optimizer.last_step


@pytest.mark.parametrize("earlier", [0, 2])
@pytest.mark.parametrize(
    ("name", "bad"),
    [("0.weight", math.nan), ("1.weight", math.inf), ("3.bias", math.nan), ("1.bias", 1e30)],
)
def test_one_bad_gradient_stops_all(earlier, name, bad):
    run = Run().train(range(earlier))
    before = snapshot(run.optimizer)
    run.backward(0)
    run.model.get_parameter(name).grad.mul_(bad)
    with pytest.warns(RuntimeWarning, match=f"'{name}'"):
        run.optimizer.step()
    run.optimizer.on_nonfinite = "raise"
    words = "the norm of the gradient" if "weight" in name else "element 0"
    with pytest.raises(pyrift.NonFiniteError, match=f"{words}.*'{name}'"):
        run.optimizer.step()
    assert_same(snapshot(run.optimizer), before)
    assert_same(
        snapshot(run.train([7]).optimizer), snapshot(Run().train([*range(earlier), 7]).optimizer)
    )


def test_muon_survives_a_nan_and_a_spike():
    def train(factors):
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        inner = torch.optim.Muon([model.weight], 0.01), pyrift.torch.AdamW([model.bias], 0.01)
        optimizer = Guarded(inner)
        for step, factor in enumerate(factors):
            optimizer.zero_grad()
            inputs = randn((16, 4), step)
            loss = (model(inputs) - inputs).square().mean()
            (loss * factor).backward()
            optimizer.step()
        return loss.item(), optimizer.skipped_step_count, optimizer.spike_count

    loss, *counts = train([1] * 25 + [math.nan, 1e30] + [1] * 40)
    assert (loss, counts) == (pytest.approx(train([1] * 67)[0], rel=0.1), [1, 1])


def by_state_dict(run):
    fresh = Run()
    fresh.model.load_state_dict(run.model.state_dict())
    fresh.optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    return fresh


@pytest.mark.parametrize(
    "again", [by_state_dict, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))]
)
def test_a_run_resumes_exactly(again):
    run = Run().train(range(22))
    twin = again(run)
    for each in (run, twin):
        each.train([0], 1e9).train(range(3))
        assert (each.optimizer.spike_count, each.optimizer.last_step.step) == (1, 26)
    assert_same(snapshot(twin.optimizer), snapshot(run.optimizer))


def test_torchs_distributed_checkpoint_takes_it():
    def make():
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        return model, Guarded([pyrift.torch.AdamW([model.bias]), torch.optim.NAdam([model.weight])])

    def step(model, optimizer):
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return snapshot(optimizer)

    run, fresh = make(), make()
    step(*run)
    weights, state = copy.deepcopy(get_state_dict(*run))
    set_state_dict(*fresh, model_state_dict=weights, optim_state_dict=state)
    assert_same(step(*fresh), step(*run))


def test_a_refused_state_dict_changes_none():
    saved, run = copy.deepcopy(Run().train(range(3)).optimizer.state_dict()), Run().train([0])
    before = snapshot(run.optimizer)
    saved["state"][4]["momentum_buffer"] = torch.zeros(7)
    with pytest.raises(pyrift.InvalidArgumentError, match="shape"):
        run.optimizer.load_state_dict(saved)
    with pytest.raises(pyrift.InvalidArgumentError, match="groups of"):
        run.optimizer.load_state_dict(run.inner[0].state_dict())
    assert_same(snapshot(run.optimizer), before)


@pytest.mark.filterwarnings("error")
def test_schedulers_and_hooks_work_on_the_whole_and_on_each():
    run, calls = Run(), []
    whole = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
    one = torch.optim.lr_scheduler.ExponentialLR(run.inner[1], 0.0)
    for index, each in enumerate([run.optimizer, *run.inner]):
        each.register_step_post_hook(lambda *_, index=index: calls.append(index))
    run.train([0])
    whole.step()
    one.step()
    assert sorted(calls) == [0, 1, 2, 3, 4]
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    whole.step()
    assert [each.param_groups[0]["lr"] for each in run.inner] == [0.0025, 0, 0.0025, 0.0025]
    before = run.model[1].bias.clone()
    assert torch.equal(run.train([1]).model[1].bias, before)


def test_only_a_cycles_momentum_is_taken_for_a_beta():
    first, second = (torch.zeros(2, requires_grad=True) for _ in "ab")
    adamw = pyrift.torch.AdamW([{"params": [first], "momentum": 0.5}])
    optimizer = Guarded([adamw, torch.optim.SGD([second], momentum=0.9)])
    optimizer.step()
    assert adamw.param_groups[0]["betas"] == (0.9, 0.999)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9, max_momentum=0.97)
    keys = set(adamw.param_groups[0])  # a distributed checkpoint needs them to stay the same
    optimizer.step()
    assert adamw.param_groups[0]["betas"] == pytest.approx((0.97, 0.999))
    assert set(adamw.param_groups[0]) == keys


def test_a_scaler_takes_it():
    run, plain, scaler = Run(max_grad_norm=0.1), Run(max_grad_norm=0.1), torch.amp.GradScaler("cpu")
    for step, factor in enumerate((1, math.inf, 1)):
        run.backward(step, scaler.scale(torch.tensor(factor)))
        scaler.step(run.optimizer)
        scaler.update()
    torch.testing.assert_close(snapshot(run.optimizer), snapshot(plain.train([0, 2]).optimizer))


def test_trainer_takes_it(tmp_path):
    transformers = pytest.importorskip("transformers")

    def train(resume=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=9)
        model = transformers.GPT2LMHeadModel(config)
        matrices, vectors = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
        inner = torch.optim.Muon(matrices), pyrift.torch.AdamW(vectors)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, max_grad_norm=0, use_cpu=True, disable_tqdm=True
        )
        rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
        optimizer = Guarded(inner, max_grad_norm=0.1, model=model)
        trainer = transformers.Trainer(model, arguments, None, rows, optimizers=(optimizer, None))
        trainer.train(resume)
        assert optimizer.last_step.step == 4 and optimizer.last_step.clip_scale < 1
        return model.state_dict()

    assert_same(train(), train(str(tmp_path / "checkpoint-2")))


def test_storage_keywords_reach_our_optimizers():
    run = Run(state_precision="bfloat16").train([0])
    assert run.optimizer.state[run.model[1].bias]["exp_avg"].dtype == torch.bfloat16
    run.optimizer.state_precision = "float32"
    assert run.train([1]).optimizer.state[run.model[1].bias]["exp_avg"].dtype == torch.float32


def test_what_cannot_work_is_refused():
    weight = torch.ones(1, requires_grad=True)
    cases = {
        "at least one": [],
        "a Tensor is not one": [weight],
        "listed twice": [torch.optim.SGD([weight]), pyrift.torch.SGD([weight])],
        "needs a closure": [torch.optim.LBFGS([weight])],
        "pass it to Guarded": [pyrift.torch.SGD([weight], max_grad_norm=1)],
        "not that itself": [Guarded([torch.optim.SGD([weight])])],
    }
    for words, optimizers in cases.items():
        with pytest.raises(pyrift.InvalidArgumentError, match=words):
            Guarded(optimizers)
    run = Run().train([0])
    run.inner[1].spike_factor = 5
    with pytest.raises(pyrift.InvalidArgumentError, match="pass it to Guarded"):
        run.train([1])


def test_a_subclass_of_ours_need_not_take_a_closure():
    class Doubling(pyrift.torch.SGD):
        def step(self):
            weight.grad *= 2
            super().step()

    weight = torch.zeros(1)
    weight.grad = torch.ones(1)
    Guarded([Doubling([weight], lr=1)]).step()
    assert weight.item() == -2


def test_an_optimizer_may_have_no_parameters_yet():
    weight, late = torch.zeros(1), torch.zeros(1)
    weight.grad, late.grad = torch.ones(1), torch.ones(1)
    empty = torch.optim.SGD([{"params": []}], lr=1)
    optimizer = Guarded([empty, pyrift.torch.SGD([weight], lr=1, momentum=0.5)])
    optimizer.step()
    assert list(optimizer.state.copy()) == [weight]
    empty.add_param_group({"params": [late]})
    optimizer.step()
    assert (weight.item(), late.item()) == (-2.5, -1)
