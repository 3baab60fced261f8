"""Random rounding is fair and repeatable, and compact moments neither blow up nor stall."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.reference import decoder
from tests.support.model import Model, bits, random_arrays
from tests.support.variants import ADAM, RMSPROP, SGD

compact = pytest.mark.parametrize("precision", ["bfloat16", "int8"])
# Its buffer becomes the latest gradient, rounded.
REMEMBER = SGD.using(momentum=1e-30)


def roundings(device, precision, number, size, steps):
    model = Model(device, REMEMBER, {"p": np.zeros(size, np.float32)}, state_precision=precision)
    gradients, stored = [device.put(np.full(size, number, np.float32))], []
    for _ in range(steps):
        model.optimizer.step(gradients)
        stored.append(model.numbers()["momentum_buffer.p"])
    return np.array(stored, float)


@pytest.mark.parametrize(("precision", "gap"), [("bfloat16", 2**-7), ("int8", 2**-5)])
@pytest.mark.parametrize(("sign", "share"), [(1, 0.1), (-1, 0.5), (1, 0.97)])
def test_state_rounds_up_as_often_as_its_fraction_says(device, precision, gap, sign, share):
    size, steps = 1024, 200
    ups = (sign * roundings(device, precision, sign * (1 + share * gap), size, steps) - 1) / gap
    assert set(ups.flat) == {0, 1}
    deviation = np.sqrt(share * (1 - share))
    assert np.abs(ups.mean(1) - share).max() < 5 * deviation / np.sqrt(size), "within a step"
    assert np.abs(ups.mean(0) - share).max() < 5 * deviation / np.sqrt(steps), "of one element"
    assert abs((ups[1:] * ups[:-1]).mean() - share**2) < 5 * deviation / np.sqrt(steps)


@pytest.mark.parametrize("half", [bfloat16, np.float16])
def test_updates_finer_than_an_8_bit_remainder_add_up(device, half):
    model = Model(device, SGD, {"p": np.full(4096, 1.5, half)}, state_precision="int8")
    gradients = [device.put(np.full(4096, 2**-10, half))]
    for _ in range(50):
        model.optimizer.step(gradients)
    moved = 1.5 - model.numbers()["value.p"].astype(float)
    assert moved.mean() == pytest.approx(50 * 1e-3 * 2**-10, rel=0.05)


@compact
def test_random_bits_depend_on_seed_name_step_and_element_alone(device, precision):
    def buffer(names=("a",), name="a", step=1, size=300, **options):
        values = {each: np.zeros(size, np.float32) for each in names}
        model = Model(device, REMEMBER, values, state_precision=precision, **options)
        model.optimizer.load_state(model.optimizer.state() | {"step": 9, f"step.{name}": step})
        model.write_gradients(dict.fromkeys(names, 1.0123))
        model.optimizer.step()
        return model.numbers()[f"momentum_buffer.{name}"][:300].tobytes()

    same = [buffer("ab"), buffer("cba"), buffer(size=9000), buffer(validation="none")]
    assert {*same, buffer(state_storage="paged", page_size=64)} == {buffer()}
    others = [buffer(seed=1), buffer(seed=2**40), buffer("b", "b"), buffer(step=2)]
    assert len({buffer(), *others}) == 5


def movements(device, precision, gradients, repeats, rule=ADAM):
    """How far the rule moves each element, and how far it does with float32 state."""
    moved = []
    for each in (precision, "float32"):
        value = device.put(np.zeros(gradients[0].shape, np.float32))
        optimizer = rule([value], state_precision=each, maximum_gradient_norm=None)
        for gradient, count in zip(gradients, repeats, strict=True):
            device.write(value, 0)
            passed = [device.put(gradient.astype(np.float32))]
            for _ in range(count):
                optimizer.step(passed)
        moved.append(device.get(value))
    return moved[0] / moved[1]


@compact
@pytest.mark.parametrize("outlier", [1e2, 1e4, 1e8])
def test_an_outlier_neither_stalls_its_block_nor_blows_it_up(device, precision, outlier):
    gradient = np.random.default_rng(0).uniform(0.5, 1, (8, decoder.BLOCK))
    gradient[:, 5] = outlier
    ratios = movements(device, precision, [gradient], [60])
    assert ratios.min() > 0.4 and ratios.max() < 2.5
    assert np.median(ratios) == pytest.approx(1, abs=0.1)


@compact
def test_an_outlier_beyond_the_coarsest_grid_enlarges_no_update(device, precision):
    gradient = np.full(decoder.BLOCK, 1e-3)
    gradient[5] = 1e15
    ratios = movements(device, precision, [gradient], [30])
    assert ratios.min() >= 0 and ratios.max() < 1.5


@compact
def test_a_second_moment_that_shrinks_slowly_does_shrink(device, precision):
    """A step takes off a thousandth, which rounding to nearest would put back."""
    loud = np.random.default_rng(0).uniform(0.5, 1, 256)
    ratios = movements(device, precision, [loud, loud / 100, loud / 100], [300, 1500, 20])
    assert ratios.min() > 0.4 and ratios.max() < 2.5
    assert np.median(ratios) == pytest.approx(1, abs=0.1)


@compact
@pytest.mark.parametrize("noise", [0.1, 0.3])
def test_rounding_does_not_cancel_a_centered_variance(device, precision, noise):
    """A steady gradient leaves a variance no larger than the errors in its two terms."""
    rng = np.random.default_rng(0)
    gradients = rng.uniform(0.1, 1, 256) * (1 + noise * rng.uniform(-1.7, 1.7, (500, 256)))
    ratios = movements(device, precision, gradients, [1] * 500, RMSPROP.using(centered=True))
    assert ratios.min() > 0.1 and ratios.max() < 2.5


def test_zero_gradients_leave_compact_state_at_zero(device, coded):
    values = random_arrays(0, coded.dtype)
    model = Model(device, ADAM, values, state_precision=coded.precision)
    model.optimizer.step()
    assert bits(model.values()) == bits(values)
    assert not any(entry.any() for key, entry in model.numbers().items() if "exp_avg" in key)
