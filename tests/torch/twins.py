"""Our optimizer beside its oracle: torch's plain loop, in float64 on the CPU."""

import copy
import io

import torch

import pyrift.torch

RULES = [
    ("Adam", {"lr": 0.05}),
    ("Adam", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"lr": 0.05, "weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("AdamW", {"lr": 0.05, "betas": (0.8, 0.95), "weight_decay": 0.2}),
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("RMSprop", {"alpha": 0.9, "eps": 1e-3}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr": 0.05}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.3}),
]
SHAPES = [(5, 3), (), (0, 2), (2, 3, 4, 5), (70,)]


def randn(shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def widened(tensor):
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to_dense().to("cpu", wide, copy=True).resolve_conj().contiguous()


def assert_near(ours, theirs):
    torch.testing.assert_close(widened(ours), widened(theirs), rtol=2e-5, atol=2e-6)


def snapshot(optimizer):
    values = [p.detach() for group in optimizer.param_groups for p in group["params"]]
    return copy.deepcopy({"values": values, "state": optimizer.state_dict()["state"]})


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def reversed_axes(tensor):
    order = tuple(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


class Twins:
    def __init__(self, place, name="AdamW", options=None, values=None, group=list, **extras):
        if values is None:
            values = [randn(shape, seed).to(place) for seed, shape in enumerate(SHAPES)]
        self.own = [torch.nn.Parameter(value) for value in values]
        self.other = [torch.nn.Parameter(widened(value)) for value in values]
        options = {"lr": 0.05} if options is None else options
        self.ours = getattr(pyrift.torch, name)(group(self.own), **options, **extras)
        self.theirs = getattr(torch.optim, name)(group(self.other), **options, foreach=False)
        self.seed = 100

    @property
    def sides(self):
        return (self.ours, self.own), (self.theirs, self.other)

    def fill(self, absent=(), shape_gradient=lambda gradient: gradient):
        for index, (own, other) in enumerate(zip(self.own, self.other, strict=True)):
            self.seed += 1
            own.grad = other.grad = None
            if index not in absent:
                own.grad = shape_gradient(randn(own.shape, self.seed, own.dtype).to(own.device))
                other.grad = widened(own.grad)

    def step(self):
        """Steps both with the gradients that they have, and compares all that they hold."""
        if self.ours.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.other, self.ours.max_grad_norm)
        self.ours.step()
        self.theirs.step()
        self.compare()

    def compare(self):
        for own, other in zip(self.own, self.other, strict=True):
            assert_near(own, other)
            ours, theirs = self.ours.state.get(own, {}), self.theirs.state.get(other, {})
            assert ours.keys() == theirs.keys()
            for key in ours:
                assert_near(ours[key], theirs[key])

    def train(self, steps=3, **how):
        for _ in range(steps):
            self.fill(**how)
            self.step()
        return self
