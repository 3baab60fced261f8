"""The step against torch's, and what it does when it cannot be taken."""

import inspect
import math
import subprocess
import sys
import warnings

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import pyrift
import pyrift.torch
from tests.torch.twins import RULES, SHAPES, Twins, assert_near, assert_same, randn, snapshot

NAMES = ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad"]


def test_pyrift_alone_does_not_import_torch():
    code = "import sys, pyrift; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_drop_in_imports_none_of_torchs_slow_parts():
    slow = {"torch._dynamo", "torch.distributed.tensor", "torch.distributed.optim"}
    code = f"import sys, pyrift.torch; sys.exit(' '.join({slow} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_importing_the_drop_in_leaves_the_default_device_alone():
    code = (
        "import torch; torch.set_default_device('cuda'); import pyrift.torch; "
        "assert not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", NAMES)
def test_signatures_and_group_keys_are_torchs(name):
    ours, theirs = getattr(pyrift.torch, name), getattr(torch.optim, name)
    listed = [
        [(p.name, p.kind, p.default) for p in inspect.signature(each).parameters.values()]
        for each in (ours, theirs)
    ]
    assert listed[0][: len(listed[1])] == listed[1]
    added = {key: default for key, _, default in listed[0][len(listed[1]) :]}
    assert added.items() >= {("max_grad_norm", None), ("spike_factor", 20), ("model", None)}
    assert all(f"{key}=" in ours.__doc__ and key in repr(ours([torch.ones(1)])) for key in added)
    weights = [torch.ones(1)]
    assert ours(weights, max_grad_norm=1).state_dict() == theirs(weights).state_dict()


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize(("name", "options"), RULES)
def test_rules_match_torch_as_gradients_come_and_go(place, name, options, limit):
    twins = Twins(place, name, options, max_grad_norm=limit)
    for absent in [(0, 3), (0, 3), (3,), (), (), (1, 2, 4), range(5), ()]:
        twins.train(1, absent=absent)
    assert twins.ours.last_step.step == 8


@pytest.mark.parametrize("validation", ["full", "none"])
def test_other_validations_give_the_same_step(place, validation):
    twins = Twins(place, validation=validation).train()
    twins.ours.validation = "gradients"
    twins.own[1].grad.fill_(math.nan)
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        twins.ours.step()
    twins.ours.validation = validation
    twins.train()


@pytest.mark.parametrize(("name", "options"), RULES)
def test_float64_and_complex_values_mix_with_float32(place, name, options):
    types = torch.float64, torch.complex64, torch.float32, torch.complex128
    values = [randn((3, 4), seed, dtype).to(place) for seed, dtype in enumerate(types)]
    Twins(place, name, options, values, max_grad_norm=2).train()


def test_the_norm_is_global_and_gradients_stay_as_they_were(place):
    a, b = (torch.zeros(1, device=place, requires_grad=True) for _ in range(2))
    a.grad, b.grad = torch.full_like(a, 3), torch.full_like(b, 4)
    optimizer = pyrift.torch.SGD([{"params": [a]}, {"params": [b]}], lr=1, max_grad_norm=1)
    optimizer.step()
    assert optimizer.last_step == pytest.approx((1, 5, 0.2, False))
    assert [a.item(), b.item(), a.grad.item()] == pytest.approx([-0.6, -0.8, 3])
    optimizer.max_grad_norm = None
    optimizer.step()
    assert optimizer.last_step == (2, 5, 1, False)


def three_groups(parameters):
    return [
        {"params": parameters[:2], "lr": 0.0, "decoupled_weight_decay": True, "note": "mine"},
        {"params": []},
        {"params": parameters[2:], "lr": torch.tensor(0.125), "weight_decay": 0.3},
    ]


def test_groups_may_differ_in_everything_and_change(place):
    twins = Twins(place, "Adam", {"weight_decay": 0.1}, group=three_groups, max_grad_norm=1).train()
    for optimizer, _ in twins.sides:
        optimizer.param_groups[0].update(lr=0.1, betas=(0.5, 0.6), eps=1e-2)
        optimizer.param_groups[2]["lr"].mul_(0.5)
    twins.train()
    for optimizer, _ in twins.sides:
        optimizer.param_groups[2].update(maximize=True, decoupled_weight_decay=True)
    twins.train()


def test_a_slot_that_is_turned_on_late_starts_at_zero(place):
    twins = Twins(place).train()
    for state in twins.theirs.state.values():
        state["max_exp_avg_sq"] = torch.zeros_like(state["exp_avg"])
    for optimizer, _ in twins.sides:
        optimizer.param_groups[0]["amsgrad"] = True
    twins.train()


def test_momentum_may_start_and_stop(place):
    twins = Twins(place, "SGD").train()
    for momentum, dampening, nesterov in (0.9, 0.5, False), (0, 0, False), (0.5, 0, True):
        for optimizer, _ in twins.sides:
            optimizer.param_groups[0].update(
                momentum=momentum, dampening=dampening, nesterov=nesterov
            )
        twins.train()


@pytest.mark.parametrize(("name", "options"), [RULES[3], RULES[5], RULES[8]])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda each: lr_scheduler.OneCycleLR(each, 0.02, total_steps=10),
        lambda each: lr_scheduler.CosineAnnealingLR(each, 4),
        lambda each: lr_scheduler.LambdaLR(each, lambda step: step / 8),
    ],
)
@pytest.mark.filterwarnings("error")
def test_schedulers(name, options, schedule):
    twins = Twins("cpu", name, options)
    schedulers = schedule(twins.ours), schedule(twins.theirs)
    for _ in range(8):
        twins.train(1)
        for scheduler in schedulers:
            scheduler.step()


def test_parameters_may_be_added_and_swapped(place):
    twins = Twins(place, group=lambda parameters: parameters[:2]).train()
    for optimizer, parameters in twins.sides:
        optimizer.add_param_group({"params": parameters[2:], "lr": 0.01})
    twins.train()
    for optimizer, parameters in twins.sides:
        parameters[0] = torch.nn.Parameter(parameters[0].detach() * 2)
        optimizer.param_groups[0]["params"][0] = parameters[0]
    twins.train()


def test_a_closure_runs_first_with_gradients_on(place):
    weight = torch.ones(2, device=place, requires_grad=True)
    optimizer = pyrift.torch.SGD([weight], lr=0.25)

    def closure():
        loss = weight.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 2
    assert weight.tolist() == [0.5, 0.5]


def test_hooks_fire_once_and_the_profiler_sees_the_step():
    twins, calls = Twins("cpu").train(1), []
    registrations = [
        twins.ours.register_step_pre_hook,
        twins.ours.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ]
    for count, register in enumerate(registrations, 1):
        with register(lambda *_: calls.append(None)):
            twins.ours.step()
        assert len(calls) == count
    with torch.autograd.profiler.profile() as profile:
        twins.ours.step()
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.function_events]


def test_a_step_inside_compiled_code_runs_as_it_is():
    twins = Twins("cpu")
    twins.ours.step = torch.compile(twins.ours.step, backend="eager")
    twins.train()


def test_steps_may_be_taken_in_inference_mode(place):
    twins = Twins(place)
    for _ in range(2):
        twins.fill()
        with torch.inference_mode():
            twins.ours.step()
        twins.theirs.step()
    twins.train()


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_grad_scaler_unscales_and_skips(place, options):
    runs = []
    for make in (
        lambda each: pyrift.torch.AdamW(each, 0.1, **options),
        lambda each: torch.optim.AdamW(each, 0.1, foreach=False),
    ):
        weight = randn(9, 0).to(place).requires_grad_()
        optimizer, scaler = make([weight]), torch.amp.GradScaler(place, growth_interval=2)
        for factor in (1, math.inf, 2, 3, 4):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[weight]["step"] == 4
        runs.append((weight, optimizer.state[weight]["exp_avg_sq"]))
    for ours, theirs in zip(*runs, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_bad_step_changes_nothing(place, bad, earlier_steps):
    twins = Twins(place, "Adam", {}, group=three_groups).train(earlier_steps)
    before = snapshot(twins.ours)
    twins.fill()
    twins.own[4].grad[69] = bad
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(9):
            twins.ours.step()
    assert [str(each.message).split()[3] for each in caught] == ["(1", "(2", "(4", "(8"]
    assert {(each.category, each.filename) for each in caught} == {(RuntimeWarning, __file__)}
    assert twins.ours.skipped_step_count == 9
    assert twins.ours.last_step.skipped
    twins.ours.on_nonfinite = "raise"
    with pytest.raises(pyrift.NonFiniteError, match=r"element 69 .*param_groups\[2\]\[2\]"):
        twins.ours.step()
    assert_same(snapshot(twins.ours), before)
    assert twins.train().ours.last_step.step == earlier_steps + 3


@pytest.mark.filterwarnings("ignore:skipped a step")
def test_a_skipped_first_step_leaves_sgd_undampened(place):
    weight = torch.ones(1, device=place)
    optimizer = pyrift.torch.SGD([weight], 0.1, momentum=0.9, dampening=0.5)
    for gradient in (math.inf, 1):
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
    assert weight.item() == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"eps": 0}, "eps is 0"),
        ({"lr": math.inf}, "lr is inf"),
        ({"differentiable": True}, "differentiable"),
        ({"max_grad_norm": -1}, "max_grad_norm is -1"),
        ({"max_grad_norm": 1, "validation": "none"}, "max_grad_norm"),
        ({"spike_factor": 0}, "spike_factor is 0"),
        ({"max_consecutive_skips": 1.5}, "max_consecutive_skips"),
        ({"model": "resnet"}, "model is a str"),
        ({"on_nonfinite": "ignore"}, "on_nonfinite"),
        ({"on_nonfinite": "skip", "validation": "none"}, "on_nonfinite"),
        ({"state_precision": "int4"}, "state_precision"),
        ({"state_spill": 3}, "state_spill"),
        ({"state_spill": "host"}, "state_spill"),
        ({"state_spill": "no/such/directory"}, "state_spill .* No such file"),
    ],
)
def test_options_are_refused_by_name_at_any_time(options, words):
    with pytest.raises(pyrift.InvalidArgumentError, match=words):
        pyrift.torch.AdamW([torch.ones(1)], **options)
    twins = Twins("cpu").train()
    before, group = snapshot(twins.ours), twins.ours.param_groups[0]
    holder = group if options.keys() <= group.keys() else twins.ours._keywords
    kept = {key: holder[key] for key in options}
    holder.update(options)
    with pytest.raises(pyrift.InvalidArgumentError, match=words):
        twins.ours.step()
    assert_same(snapshot(twins.ours), before)
    holder.update(kept)
    twins.train()


def test_misplaced_keywords_are_refused():
    with pytest.raises(TypeError, match="max_norm"):
        pyrift.torch.SGD([torch.ones(1)], max_norm=1)
    with pytest.raises(pyrift.InvalidArgumentError, match="max_grad_norm covers all groups"):
        pyrift.torch.SGD([{"params": [torch.ones(1)], "max_grad_norm": 1}, {"params": []}])


@pytest.mark.gpu
def test_one_norm_and_verdict_cover_several_devices(gpu):
    places = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    values = [randn(shape, i).to(places[i % len(places)]) for i, shape in enumerate(SHAPES)]
    twins = Twins(gpu, values=values, max_grad_norm=1, on_nonfinite="raise").train()
    before = snapshot(twins.ours)
    twins.own[1].grad.fill_(math.nan)
    with pytest.raises(pyrift.NonFiniteError, match=r"param_groups\[0\]\[1\]"):
        twins.ours.step()
    assert_same(snapshot(twins.ours), before)


@pytest.mark.gpu
def test_the_step_runs_on_the_current_stream(gpu):
    weight = torch.zeros(1000, device=gpu)
    weight.grad = torch.zeros_like(weight)
    optimizer = pyrift.torch.SGD([weight], lr=1)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        weight.grad.fill_(2)
        optimizer.step()
        assert weight.eq(-2).all()


@pytest.mark.parametrize("norm_type", [2, 1])
@pytest.mark.parametrize("limit", [0.5, 1e3, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_clipping_matches_torch(place, dtype, limit, norm_type):
    results = []
    for clip in (pyrift.torch.clip_grad_norm_, torch.nn.utils.clip_grad_norm_):
        weights = [torch.zeros(shape, device=place, dtype=dtype) for shape in SHAPES]
        for seed, weight in enumerate(weights[:-1]):
            weight.grad = randn(weight.shape, seed).to(place, dtype)
        weights[3].grad = weights[3].grad.contiguous(memory_format=torch.channels_last)
        results.append([clip(iter(weights), limit, norm_type), *(w.grad for w in weights)])
    torch.testing.assert_close(*results, rtol=1e-5, atol=0)


def test_clipping_at_the_edges(place):
    weight = torch.zeros(2, device=place)
    assert pyrift.torch.clip_grad_norm_(weight, 1) == 0
    weight.grad = torch.tensor([3e19, 4e19], device=place)
    version = weight.grad._version
    assert pyrift.torch.clip_grad_norm_(weight, 1).item() == pytest.approx(5e19)
    assert weight.grad.tolist() == pytest.approx([0.6, 0.8])
    assert weight.grad._version > version
    weight.grad[0] = math.inf
    with pytest.raises(RuntimeError, match="non-finite"):
        pyrift.torch.clip_grad_norm_(weight, 1, error_if_nonfinite=True)
    assert pyrift.torch.clip_grad_norm_(weight, 1) == math.inf
