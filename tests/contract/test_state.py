"""state() and load_state()."""

import numpy as np
import pytest

from pyrift import InvalidArgumentError
from tests.reference import oracle
from tests.support.devices import Cpu
from tests.support.model import SHAPES, Model, bits, random_arrays
from tests.support.variants import ADAM, ADAMW, RMSPROP, SGD


def test_state_starts_as_the_rule_says_in_the_parameters_shapes(device, variant, dtype, storage):
    state = Model(device, variant, random_arrays(0, dtype), **storage).optimizer.state()
    expected = {"step": np.zeros((), np.int64)}
    for name, shape in SHAPES.items():
        for key, array in oracle.initial_state(*variant, shape).items():
            expected[f"{key}.{name}"] = array.astype(dtype) if key in variant.slots else array
    if variant.rule == "AdamWScheduleFree":
        expected["mode"] = np.zeros((), np.int64)
    assert bits(state) == bits(expected)
    assert all(type(array) is np.ndarray for array in state.values())


def test_the_keys_of_unnamed_parameters(device):
    state = ADAM([device.put(np.ones(2)), device.put(np.ones(3))]).state()
    assert list(state) == ["step", "exp_avg.0", "exp_avg.1", "exp_avg_sq.0", "exp_avg_sq.1"]


def test_names_may_hold_dots_and_look_like_keys(device):
    names = ["layer.0.weight", "step", "exp_avg.step", "größe"]
    model = Model(device, ADAM, random_arrays(0, shapes=dict.fromkeys(names, (2,))))
    model["step"].gradient = None
    state = model.train(2, checked=True).optimizer.state()
    other = Model(device, ADAM, model.values())
    other.optimizer.load_state(state)
    assert other.outcome() == model.outcome()


def test_a_resumed_run_is_bit_identical(device, variant, dtype, storage):
    model = Model(device, variant, random_arrays(0, dtype), state_storage="paged", page_size=7)
    gradient, model["bias"].gradient = model["bias"].gradient, None
    model.train(2)["bias"].gradient = gradient
    resumed = Model(device, variant, model.values(), **storage)
    resumed.optimizer.load_state(model.optimizer.state())
    assert resumed.train(2).outcome() == model.train(2).outcome()


def test_state_moves_between_backends(device, rule):
    host = Model(Cpu(), rule).train(2)
    model = Model(device, rule, host.values())
    model.optimizer.load_state(host.optimizer.state())
    assert model.outcome() == host.outcome()
    host.optimizer.load_state(model.train(1, checked=True).optimizer.state())
    assert host.outcome()[1] == model.outcome()[1]


def test_state_is_copied_both_ways(device, rule, storage):
    a, b = Model(device, rule, **storage).train(1), Model(device, rule, **storage)
    before, state = a.outcome(), a.optimizer.state()
    b.optimizer.load_state(state)
    b.train(1)
    assert bits(state) == before[1]
    after = b.outcome()
    for array in state.values():
        array[...] = 7
    assert (a.outcome(), b.outcome()) == (before, after)


def test_state_is_matched_by_name(device, rule):
    a = Model(device, rule, random_arrays(0, shapes={"a": (3,), "b": (3,)})).train(2)
    b = Model(device, rule, dict(reversed(a.values().items())))
    b.optimizer.load_state(dict(reversed(a.optimizer.state().items())))
    assert b.outcome() == a.outcome()


def test_loading_replaces_every_count(device):
    model = Model(device, ADAM)
    fresh = model.optimizer.state()
    model["bias"].gradient = None
    model.train(2).optimizer.load_state(fresh)
    assert model.outcome()[1] == bits(fresh)


@pytest.mark.parametrize(
    "form",
    [
        lambda array: array.astype(np.float64),
        lambda array: array.astype(">f4"),
        lambda array: array.copy("F"),
        lambda array: np.flip(np.flip(array).copy()),
    ],
    ids=["float64", "byte-swapped", "fortran", "reversed"],
)
def test_state_loads_from_any_layout_and_float_type(device, storage, form):
    state, model = Model(device, ADAM).train(1).optimizer.state(), Model(device, ADAM, **storage)
    model.optimizer.load_state({key: form(array) for key, array in state.items()} | {"step": 1})
    assert model.outcome()[1] == bits(state)


@pytest.mark.parametrize(
    ("key", "entry", "match"),
    [
        ("step", None, "lacks 'step'"),
        ("exp_avg_sq.bias", None, "lacks 'exp_avg_sq.bias'"),
        ("exp_avg.empty", None, "lacks 'exp_avg.empty'"),
        ("exp_avg.typo", np.zeros(5), "'exp_avg.typo'"),
        ("max_exp_avg_sq.bias", np.zeros(5), "'max_exp_avg_sq.bias'"),
        ("step.typo", 1, "'step.typo'"),
        ("step.", 1, "'step.'"),
        (3, 1, "key"),
        ("exp_avg.bias", np.zeros(6), "shape"),
        ("exp_avg.matrix", np.zeros((19, 7)), "shape"),
        ("exp_avg.bias", np.zeros(5, int), "int64"),
        ("exp_avg.bias", np.float32([0, 0, 0, 0, np.nan]), "element 4 of the exp_avg of 'bias'"),
        ("exp_avg_sq.scalar", np.float32(np.inf), "'scalar' is inf"),
        ("exp_avg_sq.scalar", np.float32(-1e-45), "'scalar' is -1"),
        ("exp_avg.scalar", np.float64(1e39), "'scalar'"),
        *(("step", bad, "'step'") for bad in (-1, 1.5, 2**63, 2**64, np.ones(2, int))),
        ("step.bias", -1, "'step.bias'"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_state_is_refused_whole(device, storage, key, entry, match):
    model = Model(device, ADAM, **storage)
    state = model.train(1).optimizer.state() | {key: entry}
    model.train(1)
    with model.refuses(InvalidArgumentError, match):
        model.optimizer.load_state({k: v for k, v in state.items() if v is not None})


@pytest.mark.parametrize(
    ("rule", "slot"), [(ADAMW.using(amsgrad=True), "max_exp_avg_sq"), (RMSPROP, "square_avg")]
)
def test_no_second_moment_may_be_negative(device, rule, slot):
    model = Model(device, rule)
    with model.refuses(InvalidArgumentError, slot):
        model.optimizer.load_state(model.optimizer.state() | {f"{slot}.scalar": -1.0})


def test_another_rules_state_is_refused(device):
    model = Model(device, SGD, momentum=0.9)
    with model.refuses(InvalidArgumentError, "exp_avg"):
        model.optimizer.load_state(Model(device, ADAM).optimizer.state())
