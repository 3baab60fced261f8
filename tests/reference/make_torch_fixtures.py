"""Writes what one version of pyrift.torch stores, and where its runs go from there.

Run it with the version whose files have to go on loading. The last bits depend on whether the
CPU fuses multiplication and addition, so there are two files, both made on x86-64:

    python make_torch_fixtures.py fixtures/torch-0.1-fma.pickle.xz
    RIFT_ISA=baseline python make_torch_fixtures.py fixtures/torch-0.1-no-fma.pickle.xz
"""

import io
import itertools
import lzma
import math
import pickle
import sys
import warnings

import torch

import pyrift.torch

RULES = {
    "Adam": {"lr": 0.05, "weight_decay": 0.1, "amsgrad": True},
    "AdamW": {"lr": 0.05},
    "SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.5},
    "RMSprop": {"alpha": 0.8, "momentum": 0.5, "centered": True},
}
DTYPES = "float32", "bfloat16", "float16"
PRECISIONS = "float32", "bfloat16", "int8"
CASES = list(itertools.product(RULES, DTYPES, PRECISIONS))
STORED_STEPS, LATER_STEPS, SKIPPED_STEP = range(4), range(4, 7), 2


def numbers(shape, seed):
    """The same on every machine and version of torch, and exact in every type."""
    places = torch.arange(math.prod(shape))
    return ((places * (2 * seed + 37) + 11 * seed) % 127 - 63).view(shape) / 64


def start(rule, dtype, precision):
    """A transposed matrix of more than one int8 block, and a scalar. Only SGD's have no names."""
    values = [numbers((10, 7), 0).t(), numbers((), 1)]
    values = [torch.nn.Parameter(value.to(getattr(torch, dtype))) for value in values]
    given = values if rule == "SGD" else list(zip(["weight", "bias"], values, strict=True))
    make = getattr(pyrift.torch, rule)
    return make(given, **RULES[rule], max_grad_norm=100, state_precision=precision)


def values_of(optimizer):
    return optimizer.param_groups[0]["params"]


def train(optimizer, steps):
    """Returns the values and the state."""
    for step in steps:
        for index, value in enumerate(values_of(optimizer)):
            value.grad = numbers(value.shape, 10 * step + index + 2).to(value.dtype)
        if step == SKIPPED_STEP:
            value.grad.fill_(math.nan)
        optimizer.step()
    optimizer.zero_grad()
    values = [value.detach() for value in values_of(optimizer)]
    return {"values": values, "state": [optimizer.state[each] for each in values_of(optimizer)]}


def as_bytes(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return file.getvalue()


def store(case):
    optimizer = start(*case)
    values = train(optimizer, STORED_STEPS)["values"]
    return {
        "state_dict": as_bytes({"values": values, "optimizer": optimizer.state_dict()}),
        "pickle": pickle.dumps(optimizer),
        "later": as_bytes(train(optimizer, LATER_STEPS)),
    }


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "skipped a step")
    with lzma.open(sys.argv[1], "wb") as file:
        pickle.dump({case: store(case) for case in CASES}, file)
