"""`full_values` gives the numbers that training follows, exactly."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from pyrift import InvalidArgumentError
from tests.support.model import SHAPES, Model, bits, random_arrays
from tests.support.variants import ADAMW, FORMATS, HALVES, SGD


def full_values(model):
    return {name: model.device.get(full) for name, full in model.optimizer.full_values().items()}


def numbers(model, field="value"):
    return {name: model.numbers()[f"{field}.{name}"] for name in model.parameters}


@pytest.mark.parametrize("storage", [{}, {"state_storage": "paged", "page_size": 64}], ids=str)
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_they_are_what_the_stored_bits_stand_for(device, format, storage):
    values = random_arrays(0, format.dtype, SHAPES | {"large": (4, 1024)})
    values["matrix"] = np.asfortranarray(values["matrix"])
    model = Model(device, ADAMW, values, state_precision=format.precision, **storage).train(3)
    before = model.snapshot()
    found = full_values(model)
    assert bits(found) == bits(numbers(model))
    assert model.snapshot() == before
    if format.dtype in HALVES:
        assert (found["large"] != model.values()["large"].astype(np.float32)).mean() > 0.9


@pytest.mark.parametrize("half", HALVES)
def test_they_follow_a_float32_run(device, half):
    narrow = random_arrays(0, half)
    wide = {name: value.astype(np.float32) for name, value in narrow.items()}
    models = [Model(device, SGD, values, learning_rate=1e-5) for values in (narrow, wide)]
    for model in models:
        for step in range(5):
            model.optimizer.step({n: device.put(g) for n, g in random_arrays(step).items()})
    assert bits(full_values(models[0])) == bits(models[1].values())


def test_an_infinite_value_and_a_negative_zero_stay(device):
    values = {"w": np.array([-np.inf, -0.0, 1], bfloat16)}
    model = Model(device, SGD, values, validation="gradients")
    assert bits(full_values(model)) == bits({"w": values["w"].astype(np.float32)})


def test_they_are_the_average_while_that_is_swapped_in(device):
    model = Model(device, ADAMW, random_arrays(0, bfloat16), ema_decay=0.5).train(3)
    own, average = numbers(model), numbers(model, "ema")
    with model.optimizer.averaged_parameters():
        assert bits(full_values(model)) == bits(average) != bits(own)
    assert bits(full_values(model)) == bits(own)


def test_a_closed_optimizer_has_none(device):
    model = Model(device, SGD)
    model.optimizer.close()
    with pytest.raises(InvalidArgumentError, match="closed"):
        model.optimizer.full_values()
