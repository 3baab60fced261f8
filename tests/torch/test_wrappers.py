"""The drop-in under what people put round it: schedulers, scalers, frameworks and subclasses."""

import copy
import math
import pickle
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR

import pyrift
import pyrift.torch
from pyrift.torch._ranks.ranks import Ranks
from tests.torch.twins import RULES, Twins, assert_near, assert_same, randn, through_a_file

SCHEDULES = {
    "linear to zero": lambda each: schedulers.LinearLR(each, 0.9, 0, 30),
    "linear, tensor": lambda each: schedulers.LinearLR(each, 0.7, 0, 11),
    "polynomial": lambda each: schedulers.PolynomialLR(each, 20, 2.0),
    "cosine": lambda each: schedulers.CosineAnnealingLR(each, 7),
    "restarts": lambda each: schedulers.CosineAnnealingWarmRestarts(each, 5, 2),
    "underflow": lambda each: schedulers.ExponentialLR(each, 1e-12),
    "past zero": lambda each: schedulers.LambdaLR(each, lambda step: 1 - step / 30),
    "momentum to zero": lambda each: schedulers.CyclicLR(each, 0, 0.01, 3, base_momentum=0),
    "one cycle": lambda each: schedulers.OneCycleLR(each, 0.01, 35, anneal_strategy="linear"),
    "averaging": lambda each: SWALR(each, 0.0, 9, "linear"),
    "chained": lambda each: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(each, 0.3, 4), schedulers.MultiStepLR(each, [9, 20], 0)]
    ),
}


@pytest.mark.parametrize(("name", "options"), [RULES[3], RULES[6], RULES[8]])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_whatever_a_scheduler_leaves_steps_saves_and_loads(name, options, schedule):
    twins = Twins("cpu", name, options, [randn(5, 0)])
    for optimizer, _ in twins.sides if "tensor" in schedule else ():
        optimizer.param_groups[0]["lr"] = torch.tensor(0.05)
    both = [SCHEDULES[schedule](optimizer) for optimizer, _ in twins.sides]
    for _ in range(34):
        twins.train(1)
        for scheduler in both:
            scheduler.step()
        twins.ours.load_state_dict(through_a_file(twins.ours.state_dict()))


def test_a_rate_rounded_to_just_below_zero_changes_nothing():
    weight = nn.Parameter(torch.ones(1))
    weight.grad, optimizer = torch.ones(1), pyrift.torch.AdamW([weight])
    optimizer.param_groups[0]["lr"] = -5e-20
    pickle.loads(pickle.dumps(optimizer)).step()
    optimizer.step()
    assert (weight.item(), optimizer.last_step.skipped) == (1, False)


def test_a_negative_rate_cannot_overflow_a_value_unnoticed():
    weight = torch.tensor([3.4e38])
    weight.grad, optimizer = torch.zeros(1), pyrift.torch.AdamW([weight], weight_decay=0.5)
    optimizer.param_groups[0]["lr"] = -0.1
    with pytest.warns(RuntimeWarning, match="would overflow"):
        optimizer.step()
    assert weight.isfinite()


def two_groups(**extras):
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    for weight, gradient in zip(weights, (3.0, 4.0), strict=True):
        weight.grad = torch.tensor([gradient])
    return pyrift.torch.SGD([{"params": [weight]} for weight in weights], 1, **extras)


def test_a_keyword_in_the_groups_takes_effect_if_they_agree():
    optimizer = two_groups()
    optimizer.step()
    optimizer.param_groups[0]["max_grad_norm"] = 0.01
    with pytest.raises(pyrift.InvalidArgumentError, match="max_grad_norm covers all groups"):
        optimizer.step()
    optimizer.param_groups[1]["max_grad_norm"] = 0.01
    optimizer.step()
    assert (optimizer.last_step.clip_scale, optimizer.max_grad_norm) == (0.002, 0.01)
    optimizer.max_grad_norm = 1  # the later word counts
    optimizer.step()
    assert optimizer.last_step.clip_scale == 0.2
    for group in optimizer.param_groups:
        group["max_grad_norm"] = None
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert optimizer.last_step.clip_scale == 1


def test_an_added_group_cannot_have_a_keyword_of_its_own():
    optimizer = two_groups(max_grad_norm=1)
    optimizer.add_param_group({"params": [torch.ones(1)], "max_grad_norm": 1})
    with pytest.raises(pyrift.InvalidArgumentError, match="on_nonfinite covers all groups"):
        optimizer.add_param_group({"params": [torch.ones(1)], "on_nonfinite": "raise"})
    assert len(optimizer.param_groups) == 3


def test_a_subclass_may_set_a_keyword_before_the_constructor_runs():
    class Mine(pyrift.torch.SGD):
        def __init__(self, model):
            self.model, self.max_grad_norm = model, 0.5
            super().__init__(model.parameters())

    model = nn.Linear(1, 1, bias=False)
    model.weight.grad, optimizer = torch.ones(1, 1), Mine(model)
    optimizer.step()
    assert (optimizer.model, optimizer.last_step.clip_scale) == (model, 0.5)


def test_skorch_sets_a_keyword():
    skorch = pytest.importorskip("skorch")
    net = skorch.NeuralNetRegressor(
        nn.Linear(2, 1), optimizer=pyrift.torch.SGD, max_epochs=1, train_split=None, verbose=0
    )
    data = randn((8, 2), 0), randn((8, 1), 1)
    net.fit(*data).set_params(optimizer__max_grad_norm=1e-3).partial_fit(*data)
    stats = net.optimizer_.last_step
    assert stats.gradient_norm * stats.clip_scale == pytest.approx(1e-3)


def fit_in_lightning(make_optimizer, on_batch_end=lambda module: None, plugins=None, **options):
    """Four batches, of which the third is NaN."""
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

        def training_step(self, batch):
            return self.layers(batch).float().square().mean()

        def configure_optimizers(self):
            return make_optimizer(self)

        def on_train_batch_end(self, *_):
            on_batch_end(self)

    module, batches = Module(), randn((4, 8, 3), 0)
    batches[2] = math.nan
    place = {"accelerator": "cpu", "devices": 1, "plugins": plugins}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = lightning.Trainer(max_epochs=1, barebones=True, **place, **options)
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    return module


def guarded(module, **extras):
    matrices, vectors = ([p for p in module.parameters() if p.dim() == n] for n in (2, 1))
    return pyrift.torch.Guarded(
        [torch.optim.Adamax(matrices), pyrift.torch.AdamW(vectors)], **extras
    )


@pytest.mark.parametrize("make", [lambda each: pyrift.torch.AdamW(each.parameters()), guarded])
def test_lightnings_wrapper_reads_and_writes_through(make):
    seen = []

    def look(module):
        wrapper = module.optimizers()
        seen.append((wrapper.skipped_step_count, wrapper.spike_count, wrapper.last_step.clip_scale))
        assert len(wrapper.gradient_norms()) == 6
        wrapper.max_grad_norm = 1e-9

    fit_in_lightning(make, look)
    assert [row[:2] for row in seen] == [(0, 0), (0, 0), (1, 0), (1, 0)]
    assert seen[0][2] == 1 and seen[1][2] < 1e-6


def test_lightning_clips_under_a_scaler_and_buffers_survive_its_skip():
    precision = pytest.importorskip("lightning.pytorch.plugins.precision")

    def fit(make):
        scaler = torch.amp.GradScaler("cpu", init_scale=16)
        plugin = precision.MixedPrecision("16-mixed", "cpu", scaler)
        return fit_in_lightning(make, plugins=[plugin], gradient_clip_val=0.01)

    ours = fit(lambda each: pyrift.torch.SGD(each.parameters(), 0.1, fused=True, model=each))
    theirs = fit(lambda each: torch.optim.SGD(each.parameters(), 0.1))
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    assert theirs.layers[1].running_var.isnan().all()
    assert ours.layers[1].running_var.isfinite().all()


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_float16_values_step_under_a_scaler(place, name):
    weight = randn(9, 0).half().to(place).requires_grad_()
    exact = weight.detach().double().requires_grad_()
    optimizer = getattr(pyrift.torch, name)([weight], 0.1, fused=True, max_grad_norm=2)
    oracle, scaler = getattr(torch.optim, name)([exact], 0.1), torch.amp.GradScaler(place, 1024)
    for seed, factor in enumerate((1, 1e4, 1, 1)):  # the second overflows
        gradient = randn(9, seed).half().to(place)
        optimizer.zero_grad()
        scaler.scale((weight * gradient).sum().float() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor == 1:
            assert torch.equal(weight.grad, gradient)
            exact.grad = gradient.double()
            torch.nn.utils.clip_grad_norm_(exact, 2)
            oracle.step()
    assert (scaler.get_scale(), optimizer.skipped_step_count) == (512, 0)
    torch.testing.assert_close(weight, exact.half())


@pytest.mark.parametrize("name", ["AdamW", "Lion", "Adafactor", "Muon", "AdamWScheduleFree"])
def test_float16_values_need_no_fused_flag_under_a_scaler(place, name):
    def fit(scaler):
        weight = randn((3, 4), 0).half().to(place).requires_grad_()
        optimizer = getattr(pyrift.torch, name)([weight], 0.1)
        getattr(optimizer, "train", lambda: None)()
        for seed in range(3):
            optimizer.zero_grad()
            scaler.scale((weight * randn((3, 4), seed).half().to(place)).sum().float()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.last_step.step == 3
        return weight

    assert torch.equal(
        *(fit(torch.amp.GradScaler(place, 1024, enabled=on)) for on in (True, False))
    )


@pytest.mark.parametrize("extras", [{}, {"state_precision": "int8"}])
def test_lazy_modules(extras):
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    unused = nn.LazyLinear(2)
    optimizer = pyrift.torch.AdamW(
        [*model.parameters(), *unused.parameters()], model=model, **extras
    )
    optimizer.load_state_dict(optimizer.state_dict())
    model(torch.full((4, 3), math.nan)).sum().backward()
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert model[1].running_var.eq(1).all()
    optimizer.zero_grad()
    before = model[0].weight.detach().clone()
    model(randn((4, 3), 0))[0].sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, before)
    optimizer.load_state_dict(optimizer.state_dict())


def quantized(tensor):
    training = pytest.importorskip("torchao.prototype.quantized_training")
    return nn.Parameter(training.Int8QuantizedTrainingLinearWeight.from_float(tensor))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_quantized_weight_steps(dtype, precision):
    weight = quantized(torch.ones(2, 3, dtype=dtype))
    optimizer = pyrift.torch.SGD([weight], 0.25, momentum=0.5, state_precision=precision)
    for expected in (0.75, 0.375):
        optimizer.zero_grad()
        nn.functional.linear(torch.ones(1, 3, dtype=dtype), weight).sum().backward()
        optimizer.step()
        assert weight.dequantize().flatten().tolist() == pytest.approx([expected] * 6, abs=0.01)
        optimizer.load_state_dict(optimizer.state_dict())
    before = weight.int_data.clone(), weight.scale.clone()
    weight.grad[0, 0] = math.nan
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert_same((weight.int_data, weight.scale), before)


def test_a_subclass_that_takes_no_copy_is_refused_before_anything_is_written(monkeypatch):
    weight, plain = quantized(torch.ones(2, 3)), torch.ones(1)
    weight.grad, plain.grad = torch.ones(2, 3), torch.ones(1)
    monkeypatch.setattr(type(weight), "copy_", None)
    with pytest.raises(pyrift.InvalidArgumentError, match=r"Int8Quantized.*Guarded"):
        pyrift.torch.SGD([plain, weight], 1).step()
    assert plain.item() == 1


def test_the_tally_goes_to_a_parameters_gpu(monkeypatch):
    """With stand-ins for NCCL and the parameter, since this takes two GPUs."""
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: "cuda:nccl")
    monkeypatch.setattr(torch.distributed, "get_process_group_ranks", lambda _: [0, 1])
    group = SimpleNamespace(bound_device_id=torch.device("cuda:2"))
    on_gpu = SimpleNamespace(is_cuda=True, device=torch.device("cuda:1"))
    assert Ranks([torch.ones(1), on_gpu], group)._device_for(group) == on_gpu.device
    assert Ranks([torch.ones(1)], group)._device_for(group) == group.bound_device_id


def test_a_copy_has_the_keywords_and_a_pickle_names_nothing_private():
    optimizer = two_groups(spike_factor=None, model=nn.BatchNorm1d(1))
    optimizer.step()
    assert b"._" not in b" ".join(
        word for word in pickle.dumps(optimizer, 0).split() if b"pyrift" in word
    )
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        twin.validation = "none"  # which an on_nonfinite="skip" from the caller would refuse
        twin.step()
        assert (twin.spike_factor, twin.last_step.step) == (None, 2)
        assert twin.model is not optimizer.model
    assert_near(optimizer.param_groups[0]["params"][0], torch.tensor([-3.0]))
