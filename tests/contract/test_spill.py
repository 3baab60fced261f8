"""Spilled state behaves as any other."""

import numpy as np
import pytest

import pyrift
from pyrift import InvalidArgumentError, NonFiniteError
from tests.support.model import Model, random_arrays
from tests.support.variants import ADAM, FORMATS, SGD


@pytest.fixture
def place(device, tmp_path):
    return tmp_path if device.backend == "cpu" else "host"


@pytest.mark.parametrize("format", FORMATS[::2], ids=str)
@pytest.mark.parametrize("storage", ["contiguous", "paged"])
def test_spilling_changes_no_result(device, rule, format, storage, place):
    values = random_arrays(0, format.dtype)
    plain = Model(device, rule, values, state_precision=format.precision)
    spilled = Model(device, plain.variant, values, state_spill=place, state_storage=storage)
    for model in (plain, spilled):
        model.train(2).optimizer.learning_rate = 0.1
    assert spilled.train(1).outcome() == plain.train(1).outcome()
    assert spilled.optimizer.state_spill == str(place)
    assert spilled.optimizer.state_payload_bytes == plain.optimizer.state_payload_bytes


def test_a_refused_step_leaves_spilled_state_alone(device, place):
    model = Model(device, ADAM, state_spill=place, maximum_gradient_norm=None).train(1)
    for bad in (np.nan, 1e21):
        model.write_gradients({"matrix": 1, "bias": bad})
        with model.refuses(NonFiniteError, "'bias'"):
            model.optimizer.step()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_spilled_state_is_saved_and_loaded(device, place, tmp_path, precision, order):
    values = {"p": random_arrays(0, shapes={"p": (130, 131)})["p"].copy(order)}
    plain = Model(device, ADAM, values, state_precision=precision).train(4)
    saved, loaded = (Model(device, plain.variant, values, state_spill=place) for _ in range(2))
    pyrift.save_checkpoint(tmp_path / "run", saved.parameters, saved.train(2).optimizer)
    pyrift.load_checkpoint(tmp_path / "run", loaded.parameters, loaded.optimizer)
    assert loaded.train(2).outcome() == plain.outcome()


@pytest.mark.parametrize("rule", [ADAM, SGD], ids=str)
def test_the_other_backends_place_is_refused(device, rule, tmp_path):
    with pytest.raises(InvalidArgumentError, match="state_spill"):
        Model(device, rule, state_spill="host" if device.backend == "cpu" else tmp_path)
