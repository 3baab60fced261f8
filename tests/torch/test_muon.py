"""The drop-in's Muon against torch's, and against the same loop in float64."""

import copy
import inspect
import pickle
import platform

import pytest
import torch
import torch.distributed as dist

import pyrift
from pyrift.torch import Muon
from tests.support.programs import LOOPBACK, python
from tests.torch.muons import Oracle, failing_products, gradients_for
from tests.torch.twins import (
    assert_near,
    assert_same,
    randn,
    reversed_axes,
    snapshot,
    through_a_file,
    with_gaps,
)

MATRICES = [(24, 70), (70, 24), (24, 70), (16, 16), (1, 9), (9, 1), (8, 200)]
KERNELS = [(12, 3, 4, 5), (40, 2, 3)]
OPTIONS = [
    {},
    {"lr": 0.05, "weight_decay": 0.3, "momentum": 0.6, "adjust_lr_fn": "match_rms_adamw"},
    {"lr": 0.05, "nesterov": False, "adjust_lr_fn": "original", "max_grad_norm": 1},
    {"lr": 0.05, "momentum": 0, "ns_coefficients": (1.875, -1.25, 0.375), "ns_steps": 7},
    {"lr": torch.tensor(0.25, dtype=torch.float64), "eps": 1e3, "ns_steps": 1},
]


def values_of(shapes, place="cpu", dtype=torch.float32):
    return [randn(shape, seed).to(place, dtype) for seed, shape in enumerate(shapes)]


def step(optimizer, values, number, absent=(), form=lambda gradient: gradient):
    gradients = [None if n in absent else g for n, g in enumerate(gradients_for(values, number))]
    for value, gradient in zip(values, gradients, strict=True):
        value.grad = None if gradient is None else form(gradient.clone())
    optimizer.step()
    return gradients


def follow_oracle(values, steps=3, **options):
    ours, oracle = Muon(values, **options), Oracle(values, **options)
    for number in range(steps):
        norm = oracle.step(step(ours, values, number, absent=[1] if number == 1 else []))
        assert ours.last_step.gradient_norm == pytest.approx(norm, rel=1e-5)
    oracle.check(values)
    for index, value in enumerate(values):
        assert list(ours.state[value]) == ["momentum_buffer"]
        assert_near(ours.state[value]["momentum_buffer"], oracle.momentum_of(index))


def test_the_signature_and_the_defaults_are_torchs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(each).parameters.values()]
        for each in (Muon, torch.optim.Muon)
    )
    assert ours[: len(theirs)] == theirs
    values = values_of([(2, 3)])
    assert isinstance(Muon(values), torch.optim.Muon)
    assert Muon(values).defaults == torch.optim.Muon(values).defaults | {"stacked": False}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", OPTIONS)
def test_it_follows_the_oracle(place, options, dtype):
    follow_oracle(values_of(MATRICES + KERNELS, place, dtype), **options)


@pytest.mark.parametrize("adjustment", [None, "match_rms_adamw"])
def test_a_stack_is_stepped_as_its_matrices(place, adjustment):
    values = values_of([(3, 20, 6), (2, 2, 5, 9), (1, 4, 4)], place, torch.float64)
    follow_oracle(values, lr=0.05, stacked=True, adjust_lr_fn=adjustment)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def rows_in_the_middle(tensor):
    return tensor.movedim(0, 1).contiguous().movedim(1, 0)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("form", [reversed_axes, with_gaps, channels_last, rows_in_the_middle])
def test_any_layout_gives_the_same(place, form, stacked):
    shapes = KERNELS if stacked else MATRICES + KERNELS
    values = list(map(form, values_of(shapes, place, torch.float64)))
    follow_oracle(values, lr=0.05, stacked=stacked)


def test_an_empty_matrix_and_a_step_without_gradients_change_nothing():
    values = values_of([(0, 4), (4, 0), (3, 3)])
    optimizer, before = Muon(values), values[2].clone()
    optimizer.step()
    step(optimizer, values, 0, absent=[2])
    assert_same(values[2], before)


def test_polar_express_comes_nearer_to_an_orthogonal_matrix(place):
    def distance(**options):
        (value,) = values = [torch.zeros(32, 96, device=place)]
        step(Muon(values, lr=1, **options), values, 0)
        return (torch.linalg.svdvals(value) - 1).abs().max()

    assert distance(ns_coefficients="polar_express", ns_steps=8) < 0.02 < 0.2 < distance(ns_steps=8)


def test_the_coefficients_may_be_an_array():
    values, twins = (values_of([(3, 5)]) for _ in "ab")
    step(Muon(values, ns_coefficients=torch.tensor([1.5, -0.5, 0])), values, 0)
    step(Muon(twins, ns_coefficients=(1.5, -0.5, 0)), twins, 0)
    assert_same(values, twins)


def test_groups_differ_and_change_between_steps(place):
    values = values_of([(6, 20), (6, 20)], place, torch.float64)
    own = [{"ns_steps": 3, "lr": 0.1}, {"adjust_lr_fn": "match_rms_adamw", "lr": 0.2}]
    ours = Muon([{"params": [value], **each} for value, each in zip(values, own, strict=True)])
    oracles = [Oracle([value], **each) for value, each in zip(values, own, strict=True)]
    changes = [{}, {"lr": 0.3}, {"ns_steps": 2}, {"ns_coefficients": [1.5, -0.5, 0]}, {"eps": 50}]
    changes += [{"adjust_lr_fn": "match_rms_adamw"}, {"momentum": 0.5}, {"nesterov": False}]
    for number, change in enumerate(changes):
        for optimizer in (ours, oracles[0].optimizer):
            optimizer.param_groups[0].update(change)
        for oracle, gradient in zip(oracles, step(ours, values, number), strict=True):
            oracle.step([gradient])
    for oracle, value in zip(oracles, values, strict=True):
        oracle.check([value])


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_values_keep_updates_too_small_for_them(place, dtype, precision):
    """Without Nesterov, torch's normalises a bfloat16 momentum in place."""
    values = [torch.ones(16, 64, dtype=dtype, device=place)]
    options = {"lr": 1e-3, "weight_decay": 0.5, "nesterov": False}
    ours, oracle = Muon(values, **options, state_precision=precision), Oracle(values, **options)
    for number in range(40):
        oracle.step(step(ours, values, number))
    (right,) = oracle.values
    assert (right - 1).abs().mean() > 0.015
    torch.testing.assert_close(values[0].cpu().double(), right, rtol=0, atol=2**-8)


def test_state_goes_to_and_from_torchs(place):
    values = values_of(MATRICES, place)
    oracle, saved = Oracle(values, lr=0.05, momentum=0.8), None
    for number, kind in enumerate([torch.optim.Muon, Muon] * 2):
        optimizer = kind(values) if saved else kind(values, lr=0.05, momentum=0.8)
        if saved:
            optimizer.load_state_dict(saved)
        oracle.step(step(optimizer, values, number))
        saved = through_a_file(optimizer.state_dict())
    oracle.check(values)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_pickle_resumes_bit_for_bit(place, precision):
    values = values_of(MATRICES, place, torch.bfloat16)
    optimizer = Muon(values, 0.05, ns_coefficients="polar_express", state_precision=precision)
    step(optimizer, values, 0)
    twins = [pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer)]
    for each in (optimizer, *twins):
        step(each, each.param_groups[0]["params"], 1)
    for twin in twins:
        assert_same(snapshot(twin), snapshot(optimizer))


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, torch.OutOfMemoryError])
@pytest.mark.parametrize("calls", [0, 20])
def test_a_failure_inside_a_product_changes_nothing(place, error, calls):
    values, twins = (values_of(MATRICES, place) for _ in "ab")
    optimizer, unharmed = Muon(values), Muon(twins)
    step(optimizer, values, 0)
    before = snapshot(optimizer)
    with failing_products(error, after=calls), pytest.raises(error):
        step(optimizer, values, 1)
    assert_same(snapshot(optimizer), before)
    step(optimizer, values, 1)
    for number in range(2):
        step(unharmed, twins, number)
    assert_same(snapshot(optimizer), snapshot(unharmed))


def test_the_exchange_of_one_rank_with_itself_changes_no_bit(place, monkeypatch):
    """The ranks' own tests have no GPU."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    values, twins = (values_of(MATRICES + KERNELS, place) for _ in "ab")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        optimizers = Muon(values, 0.05, shard_group=dist.group.WORLD), Muon(twins, 0.05)
        for number in range(3):
            for optimizer, own in zip(optimizers, (values, twins), strict=True):
                step(optimizer, own, number)
    finally:
        dist.destroy_process_group()
    assert_same(values, twins)


def test_a_bad_gradient_and_a_diverging_iteration_are_skipped(place):
    values = values_of(MATRICES, place)
    optimizer = Muon(values)
    step(optimizer, values, 0)
    before = snapshot(optimizer)
    values[3].grad[2, 2] = torch.inf
    with pytest.warns(RuntimeWarning, match=r"param_groups\[0\]\[3\]"):
        optimizer.step()
    optimizer.param_groups[0]["ns_coefficients"] = 1e4, 1e4, 1e4
    with pytest.warns(RuntimeWarning, match="skipped"):
        step(optimizer, values, 1)
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_torchs_modes_do_not_reach_the_products(mode):
    values, twins = (values_of(MATRICES) for _ in "ab")
    optimizer, plain = Muon(values), Muon(twins)
    step(plain, twins, 0)
    for value, twin in zip(values, twins, strict=True):
        value.grad = twin.grad
    with mode():
        optimizer.step()
    step(plain, twins, 1)
    step(optimizer, values, 1)
    assert_same(values, twins)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": -0.1},
        {"ns_steps": 100},
        {"ns_steps": 2.5},
        {"ns_coefficients": (1, 2)},
        {"ns_coefficients": "fast"},
        {"ns_coefficients": (1, 2, float("nan"))},
        {"adjust_lr_fn": "other"},
        {"eps": 0},
    ],
    ids=str,
)
def test_bad_options_are_refused_under_torchs_names(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Muon([{"params": [torch.ones(2, 2)], **options}])


def test_torchs_own_checks_hold():
    with pytest.raises(ValueError, match="Learning rate should be >= 0"):
        Muon([torch.ones(2, 2)], lr=-1)


def test_what_is_no_real_dense_matrix_is_refused():
    with pytest.raises(pyrift.InvalidArgumentError, match=r"'bias' has shape \(3,\)"):
        Muon(torch.nn.Linear(2, 3).named_parameters())
    optimizer, vector = Muon([torch.ones(2, 2)]), torch.ones(3)
    optimizer.add_param_group({"params": [vector]})
    vector.grad = torch.ones(3)
    with pytest.raises(pyrift.InvalidArgumentError, match=r"param_groups\[1\]\[0\]"):
        optimizer.step()
    for value, gradient, kind in [
        (torch.eye(2) * 1j, torch.eye(2) * 1j, "complex"),
        (torch.eye(2), torch.eye(2).to_sparse(), "sparse"),
    ]:
        value.grad = gradient
        with pytest.raises(RuntimeError, match=f"does not support {kind}"):
            Muon([value]).step()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_without_quick_bfloat16_the_products_are_float32():
    script = """
        import torch, pyrift.torch
        from unittest import mock
        from pyrift._optimizer import multiplier
        value = torch.ones(4, 4)
        value.grad = torch.eye(4)
        with mock.patch.object(multiplier, "_multiply", wraps=multiplier._multiply) as spy:
            pyrift.torch.Muon([value]).step()
        print({call.args[1].dtype for call in spy.call_args_list})
    """
    assert python("-c", script, ONEDNN_MAX_CPU_ISA="AVX2").strip() == "{torch.float32}"
