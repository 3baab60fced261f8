"""A small run through each Python interface, behind the same few methods."""

import numpy as np
import torch

import pyrift
import pyrift.torch
from tests.support.model import bits


class Core:
    """One gradient is in another layout than its value, so the step works on a copy of it."""

    def __init__(self, length=3, **options):
        self.parameters = {
            "plain": pyrift.Parameter(np.ones(length, np.float32)),
            "converted": pyrift.Parameter(np.ones((2, 3)), np.zeros((2, 3), order="F")),
        }
        self.optimizer = pyrift.Adam(self.parameters, **options)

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


class Torch:
    def __init__(self, length=3, **options):
        self.parameters = [torch.nn.Parameter(torch.ones(n)) for n in (length, 2)]
        self.optimizer = pyrift.torch.AdamW(self.groups(), **options)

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
        return [bits({key: item.numpy() for key, item in entry.items()}) for entry in entries]

    def snapshot(self):
        values = [parameter.numpy(force=True).tobytes() for parameter in self.parameters]
        return values, self.state(), self.counts()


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


TRAINERS = [Core, Torch, TorchInPhases]  # which can step in a forked child; torch's products hang


def trained(kind, steps, *arguments, **options):
    """After so many steps, and with the gradients for another."""
    trainer = kind(*arguments, **options)
    trainer.fill()
    for _ in range(steps):
        trainer.step()
        trainer.fill()
    return trainer
