"""pyrift.torch.Adafactor against torch's."""

import copy
import inspect
import pickle

import pytest
import torch

import pyrift
import pyrift.torch

SHAPES = [(40, 70), (6, 5, 3, 3), (8, 4, 1, 1), (2, 9, 3), (11,), ()]


def tensors(seed, dtype=torch.float32, device="cpu", scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return [(scale * torch.randn(s, generator=generator)).to(device, dtype) for s in SHAPES]


def parameters(dtype=torch.float32, device="cpu", layout=torch.clone):
    return [torch.nn.Parameter(layout(each)) for each in tensors(0, dtype, device)]


def listed(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def train(optimizer, steps, clip=None, scale=1.0):
    own = listed(optimizer)
    for step in steps:
        gradients = tensors(1 + step, own[0].dtype, own[0].device, scale)
        for parameter, gradient in zip(own, gradients, strict=True):
            parameter.grad = gradient
        if clip:
            torch.nn.utils.clip_grad_norm_(own, clip)
        optimizer.step()
    return optimizer


def assert_alike(ours, theirs, **tolerances):
    torch.testing.assert_close(listed(ours), listed(theirs), **tolerances)
    states = (each.state_dict()["state"] for each in (ours, theirs))
    torch.testing.assert_close(*states, **tolerances)


def test_the_signature_is_torchs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]
        for cls in (pyrift.torch.Adafactor, torch.optim.Adafactor)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("scale", [1, 1e-5])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.6, "weight_decay": 0.1, "maximize": True, "foreach": True},
        {"lr": torch.tensor(0.1), "beta2_decay": -0.5, "eps": (1e-3, 2), "d": 1.05},
        {"eps": (1e-30, 1e-3)},
    ],
    ids=lambda options: "-".join(options),
)
def test_values_and_state_are_torchs(place, dtype, scale, options):
    ours = pyrift.torch.Adafactor(parameters(dtype, place), max_grad_norm=20, **options)
    theirs = torch.optim.Adafactor(parameters(dtype, place), **options)
    train(ours, range(6), scale=scale), train(theirs, range(6), clip=20, scale=scale)
    torch.testing.assert_close(listed(ours), listed(theirs), rtol=1e-5, atol=1e-5)
    states = (each.state_dict()["state"] for each in (ours, theirs))
    torch.testing.assert_close(*states, rtol=2e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_values_follow_torchs_float32_run_with_their_own_epsilon(place, dtype):
    ours = pyrift.torch.Adafactor(parameters(dtype, place))
    wide = [torch.nn.Parameter(each.detach().float()) for each in listed(ours)]
    theirs = torch.optim.Adafactor(wide, eps=(torch.finfo(dtype).eps, 1e-3))
    for step in range(20):
        train(ours, [step], scale=0.02)
        for parameter, narrow in zip(wide, listed(ours), strict=True):
            parameter.grad = narrow.grad.float()
        theirs.step()
    rounded = [each.detach().float() for each in listed(ours)]
    torch.testing.assert_close(rounded, wide, rtol=torch.finfo(dtype).eps * 0.51, atol=1e-5)


def reversed_axes(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def channels_last(tensor):
    return tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def unaligned(tensor):
    memory = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    return memory.view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("layout", [reversed_axes, channels_last, with_gaps, unaligned])
def test_odd_layouts_give_the_result_of_clean_ones_and_share_their_state(layout):
    odd = train(pyrift.torch.Adafactor(parameters(layout=layout)), range(2))
    clean = train(pyrift.torch.Adafactor(parameters()), range(2))
    assert_alike(odd, clean, rtol=0, atol=0)
    saved = copy.deepcopy(odd.state_dict())
    odd.load_state_dict(clean.state_dict()), clean.load_state_dict(saved)
    assert_alike(train(odd, [2]), train(clean, [2]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.optim.Adafactor, pyrift.torch.Adafactor),
        (pyrift.torch.Adafactor, torch.optim.Adafactor),
    ],
)
def test_a_run_goes_on_in_the_other_class(first, second):
    begun = train(first(parameters(), lr=0.1), range(3))
    resumed = second(copy.deepcopy(listed(begun)))
    resumed.load_state_dict(copy.deepcopy(begun.state_dict()))
    assert_alike(train(resumed, range(3, 6)), train(begun, range(3, 6)))


@pytest.mark.parametrize("spills", [False, True])
def test_a_pickle_and_a_state_dict_resume_exactly(spills, tmp_path):
    options = {"ema_decay": 0.9, "state_spill": tmp_path if spills else None}
    whole = train(pyrift.torch.Adafactor(parameters(torch.bfloat16), **options), range(2))
    loaded = pyrift.torch.Adafactor(copy.deepcopy(listed(whole)), **options)
    loaded.load_state_dict(whole.state_dict())
    unpickled = pickle.loads(pickle.dumps(whole))
    train(whole, [2])
    assert_alike(train(loaded, [2]), whole, rtol=0, atol=0)
    assert_alike(train(unpickled, [2]), whole, rtol=0, atol=0)


def test_changes_to_groups_and_state_are_followed():
    pair = pyrift.torch.Adafactor(parameters()), torch.optim.Adafactor(parameters())
    for optimizer in pair:
        for step, eps in enumerate([(None, 1e-3), (2.0, 1e-3), (None, 3.0)]):
            optimizer.param_groups[0]["eps"] = eps
            train(optimizer, [step])
        optimizer.state[listed(optimizer)[0]]["row_var"][:20].mul_(100)
        train(optimizer, [3])
    assert_alike(*pair)


def test_a_bad_gradient_is_skipped():
    optimizer = train(pyrift.torch.Adafactor(parameters()), range(2))
    before = copy.deepcopy(optimizer)
    listed(optimizer)[1].grad[0, 0, 0, 0] = 1e30  # whose square no factor can hold
    with pytest.warns(RuntimeWarning, match="variance .* would overflow"):
        optimizer.step()
    assert optimizer.last_step.skipped
    assert_alike(optimizer, before, rtol=0, atol=0)


def test_a_factor_that_is_missing_or_misshapen_is_refused():
    optimizer = train(pyrift.torch.Adafactor(parameters()), [0])
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["col_var"] = torch.ones(40, 70)
    with pytest.raises(ValueError, match=r"col_var .* not \(1, 70\)"):
        optimizer.load_state_dict(saved)
    del saved["state"][0]["col_var"]
    with pytest.raises(ValueError, match="lacks 'col_var'"):
        optimizer.load_state_dict(saved)


def test_what_it_cannot_do_is_refused_by_name():
    with pytest.raises(pyrift.InvalidArgumentError, match="state_precision"):
        pyrift.torch.Adafactor(parameters(), state_precision="int8")
    with pytest.raises(RuntimeError, match="complex"):
        train(pyrift.torch.Adafactor(parameters(torch.complex64)), [0])
