"""Muon against its oracle: options, shapes, formats and hard gradients."""

import itertools

import numpy as np
import pytest

import pyrift
from tests.reference import decoder, muon_oracle
from tests.support.model import bits, random_arrays
from tests.support.muon import MUON, SHAPES, MuonModel, relative_error, spectrum
from tests.support.variants import FORMATS

OPTIONS = [
    {},
    {"nesterov": False, "momentum": 0.5, "weight_decay": 0, "maximize": True},
    {"match_rms_adamw": True, "maximum_gradient_norm": 0.5},
    {"stacked": True},
    {"outputs_last": True},
    {"stacked": True, "outputs_last": True},
    {"epsilon": 100.0},
    {"coefficient_a": 1.5, "coefficient_b": -0.5, "coefficient_c": 0, "iterations": 11},
    *({"iterations": count} for count in (0, 1, 2, 3, 4, 9)),
    *({"polar_express": True, "iterations": count} for count in (1, 5, 10)),
    {"validation": "none"},
    {"state_storage": "paged", "page_size": 16},
]


def test_the_defaults_are_the_oracles():
    options = pyrift.Muon([np.ones((1, 1))]).options
    assert options.items() >= muon_oracle.DEFAULTS.items()


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_each_option_in_float64(device, options):
    MuonModel(device, random_arrays(0, np.float64, SHAPES), **options).train(2, checked=True)


@pytest.mark.parametrize("stored", FORMATS, ids=str)
def test_each_format(device, stored):
    # The last is whole warps of a GPU, for which each usual format has code of its own.
    values = random_arrays(0, stored.dtype, {"a": (9, 31), "b": (20, 17), "c": (16, 64)})
    MuonModel(device, values, state_precision=stored.precision).train(2, checked=True)


def test_groups_have_their_own_options_within_one_shape(device):
    overrides = [{}, {"iterations": 3}, {"epsilon": 50.0}, {"match_rms_adamw": True}, {}]
    groups = {str(index): own for index, own in enumerate(overrides)}
    values = random_arrays(0, np.float64, dict.fromkeys(groups, (4, 10)))
    model = MuonModel(device, values, groups).train(1, checked=True)
    model.optimizer.groups[4].polar_express = True
    groups["4"] = {"polar_express": True}
    model.train(1, checked=True)


@pytest.mark.parametrize("outputs_last", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_every_order_of_the_axes_in_memory(device, stacked, outputs_last):
    shape, rng = (2, 3, 4, 5), np.random.default_rng(0)
    values = {
        str(order): rng.standard_normal([shape[axis] for axis in order]).transpose(
            np.argsort(order)
        )
        for order in itertools.permutations(range(4))
    }
    MuonModel(device, values, stacked=stacked, outputs_last=outputs_last).train(1, checked=True)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("shape", [(96, 96), (101, 170), (170, 101)])
def test_symmetric_products_in_panels(device, shape, dtype):
    model = MuonModel(device, random_arrays(0, dtype, {"w": shape}), iterations=3)
    model.multiply_with(least_panel=32)
    model.train(1, checked=True)


@pytest.mark.parametrize("batch_bytes", [1, 3000, 7000])
def test_batches_that_cut_across_stacks(device, batch_bytes):
    shapes = {"a": (5, 3, 8), "b": (3, 8), "c": (2, 2, 3, 8), "odd": (3, 3, 7), "d": (3, 7)}
    model = MuonModel(device, random_arrays(0, np.float64, shapes), stacked=True)
    model.multiply_with(batch_bytes=batch_bytes)
    model.train(1, checked=True)


def test_a_matrix_of_several_parts(device):
    MuonModel(device, random_arrays(0, np.float32, {"w": (130, 260)})).train(1, checked=True)


def test_a_parameter_without_a_gradient_is_left_alone(device):
    model = MuonModel(device, random_arrays(0, np.float64, dict.fromkeys("abc", (3, 8))))
    before = model.train(1).values()["b"]
    model["b"].gradient = None
    model.train(1, checked=True)
    assert (model.values()["b"] == before).all()
    model["a"].gradient = model["c"].gradient = None
    assert model.optimizer.step().step == 3


def direction_for(device, gradient, **options):
    value = device.put(np.zeros_like(gradient))
    settings = {"learning_rate": 1, "weight_decay": 0, "momentum": 0} | options
    MUON([value], **settings).step([device.put(gradient)])
    return -device.get(value).astype(np.float64)


@pytest.mark.parametrize("polar_express", [False, True])
@pytest.mark.parametrize("decay", [1, 2, 5, 1000])
@pytest.mark.parametrize("shape", [(1, 40), (4, 64), (24, 96), (24, 24)])
def test_rank_one_and_ill_conditioned_gradients_give_a_bounded_update(
    device, shape, decay, polar_express
):
    gradient = spectrum(np.random.default_rng(decay), shape, decay).astype(np.float32)
    found = direction_for(device, gradient, polar_express=polar_express)
    assert 0.6 < np.linalg.norm(found, 2) < 1.5
    assert np.vdot(found, gradient) > 0.6 * np.linalg.norm(gradient)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(np.float32, 1e37), (np.float32, 1e-36), (np.float64, 1e300), (np.float64, 1e-300)],
)
def test_the_size_of_a_gradient_does_not_matter_above_epsilon(device, dtype, size):
    gradient = np.random.default_rng(0).standard_normal((12, 40))
    found = direction_for(device, (gradient * size).astype(dtype), epsilon=1e-305)
    exact = muon_oracle.direction(gradient, {})
    assert relative_error(found, exact) < (1e-10 if dtype == np.float64 else 0.03)


@pytest.mark.parametrize("epsilon", [1e-7, 5e-324])
def test_a_zero_gradient_moves_nothing(device, dtype, epsilon):
    assert not direction_for(device, np.zeros((3, 8), dtype), epsilon=epsilon).any()


def test_a_gradient_below_epsilon_gives_a_small_update(device):
    gradient = 1e-20 * np.random.default_rng(0).standard_normal((3, 8), np.float32)
    assert np.abs(direction_for(device, gradient)).max() < 1e-9


def test_a_huge_gradient_that_is_clipped_takes_the_slow_path(device):
    model = MuonModel(device, random_arrays(0, np.float32, {"w": (5, 12)}), maximum_gradient_norm=1)
    model.checked_step({"w": device.put(1e200 * random_arrays(1, np.float64, {"w": (5, 12)})["w"])})
    assert model.optimizer.slow_step_count == 1


def test_ordinary_training_never_takes_the_slow_path(device):
    values = random_arrays(0, np.float16, {"w": (5, 12)})
    assert MuonModel(device, values).train(10).optimizer.slow_step_count == 0


def test_the_average_follows_the_values(device):
    model = MuonModel(device, random_arrays(0, np.float32, {"w": (8, 16)}), ema_decay=0.75)
    first = model.train(1).values()["w"]
    expected = 0.75 * first + 0.25 * model.train(1).values()["w"]
    np.testing.assert_allclose(model.optimizer.state()["ema.w"], expected, atol=1e-6)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_checkpoint_resumes_bit_for_bit(device, tmp_path, precision):
    def fresh():
        values = random_arrays(0, np.float32, {"w": (8, 16), "v": (9, 3)})
        return MuonModel(device, values, state_precision=precision)

    first, second = fresh().train(2), fresh()
    pyrift.save_checkpoint(tmp_path / "saved", first.parameters, first.optimizer)
    pyrift.load_checkpoint(tmp_path / "saved", second.parameters, second.optimizer)
    assert second.train(2).outcome() == first.train(2).outcome()


def test_a_spike_is_scaled_down_before_it_reaches_the_momentum(device):
    model = MuonModel(device, random_arrays(0, np.float32, {"w": (2, 4)}), iterations=1).train(21)
    model.write_gradients({"w": np.full((2, 4), 1e6, np.float32)})
    assert model.optimizer.step().clip_scale < 1e-5
    assert (
        np.abs(decoder.decode(model.values(), model.optimizer.state())["momentum_buffer.w"]).max()
        < 2
    )


def test_one_norm_beside_adamw(device):
    values, gradients = (random_arrays(s, np.float64, {"w": (4, 9), "b": (4,)}) for s in (0, 1))
    placed = {name: device.put(value) for name, value in values.items()}
    pair = [
        MUON([placed["w"]], maximum_gradient_norm=1, epsilon=10.0),
        pyrift.AdamW([placed["b"]], maximum_gradient_norm=1),
    ]
    stats = pyrift.step_together(pair, [[device.put(each)] for each in gradients.values()])
    norm = np.hypot(*map(np.linalg.norm, gradients.values()))
    assert stats.gradient_norm == pytest.approx(norm)
    exact, _ = muon_oracle.update(values["w"], 0, gradients["w"] / norm, {"epsilon": 10.0})
    np.testing.assert_allclose(device.get(placed["w"]), exact, rtol=1e-12)
    assert bits({"b": device.get(placed["b"])}) != bits({"b": values["b"]})


@pytest.mark.parametrize("shape", [(), (5,)])
def test_a_value_that_is_no_matrix_is_refused(device, shape):
    with pytest.raises(pyrift.InvalidArgumentError, match=r"'bias' has fewer than two axes.*AdamW"):
        MUON({"bias": device.put(np.ones(shape))})


@pytest.mark.parametrize("count", [2.5, -1, 100])
def test_iterations_are_a_whole_number(count):
    with pytest.raises(pyrift.InvalidArgumentError, match=r"whole number in \[0, 99\]"):
        MUON([np.ones((2, 2))], iterations=count)
