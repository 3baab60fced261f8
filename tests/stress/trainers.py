"""A small run through each Python interface, behind the same few methods."""

from functools import partial

import numpy as np
import torch
from ml_dtypes import bfloat16

import pyrift
import pyrift.torch
from pyrift.torch.functional import linear_cross_entropy
from tests.support.model import bits


class Core:
    """One gradient is in another layout than its value, so the step works on a copy of it."""

    rule, dtype = pyrift.Adam, np.float32

    def __init__(self, length=3, **options):
        self.parameters = {
            "plain": pyrift.Parameter(np.ones((length, 1), self.dtype)),
            "converted": pyrift.Parameter(np.ones((2, 3)), np.zeros((2, 3), order="F")),
        }
        self.optimizer = self.rule(self.parameters, **options)

    def fill(self, number=1.0):
        for parameter in self.parameters.values():
            parameter.gradient[...] = number

    def step(self):
        self.optimizer.step()

    def counts(self):
        return self.optimizer.step_count, self.optimizer.skipped_step_count

    def save(self):
        return self.optimizer.state()

    def load(self, state):
        self.optimizer.load_state(state)

    def state(self):
        return bits(self.optimizer.state())

    def snapshot(self):
        arrays = [{"value": p.value, "gradient": p.gradient} for p in self.parameters.values()]
        return list(map(bits, arrays)), self.state(), self.counts()


class CoreMuon(Core):
    """The step calls back into Python for its products."""

    rule = staticmethod(partial(pyrift.Muon, iterations=1))


class CoreSparse(Core):
    rule = pyrift.Adagrad

    def step(self):
        plain, converted = (parameter.gradient for parameter in self.parameters.values())
        rows = np.arange(0, len(plain), 3).repeat(2)
        self.optimizer.step([pyrift.SparseRows(rows, plain[rows]), converted])


class CoreCapturable(Core):
    rule = staticmethod(partial(pyrift.Lion, capturable=True, on_nonfinite="skip"))


class Evaluating:
    """Has a remainder, an average and modes."""

    def change_modes(self):
        self.optimizer.eval()
        self.optimizer.train()

    def visit_average(self):
        with self.optimizer.averaged_parameters():
            self.optimizer.full_values()


class CoreAveraged(Evaluating, Core):
    rule, dtype = staticmethod(partial(pyrift.AdamWScheduleFree, ema_decay=0.5)), bfloat16


def bytes_of(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


class Torch:
    rule = pyrift.torch.AdamW

    def __init__(self, length=3, **options):
        self.parameters = list(map(torch.nn.Parameter, self.values(length)))
        self.optimizer = self.rule(self.groups(), **options)

    def values(self, length):
        return torch.ones(length), torch.ones(2)

    def groups(self):
        return self.parameters

    def fill(self, number=1.0):
        for parameter in self.parameters:
            parameter.grad = torch.full_like(parameter, number)

    def step(self):
        self.optimizer.step()

    def counts(self):
        last = self.optimizer.last_step
        return last.step if last else 0, self.optimizer.skipped_step_count

    def save(self):
        return self.optimizer.state_dict()

    def load(self, state):
        self.optimizer.load_state_dict(state)

    def state(self):
        entries = [self.optimizer.state.get(parameter, {}) for parameter in self.parameters]
        return [
            {key: (item.dtype, item.shape, bytes_of(item)) for key, item in entry.items()}
            for entry in entries
        ]

    def snapshot(self):
        return list(map(bytes_of, self.parameters)), self.state(), self.counts()


class TorchInPhases(Torch):
    """Two rules, and so two native optimizers, and a value with gaps that is stepped in a copy."""

    def groups(self):
        self.parameters[1] = torch.nn.Parameter(torch.ones(4)[::2])
        first, second = self.parameters
        return [{"params": [first]}, {"params": [second], "decoupled_weight_decay": False}]


class TorchMuon(Torch):
    """Two optimizers, one of which calls back into Python for its products."""

    def __init__(self, length=3, **options):
        self.parameters = [torch.nn.Parameter(torch.ones(shape)) for shape in ((1, length), (2,))]
        matrix, vector = self.parameters
        both = pyrift.torch.Muon([matrix], ns_steps=1), pyrift.torch.AdamW([vector])
        self.optimizer = pyrift.torch.Guarded(both, **options)


class TorchCapturable(Torch):
    rule = staticmethod(partial(pyrift.torch.AdamW, capturable=True, on_nonfinite="skip"))


class TorchAveraged(Evaluating, Torch):
    rule = staticmethod(partial(pyrift.torch.AdamWScheduleFree, ema_decay=0.5))

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.optimizer.train()

    def values(self, length):
        return torch.ones(length, dtype=torch.bfloat16), torch.ones(2)


class TorchSparse(Torch):
    rule = pyrift.torch.Adagrad

    def values(self, length):
        return torch.ones(length // 16 + 3, 16), torch.ones(2)

    def fill(self, number=1.0):
        table, vector = self.parameters
        rows = torch.arange(0, len(table), 3).repeat(1, 2)
        numbers = torch.full((rows.numel(), 16), float(number))
        table.grad = torch.sparse_coo_tensor(rows, numbers, table.shape, check_invariants=False)
        vector.grad = torch.full_like(vector, number)


class TorchLatecomers(Torch):
    """Each of the first steps brings another parameter its first gradient."""

    def values(self, length):
        return torch.ones(2), torch.ones(2), torch.ones(length)

    def fill(self, number=1.0):
        for parameter in self.parameters[: self.counts()[0] + 1]:
            parameter.grad = torch.full_like(parameter, number)


class TorchHead(Torch):
    """Adafactor, on the gradients of the fused head."""

    rule = pyrift.torch.Adafactor

    def values(self, length):
        return torch.ones(length, 2), torch.ones(length)

    def fill(self, number=1.0):
        weight, bias = self.parameters
        inputs, classes = torch.arange(8.0).view(4, 2), torch.arange(4) % 3
        loss = linear_cross_entropy(inputs, weight, classes, linear_bias=bias)
        weight.grad, bias.grad = torch.autograd.grad(number * loss, self.parameters)


PLAIN = [Core, Torch, TorchInPhases]
EVALUATING = [CoreAveraged, TorchAveraged]
# Each of these takes a path of its own through the step, which needs fewer repeats to be covered.
SPECIAL = [CoreMuon, CoreSparse, CoreCapturable, *EVALUATING]
SPECIAL += [TorchMuon, TorchSparse, TorchCapturable, TorchLatecomers, TorchHead]
TRAINERS = PLAIN + SPECIAL


def repeats(kind, count):
    return count if kind in PLAIN else count // 10


def trained(kind, steps, *arguments, **options):
    """After so many steps, and with the gradients for another."""
    trainer = kind(*arguments, **options)
    trainer.fill()
    for _ in range(steps):
        trainer.step()
        trainer.fill()
    return trainer
