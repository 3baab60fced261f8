"""Schedule-Free AdamW's two modes, and its running numbers."""

import numpy as np
import pytest

import pyrift
from pyrift import InvalidArgumentError, NonFiniteError
from tests.reference import decoder
from tests.support.model import Model, bits, random_arrays
from tests.support.variants import FORMATS, SCHEDULE_FREE

RULE = SCHEDULE_FREE.using(learning_rate=0.05, warmup_steps=2)
SHAPES = {"long": (300,), "whole": (2, 128), "scalar": (), "empty": (0, 3)}


def model_in(device, format, **options):
    values = random_arrays(0, format.dtype, SHAPES)
    return Model(device, RULE, values, state_precision=format.precision, **options)


def test_eval_gives_the_weighted_average_of_every_z(device):
    """With beta2 = 0, z takes steps of the rate against each gradient's sign."""
    z = random_arrays(0, np.float64)["matrix"]
    model = Model(device, RULE, {"p": z}, beta2=0, epsilon=1e-20, r=1, warmup_steps=4)
    points, weights = [], []
    for t in range(1, 9):
        gradient, rate = random_arrays(t, np.float64)["matrix"], 0.05 * min(1, t / 4)
        model.optimizer.step([device.put(gradient)])
        points.append(z := z - rate * np.sign(gradient))
        weights.append(t * rate**2)
    x = np.average(points, axis=0, weights=weights)
    assert model.values()["p"] == pytest.approx(0.9 * x + 0.1 * z, rel=1e-12)
    model.optimizer.eval()
    assert model.values()["p"] == pytest.approx(x, rel=1e-12)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_change_of_mode_rounds_once_and_leaves_the_slots_alone(device, format):
    model = model_in(device, format, state_storage="paged").train(4)
    optimizer, slots = model.optimizer, model.outcome()[1]
    spacing = np.finfo(np.float64 if format.dtype == np.float64 else np.float32).eps
    for change, sign in (optimizer.eval, -1), (optimizer.train, 1):
        before = model.numbers()
        change()
        change()  # does nothing
        assert optimizer.training == (sign > 0)
        for name in SHAPES:
            key, move = f"value.{name}", before[f"z_offset.{name}"].astype(float) / 9
            exact = before[key] + sign * move
            rounding = decoder.rounding(key, np.abs(exact), model.values(), optimizer.state())
            tolerance = rounding + spacing * (np.abs(exact) + 4 * np.abs(move))
            assert (np.abs(model.numbers()[key] - exact) <= tolerance).all()
    changed = {key for key, entry in model.outcome()[1].items() if entry != slots[key]}
    assert all(key.startswith("remainder") for key in changed)


def test_under_int8_the_offset_is_bfloat16(device):
    """In int8, its rounding errors wreck a run within some 50,000 steps."""
    state = Model(device, RULE, {"p": np.ones(3)}, state_precision="int8").optimizer.state()
    slots = {key: array.dtype.name for key, array in state.items() if array.ndim}
    assert slots == {
        "exp_avg_sq.p": "uint8",
        "z_offset.p": "bfloat16",
        "exp_avg_sq_scale.p": "int16",
    }


def test_a_step_in_eval_mode_is_refused(device):
    model = Model(device, RULE, on_nonfinite="skip")
    model.optimizer.eval()
    for step in model.optimizer.step, lambda: pyrift.step_together([model.optimizer]):
        with model.refuses(InvalidArgumentError, "eval mode"):
            step()
    model.optimizer.train()
    assert model.train(2).outcome() == Model(device, RULE).train(2).outcome()


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("format", FORMATS[::2], ids=str)
def test_a_checkpoint_from_either_mode_resumes_exactly(device, format, mode, tmp_path):
    saved, loaded = model_in(device, format).train(3), model_in(device, format).train(2)
    getattr(saved.optimizer, mode)()
    getattr(loaded.optimizer, "eval" if mode == "train" else "train")()
    pyrift.save_checkpoint(tmp_path / "run", saved.parameters, saved.optimizer)
    pyrift.load_checkpoint(tmp_path / "run", loaded.parameters, loaded.optimizer)
    assert loaded.optimizer.training == (mode == "train")
    for model in saved, loaded:
        model.optimizer.train()
        model.train(2)
    assert loaded.outcome() == saved.outcome()


def test_a_beta1_that_is_changed_in_eval_mode_does_not_lose_the_way_back(device):
    model = Model(device, RULE, random_arrays(0, np.float64)).train(3)
    trained = model.values()["matrix"]
    model.optimizer.eval()
    model.optimizer.beta1 = 0.5
    model.optimizer.train()
    assert model.values()["matrix"] == pytest.approx(trained, rel=1e-14)


def test_a_change_of_mode_that_would_overflow_is_refused(device):
    model = Model(device, RULE, {"a": np.ones(3, np.float16), "b": np.float16([1, 65000])}).train(2)
    offsets = {"z_offset.b": np.float32([0, -9000])}
    model.optimizer.load_state(model.optimizer.state() | offsets)
    with model.refuses(NonFiniteError, "element 1 of the value of 'b'"):
        model.optimizer.eval()


def test_weights_that_overflow_get_the_step_refused(device):
    model = Model(device, RULE, r=700).train(2)
    with model.refuses(NonFiniteError, "overflow"):
        model.optimizer.step()


def test_the_mode_stays_while_the_average_is_swapped_in(device):
    model = Model(device, RULE, ema_decay=0.5).train(3)
    with model.optimizer.averaged_parameters():
        swapped = bits(model.values())
        with pytest.raises(InvalidArgumentError, match="swapped"):
            model.optimizer.eval()
        assert bits(model.values()) == swapped and model.optimizer.training


def test_parameters_whose_counts_agree_keep_their_own_weights(device):
    model = Model(device, RULE, warmup_steps=0)
    gradients = {name: device.put(g) for name, g in random_arrays(1).items()}
    for rate, name in (0.1, "matrix"), (0.01, "bias"):
        model.optimizer.learning_rate = rate
        model.optimizer.step({name: gradients[name]})
    model.variant = model.variant.using(learning_rate=0.01)
    state = model.train(2, checked=True).optimizer.state()
    assert (state["lr_max.matrix"], state["lr_max.bias"]) == (0.1, 0.01)


@pytest.mark.parametrize(
    ("key", "entry", "match"),
    [
        ("weight_sum.bias", None, "lacks 'weight_sum.bias'"),
        ("mode", None, "lacks 'mode'"),
        ("mode", 2, "0 to train"),
        ("lr_max.bias", -1.0, "at least 0"),
        ("x_share.bias", np.inf, "finite"),
        ("weight_sum.bias", np.ones(5), "one number"),
    ],
)
def test_a_state_with_a_bad_number_is_refused(device, key, entry, match):
    model = Model(device, RULE).train(1)
    state = model.optimizer.state() | {key: entry}
    with model.train(1).refuses(InvalidArgumentError, match):
        model.optimizer.load_state({k: v for k, v in state.items() if v is not None})
