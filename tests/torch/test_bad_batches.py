"""Spikes, the model's buffers, and what the drop-in says of a bad batch."""

import copy
import gc
import math
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

import pyrift
import pyrift.torch
from pyrift.torch._optimizer import buffers
from tests.torch.twins import RULES, Twins, assert_same, randn, snapshot, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:(skipped a step|scaled down a spike)")


def scaled(factor):
    return {"shape_gradient": lambda gradient: gradient * factor}


@pytest.mark.parametrize(("name", "options"), [RULES[3], RULES[4], RULES[8]])
@pytest.mark.parametrize("factor", [1e3, 1e30])
def test_a_spike_is_scaled_to_the_recent_norms(place, name, options, factor):
    twins, reference = Twins(place, name, options), 0
    for _ in range(20):
        reference = max(0.999 * reference, twins.train(1).ours.last_step.gradient_norm)
    twins.fill(**scaled(factor))
    torch.nn.utils.clip_grad_norm_(twins.other, reference)
    with pytest.warns(RuntimeWarning, match=r"spike \(1 so far\) at step 21.*\[0\]\[3\]") as caught:
        twins.step()
    assert caught[0].filename.endswith("twins.py")
    stats = twins.ours.last_step
    assert stats.gradient_norm * stats.clip_scale == pytest.approx(reference)
    assert (twins.train().ours.spike_count, twins.ours.skipped_step_count) == (1, 0)


@pytest.mark.parametrize("extras", [{"spike_factor": None}, {"max_grad_norm": 1e9}])
def test_the_guard_can_be_off(extras):
    twins = Twins("cpu", **extras).train(21).train(1, **scaled(1e3))
    assert (twins.ours.spike_count, twins.ours.last_step.clip_scale) == (0, 1)


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5}])
def test_a_first_gradient_is_no_spike_but_a_returning_one_can_be(options):
    twins = Twins("cpu", "SGD", {"lr": 1e-3, **options}).train(21, absent=[3])
    twins.train(1, **scaled(100)).train(25, absent=[3])
    assert twins.ours.spike_count == 0
    twins.ours.validation = "full"  # binds anew while the parameter is idle
    twins.train(1, absent=[3]).fill(**scaled(1e5))
    twins.ours.step()
    assert twins.ours.spike_count == 1


def resumed(optimizer):
    twin = copy.deepcopy(optimizer)
    fresh = type(twin)(twin.param_groups[0]["params"])
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    return fresh


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize("again", [resumed, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_the_guard_resumes_exactly(name, again):
    def train(optimizer, plan):
        for factor, absent in plan:
            for index, each in enumerate(optimizer.param_groups[0]["params"]):
                each.grad = None if index in absent else torch.full((2,), factor)
            optimizer.step()
        counts = optimizer.spike_count, optimizer.skipped_step_count, optimizer.last_step
        return snapshot(optimizer), counts

    optimizer = getattr(pyrift.torch, name)([torch.zeros(2) for _ in range(3)])
    train(optimizer, [(1.0, [2])] * 21 + [(1e5, [1, 2]), (math.nan, [1, 2])])
    twin, rest = again(optimizer), [(1e5, [1, 2]), (1e5, [2]), (1e5, [])]
    ours, theirs = train(twin, rest), train(optimizer, rest)
    assert_same(ours[0], theirs[0])
    assert ours[1] == theirs[1] and ours[1][:2] == (3, 1)


def test_without_its_key_the_guard_starts_afresh_and_a_bad_key_is_refused():
    twins = Twins("cpu").train(21)
    saved, before = twins.ours.state_dict(), snapshot(twins.ours)
    twins.theirs.load_state_dict(copy.deepcopy(saved))
    with pytest.raises(pyrift.InvalidArgumentError, match="reference is -1"):
        twins.ours.load_state_dict(saved | {"guard": saved["guard"] | {"reference": -1}})
    assert_same(snapshot(twins.ours), before)
    twins.ours.load_state_dict(twins.theirs.state_dict())
    assert twins.train(1, **scaled(100)).ours.spike_count == 0


def test_a_dead_run_ends():
    weight = torch.zeros(1)
    optimizer = pyrift.torch.SGD([weight])
    for gradient in [math.nan] * 50 + [1] + [math.nan] * 50:
        weight.grad = torch.tensor([gradient], dtype=torch.float32)
        optimizer.param_groups[0]["maximize"] ^= True  # binds anew, which must not lose the count
        optimizer.step()
    with pytest.raises(pyrift.NonFiniteError, match="max_consecutive_skips is 50"):
        optimizer.step()
    optimizer.max_consecutive_skips = None
    optimizer.step()
    assert optimizer.skipped_step_count == 101


@pytest.mark.parametrize("clips_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_message_names_where_the_nan_was_born(clips_first, dtype):
    """The groups are in another order than the model's, and go to two handles."""
    model = nn.Sequential(*(nn.Linear(2, 2, dtype=dtype) for _ in range(5)))
    weights, biases = ([getattr(layer, kind) for layer in model] for kind in ("weight", "bias"))
    groups = [{"params": biases[::-1], "decoupled_weight_decay": True}, {"params": weights}]
    optimizer = pyrift.torch.Adam(groups, model=model)
    hidden = model[:3](torch.ones(1, 2, dtype=dtype))
    hidden.register_hook(lambda gradient: gradient * math.nan)
    model[3:](hidden).sum().backward()
    if clips_first:
        assert pyrift.torch.clip_grad_norm_(model.parameters(), 1).isnan()
    words = r"step 1: .*6 of 10 gradients .* good ones end at '3.weight' .* begin at '2.bias'"
    with pytest.warns(RuntimeWarning, match=words):
        optimizer.step()
    optimizer.on_nonfinite = "raise"
    with pytest.raises(pyrift.NonFiniteError, match=words):
        optimizer.step()
    norms = optimizer.gradient_norms()
    assert list(norms) == [name for name, _ in model.named_parameters()]
    assert math.isnan(norms["2.bias"]) and norms["4.bias"] == pytest.approx(2**0.5)


def test_clipping_goes_on_when_only_torchs_norm_overflows():
    weight = torch.zeros(2, dtype=torch.bfloat16)
    weight.grad = torch.tensor([3e30, 4e30], dtype=torch.bfloat16)
    assert pyrift.torch.clip_grad_norm_(weight, 1).item() == pytest.approx(5e30, rel=0.01)
    assert weight.grad.tolist() == pytest.approx([0.6, 0.8], rel=0.01)


class Odd(nn.Module):
    """Buffers as modules keep them: constant, replaced, and written behind torch's back."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.full((200, 200), -math.inf).triu())
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("codes", torch.zeros(10_000, 4))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        self.codes.data.lerp_(x.detach()[:1], 0.1)
        return x


class Run:
    def __init__(self, place="cpu", dtype=torch.float32, **extras):
        torch.manual_seed(0)
        layers = nn.Linear(3, 4), nn.BatchNorm1d(4), Odd(), nn.Linear(4, 1)
        self.model, self.place, self.dtype = nn.Sequential(*layers).to(place, dtype), place, dtype
        self.optimizer = pyrift.torch.AdamW(self.model.parameters(), model=self.model, **extras)
        self.seed = 0

    def loss(self, of_input=1):
        self.seed += 1
        self.model.zero_grad()
        return (
            self.model(randn((8, 3), self.seed).to(self.place, self.dtype) * of_input)
            .square()
            .mean()
        )

    def step(self, count=1, of_input=1, of_loss=1):
        for _ in range(count):
            (self.loss(of_input) * of_loss).backward()
            self.optimizer.step()
        return self

    def buffers(self):
        return {name: buffer.clone() for name, buffer in self.model.named_buffers()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("steps", "bad"),
    [(0, {"of_input": math.nan}), (3, {"of_input": math.inf}), (21, {"of_loss": 1e6})],
)
def test_buffers_are_put_back(place, dtype, steps, bad):
    run = Run(place, dtype).step(steps)
    for _ in range(2):
        before = run.buffers()
        assert_same(run.step(**bad).buffers(), before)
        after = run.step().buffers()
        assert [name for name in before if torch.equal(before[name], after[name])] == ["2.mask"]


def test_buffers_are_put_back_when_the_step_raises():
    run = Run(on_nonfinite="raise").step(2)
    before = run.buffers()
    with pytest.raises(pyrift.NonFiniteError):
        run.step(of_input=math.nan)
    assert_same(run.buffers(), before)


@pytest.mark.parametrize("factor", [1e3, 1e10])
def test_a_huge_input_that_only_the_buffers_show(factor):
    run = Run().step(25)
    before = run.buffers()
    with pytest.warns(RuntimeWarning, match="running statistics had jumped"):
        assert_same(run.step(of_input=factor).buffers(), before)
    assert run.optimizer.spike_count == 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run.step(70, of_input=factor)  # a lasting change gets through
    assert run.model[1].running_var.max() > factor**2 / 100


def test_buffers_are_put_back_when_a_scaler_skips():
    run, plain, scaler = Run(), Run(), torch.amp.GradScaler("cpu")
    for factor in (1, math.inf, 1):
        scaler.scale(run.loss(factor)).backward()
        scaler.step(run.optimizer)
        scaler.update()
        plain.step(of_input=factor)
        assert_same(run.model.state_dict(), plain.model.state_dict())
    assert_same(run.model[0].weight.grad, plain.model[0].weight.grad)


@pytest.mark.parametrize("steps", [0, 2])
def test_loaded_buffers_are_the_ones_put_back(steps):
    run, other = Run().step(steps), Run().step(5)
    run.model[1].load_state_dict(other.model[1].state_dict())
    run.model[2].load_state_dict(other.model[2].state_dict(), assign=True)
    expected = other.buffers()
    assert_same(run.step(of_input=math.nan).buffers(), expected)
    expected = run.step().buffers()
    assert_same(run.step(of_input=math.nan).buffers(), expected)


def test_a_large_constant_buffer_is_not_copied_at_each_step(monkeypatch):
    run, sizes, copy_each = Run().step(2), [], buffers.copy_each

    def counted(targets, sources):
        sizes.extend(source.numel() for source in sources)
        copy_each(targets, sources)

    monkeypatch.setattr(buffers, "copy_each", counted)
    run.step()
    assert sorted(sizes) == [1, 4, 4, 4, 40_000]  # the codes, but not the mask as well


def test_the_model_does_not_hold_on_to_pyrift():
    run = Run().step()
    assert b"pyrift.torch" not in pickle.dumps(run.model)
    copy.deepcopy(run.model).load_state_dict(run.model.state_dict())
    optimizer = weakref.ref(run.optimizer)
    gc.disable()
    try:
        del run.optimizer
        assert optimizer() is None
    finally:
        gc.enable()
    assert b"pyrift" not in pickle.dumps(run.model)


def plain_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def train(model, optimizer, *factors, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for seed, factor in enumerate(factors):
        model.zero_grad()
        inputs = randn((8, 3), seed).to(next(model.parameters()).dtype) * factor
        scaler.scale(model(inputs).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["table", "running_mean"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(1).expand(4, 8),
        lambda: torch.ones(20_000).to(torch.float8_e4m3fn),
        lambda: torch.ones(20_000, dtype=torch.uint16),
        lambda: torch.ones(20_000, dtype=torch.complex128),
        lambda: torch.ones(20_000, requires_grad=True),
        lambda: torch.quantize_per_tensor(torch.ones(20_000), 1.0, 0, torch.qint8),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    ],
)
def test_odd_constant_buffers_are_not_written(name, make):
    model, buffer = plain_model(), make()
    model.register_buffer(name, buffer)
    version = buffer._version
    train(model, pyrift.torch.SGD(model.parameters(), model=model), 1, math.nan, 1)
    assert getattr(model, name) is buffer and buffer._version == version
    assert model[1].running_var.isfinite().all()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="later versions of torch lack it")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_models_loaded_buffers_are_the_ones_put_back():
    model, other = torch.jit.script(plain_model()), plain_model()
    optimizer = pyrift.torch.SGD(model.parameters(), model=model)
    other[1].running_mean += 5
    model.load_state_dict(other.state_dict())
    train(model, optimizer, math.nan)
    assert_same(dict(model.state_dict()), dict(other.state_dict()))


@pytest.mark.parametrize("earlier", [[], [1]])
def test_buffers_that_come_later_are_put_back(earlier):
    model = plain_model()
    optimizer = pyrift.torch.SGD(model.parameters(), model=model)
    model[1] = nn.BatchNorm1d(4, affine=False)
    train(model, optimizer, *earlier)
    before = copy.deepcopy(model.state_dict())
    train(model, optimizer, math.nan)
    assert_same(model.state_dict(), before)


def test_converted_buffers_are_put_back_in_inference_mode():
    model = plain_model()
    optimizer = pyrift.torch.SGD(model.parameters(), model=model)
    model.double()(torch.full((8, 3), math.nan).double()).sum().backward()
    with torch.inference_mode():
        optimizer.step()
    assert_same(model.state_dict(), plain_model().double().state_dict())
    train(model, optimizer, 1)


@pytest.mark.parametrize("size", [2, 20_000])
@pytest.mark.parametrize("has_scaler", [False, True])
def test_a_skip_spares_the_callers_new_mask(size, has_scaler):
    model = plain_model()
    model.register_buffer("mask", torch.ones(size))
    optimizer = pyrift.torch.SGD(model.parameters(), model=model)
    scaler = torch.amp.GradScaler("cpu", enabled=has_scaler)
    if not has_scaler:
        train(model, optimizer, 1)
    model.mask.zero_()
    train(model, optimizer, math.nan, math.nan, scaler=scaler)
    assert not model.mask.any()
    model.mask.fill_(math.nan)
    train(model, optimizer, math.nan, scaler=scaler)
    assert not model.mask.any()


@pytest.mark.parametrize("has_model", [False, True])
def test_a_dead_run_ends_under_a_scaler(has_model):
    model, scaler = plain_model(), torch.amp.GradScaler("cpu")
    optimizer = pyrift.torch.SGD(model.parameters(), model=model if has_model else None)
    train(model, optimizer, *[math.nan] * 10, 1, *[math.nan] * 50, scaler=scaler)
    with pytest.raises(pyrift.NonFiniteError, match=r"max_consecutive_skips is 50.*not finite"):
        train(model, optimizer, math.nan, scaler=scaler)
    optimizer.max_consecutive_skips, scaler = None, torch.amp.GradScaler("cpu", 1e-44)
    train(model, optimizer, *[math.nan] * 9, scaler=scaler)
    assert (scaler.get_scale(), optimizer.last_step.step) == (0, 1)


def test_a_scaler_may_come_down_from_any_scale():
    model, scaler = plain_model(), torch.amp.GradScaler("cpu", 2.0**100)
    optimizer = pyrift.torch.SGD(model.parameters(), max_consecutive_skips=2)
    train(model, optimizer, *[math.nan] * 5, 1, scaler=scaler)
    assert (scaler.get_scale(), optimizer.last_step.step) == (2.0**95, 1)
