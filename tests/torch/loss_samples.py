"""torch's own sample inputs for its losses. Importing them reseeds torch, so this runs alone."""

import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

from pyrift import InvalidArgumentError
from pyrift.torch import functional

NAMES = "cross_entropy", "binary_cross_entropy_with_logits", "mse_loss", "l1_loss", "huber_loss"


def outcome(function, sample, train_targets):
    first = sample.input.detach().requires_grad_()
    target, *others = sample.args
    target = target.detach().requires_grad_(train_targets and target.is_floating_point())
    value = function(first, target, *others, **sample.kwargs)
    upstream = torch.linspace(1, 2, value.numel(), dtype=value.dtype).view(value.shape)
    value.backward(upstream)
    return value, first.grad, target.grad


def compare(name, sample):
    ours, theirs = getattr(functional, name), getattr(torch.nn.functional, name)
    if name != "cross_entropy" and sample.input.shape != sample.args[0].shape:
        try:
            outcome(ours, sample, False)
        except InvalidArgumentError:
            return
        raise AssertionError(f"{name} broadcast {sample}")
    for train_targets in (False, True):
        expected = outcome(theirs, sample, train_targets)
        if sample.input.numel() == 0:  # the mean of nothing is 0 here, and NaN in torch
            expected = expected[0].nan_to_num(), *expected[1:]
        torch.testing.assert_close(outcome(ours, sample, train_targets), expected)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in NAMES:
        (info,) = (info for info in op_db if info.name == f"nn.functional.{name}")
        samples = [
            variant
            for dtype in (torch.float32, torch.float64)
            for sample in info.sample_inputs("cpu", dtype)
            for variant in (sample, sample.noncontiguous())
        ]
        for sample in samples:
            compare(name, sample)
        print(name, len(samples))
