"""torch's own table of optimizer inputs and errors. Run apart: importing it reseeds torch."""

import copy
import sys
import warnings

import pytest
import torch
from torch.testing._internal.common_optimizers import (
    _get_optim_inputs_including_global_cliquey_kwargs,
    optim_db,
)

import pyrift
import pyrift.torch
from tests.torch.muons import Oracle, gradients_for
from tests.torch.twins import Twins, randn

NAMES = "Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adafactor", "Muon"
NOT_IN_A_LOOP = "fused", "capturable"


def plain(option):
    if isinstance(option, tuple):
        return tuple(map(plain, option))
    return option.item() if torch.is_tensor(option) else option


def check_input(name, options, place, dtype):
    values = [randn(shape, 0, dtype).to(place) for shape in ((4, 3), (9,))]
    ours, theirs = getattr(pyrift.torch, name), getattr(torch.optim, name)
    if options.get("differentiable"):  # the step is no torch operation
        with pytest.raises(pyrift.InvalidArgumentError, match="differentiable"):
            ours(values, **options)
        return
    twins = Twins(place, name, values=values)
    twins.ours = ours(twins.own, **copy.deepcopy(options))
    loop = {key: plain(option) for key, option in options.items() if key not in NOT_IN_A_LOOP}
    twins.theirs = theirs(twins.other, **loop | {"foreach": False})
    twins.train(5)


def check_muons_input(options, place, dtype):
    """torch's rounds to bfloat16, so it is no twin."""
    values = [randn(shape, 0, dtype).to(place) for shape in ((4, 3), (5, 9))]
    ours = pyrift.torch.Muon(values, **options)
    oracle = Oracle(values, **{key: plain(option) for key, option in options.items()})
    for step in range(5):
        gradients = gradients_for(values, step)
        oracle.step(gradients)
        for value, gradient in zip(values, gradients, strict=True):
            value.grad = gradient
        ours.step()
    oracle.check(values)


def check_error(name, case, place):
    given = case.optimizer_error_input
    params = [torch.ones(2, device=place)] if given.params is None else given.params
    if given.desc == "only support 2D parameters":  # pyrift's Muon takes more axes, but not fewer
        params = [each.flatten() for each in params]
    with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
        warnings.simplefilter("error")
        getattr(pyrift.torch, name)(params, **given.kwargs).step()


def main(place):
    for info in (info for info in optim_db if info.name in NAMES):
        inputs = _get_optim_inputs_including_global_cliquey_kwargs(place, torch.float32, info)
        for given in inputs:
            for dtype in [torch.float32, torch.float64] + [torch.complex64] * info.supports_complex:
                if info.name == "Muon":
                    check_muons_input(given.kwargs, place, dtype)
                else:
                    check_input(info.name, given.kwargs, place, dtype)
        errors = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
        for case in errors:
            check_error(info.name, case, place)
        print(f"{info.name}: {len(inputs)} inputs, {len(errors)} errors")


if __name__ == "__main__":
    main(sys.argv[1])
