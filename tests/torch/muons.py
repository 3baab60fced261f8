"""What the tests of Muon share. Its oracle is torch's own loop, kept from rounding to bfloat16."""

from unittest import mock

import torch

from pyrift._optimizer import multiplier
from pyrift.torch import muon_with_adamw
from tests.torch.twins import randn, widened


class Oracle:
    """Steps float64 copies of some values, as the matrices that they stand for."""

    def __init__(self, values, stacked=False, max_grad_norm=None, **options):
        self.values, self._stacked, self._limit = list(map(widened, values)), stacked, max_grad_norm
        self._start = list(map(widened, values))
        self._matrices = [self._matrices_of(value) for value in self.values]
        self.optimizer = torch.optim.Muon([m for own in self._matrices for m in own], **options)

    def _matrices_of(self, tensor):
        return list(tensor.flatten(0, -3)) if self._stacked else [tensor.flatten(1)]

    def step(self, gradients):
        """Returns the norm of the gradients, which may have None among them."""
        wide = [None if each is None else widened(each) for each in gradients]
        norm = torch.nn.utils.get_total_norm([each for each in wide if each is not None]).item()
        scale = min(1, self._limit / norm) if self._limit else 1
        for matrices, gradient in zip(self._matrices, wide, strict=True):
            parts = (
                [None] * len(matrices) if gradient is None else self._matrices_of(gradient * scale)
            )
            for matrix, part in zip(matrices, parts, strict=True):
                matrix.grad = part
        with in_float64():
            self.optimizer.step()
        return norm

    def momentum_of(self, index):
        buffers = [self.optimizer.state[each]["momentum_buffer"] for each in self._matrices[index]]
        return torch.stack(buffers).view_as(self.values[index])

    def errors_of(self, values):
        """Each as a share of the way that the value has come."""
        triples = zip(values, self.values, self._start, strict=True)
        return [
            ((widened(own) - right).norm() / (right - start).norm().clamp(min=1e-300)).item()
            for own, right, start in triples
        ]

    def check(self, values):
        """Directions are held in bfloat16, except those of float64 values."""
        for value, error in zip(values, self.errors_of(values), strict=True):
            assert error < (1e-10 if value.dtype is torch.float64 else 0.03), (value.shape, error)


def in_float64():
    return mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)


def failing_products(error, after=0):
    multiply, left = multiplier._multiply, iter(range(after))

    def failing(*arguments):
        if next(left, None) is None:
            raise error
        multiply(*arguments)

    return mock.patch.object(multiplier, "_multiply", failing)


def gradients_for(values, step):
    """Their size differs by step, so that clipping shows through Muon's normalisation."""
    return [
        (1 + step % 3) * randn(value.shape, 1000 * step + index + 500, value.dtype).to(value.device)
        for index, value in enumerate(values)
    ]


def given_to_muon(model, stacked=False, **options):
    optimizer = muon_with_adamw(model, **options)
    listed = [id(each) for group in optimizer.param_groups for each in group["params"]]
    assert sorted(listed) == sorted(map(id, model.parameters()))
    groups = (each for each in optimizer.optimizers[0].param_groups if each["stacked"] == stacked)
    hidden = {id(each) for group in groups for each in group["params"]}
    return {name for name, each in model.named_parameters() if id(each) in hidden}
