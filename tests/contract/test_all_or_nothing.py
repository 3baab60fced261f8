"""However extreme its inputs, a step matches the oracle or changes nothing."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from ml_dtypes import finfo

import pyrift
from tests.reference import oracle
from tests.support.model import Model, normal
from tests.support.variants import ADAM, CODED_FORMATS, FORMATS, RMSPROP, SGD, VARIANTS


class Layout(NamedTuple):
    """A tensor whose elements are ordinary but for one short run, which starts in `starts`.

    A check that skips part of the tensor then has nothing elsewhere to alert it.
    """

    size: int
    starts: range
    page_size: int


SHORT = Layout(3, range(1), 2)
# An int8 block is 64 elements, which is a whole number of vectors. CUDA has tiles of 4096, and its
# fast layouts take a tile that is a multiple of 128. The CPU has tiles of 65,536.
LONG = [
    Layout(3 * 64 + 37, range(3 * 64), 128),  # in a vector body and a whole block
    Layout(3 * 64 + 37, range(3 * 64 + 32, 3 * 64 + 37), 128),  # in the tail after them
    Layout(3 * 128, range(3 * 128), 256),  # in a fast layout
    Layout(4096 + 128, range(4096, 4096 + 128), 4096),  # in a later CUDA tile
]
TWO_TILES = Layout(65_536 + 165, range(65_536, 65_536 + 165), 65_536 + 128)


class Extremes:
    """Draws numbers that are wild with a chance that differs from case to case."""

    def __init__(self, seed, layout):
        self.rng = np.random.default_rng(seed)
        self.wildness = self.pick(0.05, 0.2, 0.5)
        self.run = slice(None)
        if layout is not SHORT:
            start = self.pick(*layout.starts)
            self.run = slice(start, start + self.pick(1, 3, 40))

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def is_wild(self):
        return self.rng.random() < self.wildness

    def positive(self, usual, least=-45, most=40):
        reach = self.pick(0.2, 0.5, 1)
        return 10 ** (reach * self.rng.uniform(least, most)) if self.is_wild() else usual

    def fraction(self, usual):
        near = 10 ** self.rng.uniform(-15, 0)
        return self.pick(0.0, near, near**3, 1 - near) if self.is_wild() else usual

    def array(self, shape, dtype):
        drawn = np.asarray(normal(self.rng, shape, dtype))
        if self.is_wild():
            run = drawn[self.run] if shape else drawn
            run[...] = self.wild_array(run.shape, dtype)
        return drawn

    def wild_array(self, shape, dtype):
        limits = finfo(dtype if dtype != np.float64 else self.pick(np.float32, dtype))
        least, most = math.log2(float(limits.smallest_subnormal)), math.log2(float(limits.max))
        anywhere = self.rng.uniform(least, most)
        centre = self.pick(anywhere, anywhere, least + 20, least / 2, most / 2, most)
        exponents = centre + self.pick(1, 8, 60) * self.rng.standard_normal(shape)
        with np.errstate(all="ignore"):
            sizes = np.minimum(np.exp2(exponents), float(limits.max))
            return np.asarray(sizes * self.rng.choice([-1, -1, 0, 1, 1], shape), dtype)

    def options(self, variant):
        usual = oracle.DEFAULTS[variant.rule] | variant.options
        drawn = {"validation": self.pick("full", "gradients")}
        for name, value in usual.items():
            if (variant.rule, name) == ("AdamWScheduleFree", "beta1"):
                drawn[name] = max(self.fraction(value), 1e-6)
            elif name in ("r", "weight_lr_power"):
                drawn[name] = self.positive(value, least=-3, most=0.5)
            elif name in ("beta1", "beta2", "alpha") or (name == "ema_decay" and value):
                drawn[name] = self.fraction(value)
            elif name == "epsilon":
                drawn[name] = self.positive(value, least=self.pick(-45, -140))
            elif name == "initial_accumulator_value":
                drawn[name] = min(self.positive(value), 1e38)
            elif name == "maximum_gradient_norm":
                drawn[name] = self.pick(None, self.positive(value))
            elif name in ("learning_rate", "weight_decay") or (value and type(value) is float):
                drawn[name] = self.positive(value)
        return drawn

    def state(self, model):
        state = {"step": self.pick(0, 1, 10, 10**4, 2**40)}
        for key, array in model.optimizer.state().items():
            if key == "mode":
                state[key] = array
            if key.startswith("remainder"):
                limits = np.iinfo(array.dtype)
                state[key] = self.rng.integers(
                    limits.min, limits.max, array.shape, array.dtype, True
                )
        for key, array in model.numbers().items():
            if not key.startswith("value"):
                drawn = self.array(array.shape, array.dtype)
                unsigned = {*oracle.SECOND_MOMENTS, *oracle.running_numbers(*model.variant)}
                state[key] = np.abs(drawn) if key.partition(".")[0] in unsigned else drawn
        return state


def step_or_refuse(model, gradient_scale):
    before, slow_steps = model.snapshot(), model.optimizer.slow_step_count
    try:
        model.checked_step(gradient_scale=gradient_scale)
    except pyrift.NonFiniteError:
        assert model.snapshot() == before
        norm, _, results = model.predict(model.gradients(), gradient_scale)
        stored = model.numbers() | {f"value.{name}": v for name, v in model.values().items()}
        fits = all(expected.surely_fits(stored[key].dtype) for key, expected in results.items())
        assert not (fits and math.isfinite(norm * 1.000001)), "a step that fits was refused"
        return "refused"
    return "slow" if model.optimizer.slow_step_count > slow_steps else "fast"


def run_case(device, variant, format, layout, seed):
    draw, shapes = Extremes(seed, layout), {"a": (layout.size,), "b": ()}
    values = {name: draw.array(shape, format.dtype) for name, shape in shapes.items()}
    storage = {
        "state_storage": draw.pick("contiguous", "paged"),
        "state_precision": format.precision,
    }
    storage["page_size"] = max(layout.page_size, 64 if format.precision == "int8" else 1)
    model = Model(device, variant, values, **draw.options(variant), **storage)
    if draw.pick(False, True):
        model.optimizer.load_state(draw.state(model))
    if draw.is_wild():
        model["a"].gradient = device.put(np.zeros(layout.size, draw.pick("f4", "f8")))
    for _ in range(3):
        like = model.gradients()
        model.write_gradients({name: draw.array(g.shape, g.dtype) for name, g in like.items()})
        try:
            yield step_or_refuse(model, draw.positive(1.0))
        except AssertionError as error:
            error.add_note(f"seed {seed}, {layout}: {model.variant.options}")
            raise


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("rule", oracle.DEFAULTS)
def test_a_step_matches_the_oracle_or_changes_nothing(device, rule, format, request):
    variants = [variant for variant in VARIANTS if variant.rule == rule]
    share = device.effort * (0.25 if format in CODED_FORMATS else 1)
    cases = max(40, int(request.config.getoption("--cases") * share))
    paths = Counter()
    for seed in range(cases):
        paths.update(run_case(device, variants[seed % len(variants)], format, SHORT, seed))
    assert set(paths) == {"fast", "slow", "refused"}, paths


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(
    ("layouts", "share"), [(LONG, 0.5), ([TWO_TILES], 0.04)], ids=["long", "two tiles"]
)
def test_wherever_in_a_tensor_the_extremes_lie(device, layouts, share, format, request):
    cases = max(12, int(request.config.getoption("--cases") * share * device.effort))
    first_seed, paths = FORMATS.index(format) * cases, Counter()
    for seed in range(first_seed, first_seed + cases):
        variant = VARIANTS[seed // len(layouts) % len(VARIANTS)]
        paths.update(run_case(device, variant, format, layouts[seed % len(layouts)], seed))
    assert len(paths) > 1, paths


def one_element(device, variant, **slots):
    model = Model(device, variant, {"p": np.zeros((), np.float32)}, maximum_gradient_norm=None)
    loaded = {f"{slot}.p": np.float32(number) for slot, number in slots.items()}
    model.optimizer.load_state(model.optimizer.state() | {"step": 10} | loaded)
    return model


@pytest.mark.parametrize(
    ("variant", "gradient"),
    [
        (SGD.using(momentum=1), 1e37),
        (SGD.using(momentum=3, nesterov=True), 1e30),
        (RMSPROP.using(momentum=50), 1e3),
        (ADAM.using(beta2=0.99), 4e19),
    ],
    ids=str,
)
def test_state_that_creeps_up_is_refused_at_the_limit(device, variant, gradient):
    model, path = one_element(device, variant.using(learning_rate=1e-20)), None
    for _ in range(60):
        model.write_gradients({"p": gradient})
        path = step_or_refuse(model, 1.0)
    assert path == "refused"


@pytest.mark.parametrize(
    ("variant", "slots"),
    [
        (ADAM.using(amsgrad=True, epsilon=1e-15), {"exp_avg": 1e12, "max_exp_avg_sq": 1e25}),
        (RMSPROP.using(centered=True, epsilon=1e-15), {"square_avg": 1e25, "grad_avg": 1e12}),
        (SGD.using(momentum=100, nesterov=True, learning_rate=1e-20), {"momentum_buffer": 1e35}),
    ],
    ids=str,
)
def test_results_that_fit_though_float32_intermediates_would_not(device, variant, slots):
    model = one_element(device, variant, **slots)
    model.write_gradients({"p": 1e10})
    assert step_or_refuse(model, 1.0) == "slow"


def test_a_float64_gradient_that_only_its_scale_brings_into_float32(device):
    model = one_element(device, SGD)
    model.checked_step({"p": device.put(np.float64(1e40))}, gradient_scale=1e-30)
