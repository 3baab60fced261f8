"""16-bit values and compact state hold what the manual says, to within their rounding."""

import itertools
import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import pyrift
from pyrift import InvalidArgumentError, NonFiniteError, Parameter
from tests.reference import decoder, oracle
from tests.support.model import SHAPES, Model, assert_stored, bits, random_arrays
from tests.support.runs import Runs
from tests.support.variants import (
    ADAM,
    ADAMW,
    FORMATS,
    HALVES,
    PRECISIONS,
    RMSPROP,
    RULES,
    SGD,
    Format,
)

ALL_BITS = np.arange(2**16, dtype=np.uint16)
halves = pytest.mark.parametrize("half", HALVES)
precisions = pytest.mark.parametrize("precision", PRECISIONS)


def model_in(device, variant, format, shapes=SHAPES, **options):
    values = random_arrays(0, format.dtype, shapes)
    return Model(device, variant, values, state_precision=format.precision, **options)


def finite_halves(half):
    with np.errstate(invalid="ignore"):
        return ALL_BITS.view(half)[np.isfinite(ALL_BITS.view(half))]


def test_steps_match_the_oracle(device, variant, coded):
    model_in(device, variant, coded).train(3, checked=True)


def test_the_double_path_matches_the_oracle(device, coded):
    model = model_in(device, ADAMW.using(amsgrad=True), coded, epsilon=1e-30)
    assert model.train(3, checked=True).optimizer.slow_step_count == 3


@pytest.mark.parametrize("gradient_type", [*HALVES, np.float32, np.float64])
@pytest.mark.parametrize("format", FORMATS[::2], ids=str)
def test_gradients_of_any_type_and_layout_match_the_oracle(device, format, gradient_type):
    model = model_in(device, ADAM, format)
    for order in "CF":
        gradient = random_arrays(1, gradient_type)["matrix"].copy(order)
        model.checked_step({"matrix": device.put(gradient)})
        model["matrix"].gradient = device.put(gradient)
        model.checked_step()


def test_many_tiles_match_the_oracle_whatever_the_pages(device, coded):
    shapes = {"p": (70_001,), "q": (65,)}
    plain = model_in(device, ADAM, coded, shapes).train(2, checked=True)
    paged = model_in(device, ADAM, coded, shapes, state_storage="paged", page_size=192)
    assert paged.train(2).outcome() == plain.outcome()


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_slabs_change_no_result(device, precision):
    """More state than the 8 MiB that pages share."""
    rule, values = ADAMW.using(amsgrad=True), random_arrays(0, bfloat16, {"p": (2_100_001,)})
    plain = Model(device, rule, values, state_precision=precision)
    paged = Model(device, plain.variant, values, state_storage="paged", page_size=192)
    for model in (plain, paged):
        model.optimizer.step({"p": device.put(values["p"])})
    assert paged.outcome() == plain.outcome()
    paged.optimizer.load_state(plain.optimizer.state())
    assert paged.outcome() == plain.outcome()


@pytest.mark.parametrize("page_size", [9, 48])
def test_blocks_load_into_slabs_that_begin_in_mid_block(device, page_size):
    values = random_arrays(0, np.float32, {"q": (999,), "p": (1_100_001,)})
    saved = Model(device, ADAM, values, state_precision="int8").train(1)
    paged = Model(device, ADAM, saved.values(), state_storage="paged", page_size=page_size)
    paged.optimizer.load_state(saved.optimizer.state())
    numbers = saved.numbers()
    assert [key for key, got in paged.numbers().items() if (got != numbers[key]).any()] == []


@pytest.mark.parametrize("offsets", [(0, 0), (3, 1)], ids=str)
def test_every_length_matches_the_oracle_and_touches_nothing_else(device, coded, offsets):
    values, gradients = (Runs(device, coded.dtype, at, i, 300) for i, at in enumerate(offsets))
    rule = ADAMW.using(amsgrad=True, maximum_gradient_norm=None, learning_rate=0.1)
    parameters = map(Parameter, values.arrays, gradients.arrays)
    optimizer = rule(parameters, state_precision=coded.precision)
    assert optimizer.step().gradient_norm == pytest.approx(oracle.norm([gradients.old]), rel=1e-6)
    assert not gradients.new().any()

    ends, state = np.cumsum(range(300)), optimizer.state()
    old = values.old.astype(np.promote_types(coded.dtype, np.float32))
    expected = oracle.update(*rule, old, gradients.old, 1, dict.fromkeys(rule.slots, 0), 1)
    results = {
        f"{field}.{i}": run
        for field, result in expected.items()
        for i, run in enumerate(zip(*(np.split(part, ends) for part in result), strict=True))
    }
    assert_stored(results, {str(i): v for i, v in enumerate(np.split(values.new(), ends))}, state)


@halves
def test_every_half_is_read_exactly(device, half):
    numbers = finite_halves(half)
    value = device.put(np.zeros(numbers.size))
    SGD([value], learning_rate=1, maximize=True).step([device.put(numbers)])
    normal = ~(np.abs(numbers.astype(float)) < 2.0**-126)  # the others may be read as zero
    assert (device.get(value) == numbers.astype(float))[normal].all()
    assert (np.abs(device.get(value)[~normal]) < 2.0**-126).all()
    others = np.setdiff1d(ALL_BITS, numbers.view(np.uint16)).view(half)
    for other in others[:: math.ceil(1 / device.effort)]:
        assert not math.isfinite(pyrift.global_gradient_norm([device.put(other)]))


@halves
def test_every_half_is_written_exactly(device, half):
    numbers = finite_halves(half)
    array = device.put(numbers)
    pyrift.clip_gradient_value([array], float(finfo(half).max))
    assert device.get(array).tobytes() == numbers.tobytes()


@halves
@precisions
def test_every_half_survives_any_remainder(device, half, precision):
    """So whatever a caller writes over a value takes effect."""
    numbers = finite_halves(half)
    numbers = numbers[np.abs(numbers.astype(float)) >= 2.0**-125]
    model = Model(device, SGD, {"p": numbers}, state_precision=precision)
    like = model.optimizer.state()["remainder.p"]
    extremes = np.iinfo(like.dtype)
    for remainder in (extremes.min, extremes.max // 8 * 8, 0):
        model.optimizer.load_state({"step": 0, "remainder.p": np.full_like(like, remainder)})
        model.optimizer.step()
        assert model.values()["p"].tobytes() == numbers.tobytes()


@halves
@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_remainder_takes_no_lone_value_past_zero_or_infinity(device, half, precision, sign):
    """The CPU codes runs of ordinary values by a short cut, which has to notice these."""
    size, extremes = 1100, np.iinfo(np.int8 if precision == "int8" else np.int16)
    lone = [0, np.inf, np.nan, finfo(half).max]
    places = [0, 5, 22, 47, 511, 512, 1087, size - 1]
    before = {}
    for i, (number, place) in enumerate(itertools.product(lone, places)):
        before[f"p{i}"] = np.linspace(1, 2, size).astype(half)
        before[f"p{i}"][place] = math.copysign(number, sign)
    values = {name: device.put(value.copy()) for name, value in before.items()}
    zeros = {name: device.put(np.zeros(size, half)) for name in before}
    optimizer = SGD(values, state_precision=precision, validation="gradients")
    for remainder in (extremes.min, extremes.max // 8 * 8):
        remainders = {
            f"remainder.{name}": np.full(size, remainder, extremes.dtype) for name in before
        }
        optimizer.load_state({"step": 0} | remainders)
        optimizer.step(zeros)
        state = optimizer.state()
        for name, old in before.items():
            np.testing.assert_array_equal(device.get(values[name]).astype(float), old.astype(float))
            is_ordinary = np.abs(old.astype(float) - 1.5) <= 0.5
            assert (state[f"remainder.{name}"][is_ordinary] == remainder).all()


@halves
@precisions
def test_an_overwritten_value_takes_effect(device, half, precision):
    model = Model(device, SGD, random_arrays(0, half), state_precision=precision).train(3)
    assert model.optimizer.state()["remainder.matrix"].any()
    written = random_arrays(5, half)["matrix"]
    written[0] = 0
    device.write(model["matrix"].value, written)
    model.checked_step()
    assert (model.values()["matrix"] == written).all()


@halves
def test_values_follow_the_float32_run(device, half, rule):
    values = {"p": (random_arrays(0, np.float32, {"p": (200,)})["p"] + 8).astype(half)}
    narrow, wide = (Model(device, rule, {"p": values["p"].astype(t)}) for t in (half, np.float32))
    for step in range(20):
        narrow.randomize_gradients(step)
        wide.write_gradients({"p": narrow.gradients()["p"].astype(np.float32)})
        assert narrow.optimizer.step() == pytest.approx(wide.optimizer.step())
    exact = wide.values()["p"]
    assert (narrow.numbers()["value.p"] == exact).all()
    assert (np.abs(narrow.values()["p"] - exact) <= np.abs(exact.astype(half) - exact)).all()


@precisions
@pytest.mark.parametrize(
    ("gradient", "options", "expected"),
    [
        (1, {"learning_rate": 1e-3, "weight_decay": 0}, 0.9),
        (0, {"learning_rate": 0.01, "weight_decay": 0.1}, 0.905),
    ],
)
def test_small_updates_and_decay_do_not_stall_in_bfloat16(
    device, precision, gradient, options, expected
):
    value, gradients = device.put(np.ones((), bfloat16)), [device.put(np.array(gradient, bfloat16))]
    optimizer = ADAMW([value], state_precision=precision, **options)
    for _ in range(100):
        optimizer.step(gradients)
    # Compact moments add their own noise to the one rounding.
    noise = {"float32": 0, "bfloat16": 2**-9, "int8": 2**-7}[precision] * gradient
    assert float(device.get(value)) == pytest.approx(expected, abs=2**-8 + noise)


@precisions
def test_epsilon_does_not_vanish_in_float16(device, precision):
    model = Model(device, ADAM, {"p": np.ones(2, np.float16)}, state_precision=precision)
    model.write_gradients({"p": np.float16([0, 1e-3])})
    model.checked_step()
    model.checked_step()
    assert model.values()["p"].tolist() == [1, pytest.approx(0.99833, abs=2**-11)]


@halves
@precisions
def test_a_value_at_the_limit_is_kept_and_one_past_it_is_refused(device, half, precision):
    largest = float(finfo(half).max)
    gap = largest - float(np.nextafter(half(largest), half(0)))
    values = {"p": np.array([1, largest], half)}
    model = Model(device, SGD, values, learning_rate=1, state_precision=precision)
    passed = {"p": device.put(np.float32([1, -0.3 * gap]))}
    model.checked_step(passed)
    assert model.values()["p"].tolist() == [0, largest]
    with model.refuses(NonFiniteError, f"element 1 of the value .* {np.dtype(half).name};"):
        model.optimizer.step(passed)


@precisions
@pytest.mark.parametrize(("exp_avg", "exp_avg_sq"), [(1, 1e-20), (1, 0), (1e4, 1e-8)])
def test_loaded_moments_that_would_overflow_float16_are_seen(
    device, precision, exp_avg, exp_avg_sq
):
    """No run of Adam gives such a ratio, so the bound carried until the load must not be kept."""
    model = Model(device, ADAM, random_arrays(0, np.float16), state_precision=precision).train(2)
    state = {key: entry for key, entry in model.numbers().items() if key.startswith("exp_avg")}
    state["exp_avg.matrix"][6, 18], state["exp_avg_sq.matrix"][6] = exp_avg, exp_avg_sq
    state["exp_avg.matrix"][6, :18] = 0
    model.optimizer.load_state(state | {"step": 10**4})
    with model.refuses(NonFiniteError, "element 132 of the value of 'matrix'"):
        model.optimizer.step()


@precisions
def test_a_ratio_that_grows_over_steps_is_refused_at_float16s_limit(device, precision):
    """The second moment fades faster than the first, so each update is larger than the last."""
    rule = ADAM.using(beta1=0.99, beta2=0.1, learning_rate=1, state_precision=precision)
    model = Model(device, rule, {"p": np.zeros(1, np.float16)})
    model.write_gradients({"p": 1})
    with pytest.raises(NonFiniteError, match="would overflow float16"):
        for _ in range(30):
            model.checked_step()


@precisions
@pytest.mark.parametrize("uncentered_steps", [0, 30])
def test_float16_is_refused_when_a_centered_variance_vanishes(device, precision, uncentered_steps):
    """Under a steady gradient each update is larger than the last."""
    rule = RMSPROP.using(centered=True, alpha=0.5, learning_rate=400, state_precision=precision)
    model = Model(device, rule, {"p": np.zeros(1, np.float16)})
    with pytest.raises(NonFiniteError, match="would overflow float16"):
        for step in range(200):
            model.optimizer.centered = step >= uncentered_steps
            model.optimizer.step([device.put(np.full(1, step >= uncentered_steps, np.float16))])
    assert np.isfinite(model.values()["p"]).all()


@pytest.mark.parametrize(
    "rule",
    [*RULES, ADAM.using(epsilon=1e-15, beta2=0.95), RMSPROP.using(centered=True, momentum=0.9)],
    ids=str,
)
def test_long_runs_never_take_the_double_path(device, rule, coded):
    model, rng = model_in(device, rule, coded, {"p": (100,)}), np.random.default_rng(0)
    sizes = np.logspace(-7, 1, 100) * (np.arange(100) % 7 > 0)
    draws = rng.standard_normal((23, 100)) * sizes * rng.choice([0, 0.01, 1], (23, 1))
    gradients = [[device.put(draw.astype(coded.dtype))] for draw in draws]
    for step in range(int(2000 * device.effort**1.3)):
        model.optimizer.step(gradients[step * step % 23])
    resumed = Model(device, model.variant, model.values())
    resumed.optimizer.load_state(model.optimizer.state())
    resumed.optimizer.step(gradients[0])
    assert model.optimizer.slow_step_count == resumed.optimizer.slow_step_count == 0


@halves
def test_the_helpers_take_16_bit_gradients_of_every_length(device, half):
    scaled, clamped = (Runs(device, half, offset, offset, 300) for offset in (0, 1))
    old, other = scaled.old.astype(float), clamped.old.astype(float)
    accumulator = pyrift.GradientAccumulator(scaled.arrays)
    accumulator.add(scaled.arrays)
    accumulator.add(clamped.arrays)
    mean = np.concatenate([device.get(array) for array in accumulator.mean().values()])
    assert (mean == np.float32((old + other) / 2)).all()

    norm = pyrift.clip_gradient_norm(scaled.arrays, 1)
    assert norm == pytest.approx(oracle.norm([old]), rel=1e-6)
    nearest = {"rtol": float(finfo(half).eps) / 2 + 3e-7, "atol": 2**-25}
    np.testing.assert_allclose(scaled.new().astype(float), old / norm, **nearest)
    pyrift.clip_gradient_value(clamped.arrays, 0.5)
    assert (clamped.new() == other.clip(-0.5, 0.5)).all()


@halves
def test_the_norm_of_the_largest_halves_does_not_overflow(device, half):
    largest = float(finfo(half).max)
    norm = pyrift.global_gradient_norm([device.put(np.full(400, largest, half))])
    assert norm == pytest.approx(20 * largest, rel=1e-6)


@pytest.mark.parametrize(
    ("dtype", "precision", "total"),
    [
        (np.float32, "float32", 16),
        (np.float32, "bfloat16", 12),
        (np.float32, "int8", 10.0625),
        (bfloat16, "float32", 14),
        (bfloat16, "bfloat16", 10),
        (bfloat16, "int8", 7.0625),
    ],
)
def test_bytes_per_parameter(device, dtype, precision, total):
    optimizer = ADAMW([device.put(np.zeros(6400, dtype))], state_precision=precision)
    assert optimizer.state_payload_bytes / 6400 + 2 * np.dtype(dtype).itemsize == total
    assert sum(e.nbytes for e in optimizer.state().values()) == optimizer.state_payload_bytes + 8


def test_the_keys_and_types_of_the_state(device):
    optimizer = ADAM({"w": device.put(np.zeros((5, 13), bfloat16))}, state_precision="int8")
    assert {key: (e.dtype.name, e.shape) for key, e in optimizer.state().items()} == {
        "step": ("int64", ()),
        "exp_avg.w": ("int8", (5, 13)),
        "exp_avg_sq.w": ("uint8", (5, 13)),
        "exp_avg_scale.w": ("int16", (2,)),
        "exp_avg_sq_scale.w": ("int16", (2,)),
        "remainder.w": ("int8", (5, 13)),
    }
    assert (optimizer.state_precision, optimizer.state_spill) == ("int8", None)
    with pytest.raises(AttributeError):
        optimizer.state_precision = "float32"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state_precision": "int4"}, "state_precision"),
        ({"state_precision": "int8", "state_storage": "paged", "page_size": 96}, "page_size"),
        ({"seed": -1}, "seed"),
        ({"seed": 0.5}, "seed"),
    ],
)
def test_bad_options_are_refused(device, options, words):
    with pytest.raises(InvalidArgumentError, match=words):
        Model(device, ADAM, **options)


@pytest.mark.parametrize("order", "CF")
def test_state_resumes_bit_identically(device, rule, coded, order):
    values = {name: v.copy(order) for name, v in random_arrays(0, coded.dtype).items()}
    unbroken = Model(device, rule, values, state_precision=coded.precision, seed=7).train(3)
    reached = {name: value.copy(order) for name, value in unbroken.values().items()}
    resumed = Model(device, unbroken.variant, reached, state_storage="paged", page_size=64)
    resumed.optimizer.load_state(unbroken.optimizer.state())
    assert resumed.outcome() == unbroken.outcome()
    assert resumed.train(3).outcome() == unbroken.train(3).outcome()


@pytest.mark.parametrize("target", FORMATS, ids=str)
@pytest.mark.parametrize("source", FORMATS, ids=str)
def test_state_loads_into_every_format(device, source, target):
    saved = model_in(device, ADAM, source, {"p": (3, 50)}).train(2)
    values = (
        saved.values() if source.dtype == target.dtype else {"p": np.ones((3, 50), target.dtype)}
    )
    loaded = Model(device, ADAM, values, state_precision=target.precision)
    loaded.optimizer.load_state(saved.optimizer.state())
    numbers = saved.numbers()
    if source.dtype != target.dtype:
        del numbers["value.p"]
    results = {key: (exact, 2**-24 * np.abs(exact)) for key, exact in numbers.items()}
    assert_stored(results, loaded.values(), loaded.optimizer.state())
    loaded.train(1, checked=True)


@pytest.mark.parametrize(("saved_order", "loaded_order"), ["CF", "FC"])
def test_state_loads_into_another_layout(device, coded, saved_order, loaded_order):
    value, rule = (
        random_arrays(0, coded.dtype)["matrix"],
        ADAM.using(state_precision=coded.precision),
    )
    saved = Model(device, rule, {"p": value.copy(saved_order)}).train(2)
    loaded = Model(device, rule, {"p": saved.values()["p"].copy(loaded_order)})
    loaded.optimizer.load_state(saved.optimizer.state())
    if coded.precision != "int8":
        assert loaded.outcome() == saved.outcome()
        return
    by_order = {saved_order: saved.optimizer.state(), loaded_order: loaded.optimizer.state()}
    assert by_order["F"]["exp_avg.p"].dtype == np.float32 and "exp_avg_scale.p" not in by_order["F"]
    for key, number in saved.numbers().items():  # the blocks differ, so it is rounded again
        np.testing.assert_allclose(loaded.numbers()[key], number, rtol=0.25)


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        ("exp_avg_scale", None, "exp_avg_scale.p"),
        ("exp_avg_scale", lambda e: e[1:], "exp_avg_scale"),
        ("exp_avg_scale", lambda e: np.full_like(e, -1), "scale"),
        ("exp_avg_sq_scale", lambda e: np.full_like(e, 32767), "scale"),
        ("exp_avg_scale", lambda e: e.astype(np.float32), "type|int16"),
        ("exp_avg", lambda e: e.astype(np.float32), "8-bit"),
        ("exp_avg_sq", lambda e: e.view(np.int8), "type"),
        ("remainder", lambda e: e[1:], "shape"),
        ("remainder", lambda e: e.astype(np.float32), "type"),
    ],
)
def test_bad_compact_state_is_refused(device, key, change, words):
    model = model_in(device, ADAM, Format(bfloat16, "int8"), {"p": (7, 19)}).train(1)
    state = model.optimizer.state()
    entry = state.pop(f"{key}.p")
    if change:
        state[f"{key}.p"] = change(entry)
    with model.train(1).refuses(InvalidArgumentError, words):
        model.optimizer.load_state(state)


def test_a_missing_remainder_is_zeros(device):
    model = Model(device, SGD, random_arrays(0, bfloat16)).train(1)
    model.optimizer.load_state({"step": 1})
    widened = {f"value.{name}": value.astype(np.float32) for name, value in model.values().items()}
    assert bits(model.numbers()) == bits(widened)


@pytest.mark.parametrize(("slot", "levels"), [("exp_avg", 127), ("exp_avg_sq", 255)])
def test_a_block_takes_the_finest_grid_that_spans_it(device, slot, levels):
    octaves = np.arange(0.5, 80)
    numbers = np.exp2(-np.outer(octaves, np.linspace(0, 1, decoder.BLOCK))).astype(np.float32)
    model = Model(device, ADAM, {"p": numbers}, state_precision="int8")
    model.optimizer.load_state({"step": 1, "exp_avg.p": numbers, "exp_avg_sq.p": numbers})
    fraction_bits = 5 - model.optimizer.state()[f"{slot}_scale.p"] % 4
    assert (fraction_bits == np.floor(np.log2(levels / octaves)).clip(2, 5)).all()
