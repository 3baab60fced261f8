"""The average of the values: what it follows, and swapping it in and out."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import pyrift
from pyrift import InvalidArgumentError, NonFiniteError
from tests.support.model import Model, bits, random_arrays
from tests.support.variants import ADAM, FORMATS, SGD

# Whole warps and blocks, several of the CPU's runs and a tail; and the smallest shapes.
SHAPES = {"long": (1300,), "whole": (2, 128), "scalar": (), "empty": (0, 3)}


def averages(model):
    state = model.optimizer.state()
    return {name: state[f"ema.{name}"] for name in model.parameters}


def model_in(device, rule, format, **options):
    values = random_arrays(0, format.dtype, SHAPES)
    options = {"ema_decay": 0.75, "learning_rate": 0.01} | options
    return Model(device, rule, values, state_precision=format.precision, **options)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_it_matches_the_oracle_and_changes_nothing_else(device, rule, format):
    model = model_in(device, rule, format).train(3, checked=True)
    values, state = model.outcome()
    others = {key: entry for key, entry in state.items() if not key.startswith("ema")}
    assert (values, others) == model_in(device, rule, format, ema_decay=0).train(3).outcome()
    wide = np.float64 if format.dtype == np.float64 else np.float32
    assert {average.dtype for average in averages(model).values()} == {np.dtype(wide)}


def test_it_starts_as_the_values_after_a_parameters_own_first_step(device, dtype):
    model = Model(device, ADAM, random_arrays(0, dtype), ema_decay=0.999)
    gradients = {name: device.put(g) for name, g in random_arrays(1, dtype).items()}
    model.optimizer.step(gradients | {"bias": None})
    assert bits(averages(model))["matrix"] == bits(model.values())["matrix"]
    with model.optimizer.averaged_parameters():  # leaves alone what has no average yet
        assert (model.values()["bias"] == random_arrays(0, dtype)["bias"]).all()
    model.optimizer.step(gradients)
    assert bits(averages(model))["bias"] == bits(model.values())["bias"]
    assert (averages(model)["matrix"] != model.values()["matrix"]).all()


def test_it_sees_changes_that_a_bfloat16_value_does_not_show(device):
    model = Model(device, SGD, {"p": np.ones(1, bfloat16)}, learning_rate=2**-12, ema_decay=0.5)
    for _ in range(2):
        model.optimizer.step([device.put(np.ones(1, bfloat16))])
    assert model.values()["p"] == 1
    assert averages(model)["p"] == 1 - 1.5 * 2**-12


def test_a_slow_average_of_a_steady_value_does_not_drift(device):
    model = Model(device, SGD, ema_decay=0.9999)
    for _ in range(20):
        model.optimizer.step()
    assert bits(averages(model)) == bits(model.values())


@pytest.mark.parametrize("decay", [0.25, 0.75])
def test_the_largest_values_do_not_overflow_it(device, dtype, decay):
    most = np.finfo(dtype).max
    model = Model(device, SGD, {"p": np.full(2, most)}, ema_decay=decay)
    model.optimizer.step()
    device.write(model["p"].value, np.array([most, -most]))
    model.optimizer.step()
    assert averages(model)["p"] / most == pytest.approx([1, 2 * decay - 1])


def test_it_follows_a_mask_on_and_off_and_through_a_checkpoint(device, tmp_path):
    values = {"p": np.float32([-np.inf, -np.inf, 1])}
    saved, model = (Model(device, SGD, values, ema_decay=0.5, validation="gradients") for _ in "ab")
    saved.optimizer.step()
    pyrift.save_checkpoint(tmp_path / "run", saved.parameters, saved.optimizer)
    pyrift.load_checkpoint(tmp_path / "run", model.parameters, model.optimizer)
    device.write(model["p"].value, np.float32([-np.inf, 2, -np.inf]))
    model.optimizer.step()
    assert averages(model)["p"].tolist() == [-np.inf, 2, -np.inf]


def test_a_step_that_is_skipped_or_refused_leaves_it_alone(device):
    model = Model(device, ADAM, ema_decay=0.5, on_nonfinite="skip", max_consecutive_skips=1)
    before = model.train(2).outcome()
    model.write_gradients({"matrix": 1, "bias": np.nan})
    assert model.optimizer.step().skipped and model.outcome() == before
    model.write_gradients({"matrix": 1, "bias": np.nan})
    with model.refuses(NonFiniteError, "'bias'"):
        model.optimizer.step()


def test_a_decay_of_zero_discards_it_and_groups_have_their_own(device):
    groups = {"matrix": {"ema_decay": 0.5}, "bias": {}, "scalar": {}, "empty": {}}
    model = Model(device, ADAM, groups=groups).train(2, checked=True)
    assert [key for key in model.optimizer.state() if "ema" in key] == [
        "ema.matrix",
        "ema_count.matrix",
    ]
    with model.refuses(InvalidArgumentError, "made without"):
        model.optimizer.ema_decay = 0.5
    model.optimizer.groups[0].ema_decay = 0
    values = bits(model.train(2).values())
    with model.optimizer.averaged_parameters():
        assert bits(model.values()) == values
    model.optimizer.groups[0].ema_decay = 0.5
    assert (model.train(1).optimizer.state()["ema.matrix"] == model.values()["matrix"]).all()


def test_it_starts_after_loading_a_state_that_has_none(device, storage):
    state = Model(device, ADAM).train(3).optimizer.state()
    model = Model(device, ADAM, ema_decay=0.9, **storage).train(2)
    with model.refuses(InvalidArgumentError, "both 'ema.bias' and 'ema_count.bias'"):
        model.optimizer.load_state(state | {"ema.bias": np.ones(5)})
    model.optimizer.load_state(state)
    assert bits(averages(model.train(1))) == bits(model.values())
    with pytest.raises(InvalidArgumentError, match=r"no state 'ema\."):
        Model(device, ADAM).optimizer.load_state(model.optimizer.state())


@pytest.mark.parametrize("is_spilled", [False, True])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_swapping_it_in_and_out_loses_nothing(device, format, is_spilled, tmp_path):
    place = tmp_path if device.backend == "cpu" else "host"
    options = {"state_storage": "paged", "state_spill": place if is_spilled else None}
    model = model_in(device, ADAM, format, **options).train(3)
    before, expected = model.snapshot(), averages(model)
    with pytest.raises(KeyboardInterrupt), model.optimizer.averaged_parameters():
        swapped = model.values()
        device.write(model["long"].value, 0)
        raise KeyboardInterrupt
    assert bits(swapped) == bits({name: x.astype(format.dtype) for name, x in expected.items()})
    assert model.snapshot() == before


def test_while_it_is_swapped_in_nothing_takes_it_for_the_values(device, tmp_path):
    model, path = Model(device, ADAM, ema_decay=0.5).train(2), tmp_path / "run"
    optimizer, before = model.optimizer, model.snapshot()
    state = optimizer.state()
    pyrift.save_checkpoint(path, model.parameters, optimizer)
    with optimizer.averaged_parameters():
        swapped = bits(model.values())
        for use in (
            optimizer.step,
            optimizer.state,
            optimizer.averaged_parameters().__enter__,
            lambda: optimizer.load_state(state),
            lambda: pyrift.step_together([optimizer]),
            lambda: pyrift.save_checkpoint(path, model.parameters, optimizer),
            lambda: pyrift.load_checkpoint(path, model.parameters, optimizer),
        ):
            with pytest.raises(pyrift.RiftError, match="swapped"):
                use()
            assert bits(model.values()) == swapped
        pyrift.save_checkpoint(path, model.parameters)  # the way to export it
    assert model.snapshot() == before
    with optimizer.averaged_parameters():
        optimizer.close()
    assert bits(model.values()) == before[0][0]
    pyrift.load_checkpoint(path, model.parameters)
    assert bits(model.values()) == swapped


def test_without_a_decay_there_is_nothing_to_swap_in(device):
    model = Model(device, ADAM).train(1)
    with model.refuses(InvalidArgumentError, "ema_decay"):
        model.optimizer.averaged_parameters().__enter__()
