"""The arrays that an optimizer takes, refuses and is pointed at between steps."""

import itertools

import numpy as np
import pytest

import pyrift
from pyrift import Group, InvalidArgumentError, NonFiniteError, Parameter
from tests.support.model import Model, bits, random_arrays
from tests.support.variants import ADAM, SGD


def laid_out(array, order):
    """An equal array whose axes lie in memory in `order`."""
    return array.transpose(order).copy().transpose(np.argsort(order))


def spread(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


GRADIENT_FORMS = {
    "fortran": np.asfortranarray,
    "permuted": lambda array: laid_out(array, (1, 0, 2)),
    "sliced": spread,
    **{name: lambda array, name=name: array.astype(name) for name in ("f2", "f4", "f8")},
    "sliced f8": lambda array: spread(array.astype("f8")),
}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_any_dense_layout_gives_the_same_values_and_state(device, order, storage):
    values = random_arrays(0, shapes={"p": (2, 3, 4)})
    model = Model(device, SGD, {"p": laid_out(values["p"], order)}, momentum=0.9, **storage)
    plain = Model(device, model.variant, values).train(1)
    model.optimizer.load_state(plain.optimizer.state())
    device.write(model["p"].value, plain.values()["p"])
    assert model.train(2).outcome() == plain.train(2).outcome()


@pytest.mark.parametrize("form", GRADIENT_FORMS)
@pytest.mark.parametrize("order", ["C", "F"])
def test_gradients_of_any_layout_and_float_type(device, dtype, order, form):
    value, gradient = random_arrays(0, dtype, dict.fromkeys("pg", (2, 3, 4))).values()
    model = Model(device, ADAM, {"p": value.copy(order)})
    model.checked_step({"p": device.put(GRADIENT_FORMS[form](gradient))})
    model["p"].gradient = device.put(GRADIENT_FORMS[form](gradient))
    model.checked_step()
    model.write_gradients({"p": -gradient})
    model.checked_step()


def test_a_fortran_gradient_meets_the_right_elements(device):
    value, gradient = device.put(np.zeros((2, 3), np.float32)), np.float32([[1, 2, 3], [4, 5, 6]])
    SGD([value], learning_rate=1).step([device.put(np.asfortranarray(gradient))])
    assert (device.get(value) == -gradient).all()


def test_a_sliced_gradient_is_zeroed_only_within_its_view_and_only_on_success(device):
    base = np.ones(4, np.float32)
    whole, sliced = device.put_together(base, base[::2])
    model = Model(device, SGD, {"p": np.zeros(2, np.float32)})
    model["p"].gradient = sliced
    model.checked_step()
    assert device.get(whole).tolist() == [0, 1, 0, 1]
    model.write_gradients({"p": np.float32([1, np.nan])})
    with model.refuses(NonFiniteError, "element 1"):
        model.optimizer.step()
    model.optimizer.zero_gradients()
    assert device.get(whole).tolist() == [0, 1, 0, 1]


def test_gradients_that_are_only_read_may_overlap_or_be_broadcast(device):
    model = Model(device, SGD, random_arrays(0, shapes=dict.fromkeys("abc", (4,))))
    base = np.arange(4, dtype=np.float32)
    shared, broadcast = device.put_together(base, np.broadcast_to(base[1:2], (4,)))
    model.checked_step({"a": shared, "b": shared, "c": broadcast})


def test_parameters_and_gradients_come_by_name_or_in_order(device, rule):
    expected = Model(device, rule)
    expected.write_gradients(random_arrays(1))
    expected.optimizer.step()
    gradients = {name: device.put(g) for name, g in random_arrays(1).items()}
    for listed, passed in [
        (dict, dict(reversed(gradients.items()))),
        (dict, list(gradients.values())),
        (lambda values: iter(values.values()), iter(gradients.values())),
        (lambda values: [Group(values)], gradients),
    ]:
        values = {name: device.put(value) for name, value in random_arrays(0).items()}
        rule(listed(values)).step(passed)
        assert bits({name: device.get(v) for name, v in values.items()}) == expected.outcome()[0]


def test_the_default_gradient(device, dtype):
    value = device.put(np.ones((2, 3), dtype, order="F"))
    parameter = Parameter(value)
    assert parameter.value is value
    if device.backend == "cpu":
        assert bits({0: device.get(parameter.gradient)}) == bits({0: np.zeros((2, 3), dtype)})
    else:
        assert parameter.gradient is None


def test_a_parameter_without_a_gradient_is_left_alone(device, rule):
    model = Model(device, rule, weight_decay=0.1).train(1)
    value, state, gradient = model.values()["bias"], model.optimizer.state(), model["bias"].gradient
    model["bias"].gradient = None
    model.train(1, checked=True).checked_step({"scalar": device.put(np.float32(1))})
    after = model.optimizer.state()
    assert (model.values()["bias"] == value).all()
    assert all((after[f"{slot}.bias"] == state[f"{slot}.bias"]).all() for slot in rule.slots)
    assert (after["step"], after["step.bias"], after["step.matrix"]) == (3, 1, 2)
    assert "step.scalar" not in after
    model["bias"].gradient = gradient
    model.train(1, checked=True)


def test_each_parameter_counts_its_own_steps(device):
    a, b, one = (device.put(np.float32([number])) for number in (0, 0, 1))
    optimizer = ADAM([a, b], learning_rate=0.1, maximum_gradient_norm=None)
    optimizer.step([one, None])
    optimizer.step([one, one])
    assert [device.get(a).item(), device.get(b).item()] == pytest.approx([-0.2, -0.1])


def test_rebinding_moves_the_step_to_the_new_arrays(device, rule):
    model = Model(device, rule).train(1)
    model.randomize_gradients(9)
    old = {"value": model["matrix"].value, "gradient": model["matrix"].gradient}
    before = {role: device.get(array) for role, array in old.items()}
    model["matrix"].value, model["matrix"].gradient = map(device.put, before.values())
    assert model.train(1).outcome() == Model(device, rule).train(2).outcome()
    assert bits({role: device.get(array) for role, array in old.items()}) == bits(before)


@pytest.mark.parametrize(
    ("role", "array", "match"),
    [
        ("gradient", np.ones((19, 7), np.float32), "shape"),
        ("gradient", np.ones((7, 19), np.int32), "int32"),
        ("gradient", np.broadcast_to(np.float32(1), (7, 19)), "broadcast"),
        ("value", np.ones((19, 7), np.float32), "shape"),
        ("value", np.ones((7, 19), np.float64), "float64"),
        ("value", np.ones((7, 19), np.float32, order="F"), "strides"),
        ("value", "gradient", "memory"),
        ("gradient", "value", "memory"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_bad_rebinding_is_refused_until_it_is_undone(device, role, array, match):
    model = Model(device, ADAM).train(1)
    parameter = model["matrix"]
    good = getattr(parameter, role)
    setattr(parameter, role, getattr(parameter, array) if type(array) is str else device.put(array))
    for _ in range(2):
        with model.refuses(InvalidArgumentError, f"'matrix'.*{match}"):
            model.optimizer.step()
    setattr(parameter, role, good)
    assert model.train(1).outcome() == Model(device, ADAM).train(2).outcome()


def test_bad_passed_gradients_are_refused(device):
    model = Model(device, ADAM)
    model.randomize_gradients(0)
    good = device.put(np.ones(5, np.float32))
    for gradients, match in [
        ({"bias": good, "typo": good}, "no parameter named 'typo'"),
        ([good], "1 gradients were given for 4"),
        ({"matrix": good}, "'matrix' has shape"),
        ({"bias": device.put(np.ones((5, 1), np.float32))}, "'bias' has shape"),
        ({"bias": device.put(np.ones(5, np.int64))}, "'bias' is int64"),
        ({"bias": device.put(np.ones(5, np.complex64))}, "'bias' is complex64"),
        ({"bias": model["bias"].value}, "'bias'.*share memory"),
        (3, "mapping or a sequence"),
    ]:
        with model.refuses(InvalidArgumentError, match):
            model.optimizer.step(gradients)


def test_plain_arrays_need_passed_gradients(device):
    with pytest.raises(InvalidArgumentError, match="pass them"):
        SGD([device.put(np.ones(2))]).step()


def test_construction_refuses_bad_lists(device):
    a, b = device.put(np.ones(4)), device.put(np.ones(4))
    for parameters, match in [
        ([], "at least one"),
        ([Group([])], "at least one"),
        ({"": a}, "name"),
        ({1: a}, "name"),
        ({"a\0b": a}, "name"),
        ([Group({"w": a}), Group({"w": b})], "'w'"),
        ([Group([a]), b], "only groups"),
        ({"w": None}, "'w'"),
        ({"w": [1.0]}, "'w'"),
        (None, "mapping or a sequence"),
        ({"w": device.put(np.ones(4, np.int32))}, "'w' is int32"),
        ({"w": device.put(np.ones(4)[::2])}, "'w' is not dense"),
        ({"w": device.put(np.ones((3, 4))[:, :2])}, "'w' is not dense"),
        ({"w": device.put(np.broadcast_to(1.0, (3,)))}, "'w' is not dense"),
        ({"w": Parameter(a, device.put(np.ones((2, 2))))}, "'w' has shape"),
    ]:
        with pytest.raises(InvalidArgumentError, match=match):
            ADAM(parameters)


@pytest.mark.parametrize("validation", ["gradients", "none"])
def test_only_full_validation_refuses_an_infinite_value(device, validation):
    value = device.put(np.array([1, np.inf]))
    SGD([value], learning_rate=1, validation=validation).step([device.put(np.ones(2))])
    assert device.get(value).tolist() == [0, np.inf]


@pytest.mark.parametrize(
    ("role", "validation"),
    [("value", "full"), ("gradient", "full"), ("gradient", "gradients"), ("gradient", "none")],
)
def test_construction_refuses_nonfinite_arrays(device, role, validation):
    arrays = {"value": np.ones(2), "gradient": np.ones(2)} | {role: np.array([1, np.inf])}
    with pytest.raises(NonFiniteError, match=f"element 1 of the {role} of 'w' is inf"):
        SGD({"w": Parameter(*map(device.put, arrays.values()))}, validation=validation)


def test_written_memory_may_touch_but_not_overlap(device):
    base = np.ones(8, np.float32)
    views = base[:4], base[3:7], base[4:], base[::2], base[1::2]
    first, middle, last, even, odd = device.put_together(*views)
    x, y = (device.put(np.ones(4, np.float32)) for _ in range(2))
    for a, b in [
        (first, first),
        (first, middle),
        (Parameter(x, first), middle),
        (Parameter(x, first), Parameter(y, middle)),
        (Parameter(x, even), Parameter(y, even)),
        (Parameter(x, even), last),
    ]:
        with pytest.raises(InvalidArgumentError, match="share memory") as refusal:
            ADAM({"a": a, "b": b})
        assert "'a'" in str(refusal.value) and "'b'" in str(refusal.value)
    ADAM([first, last]).step([x, y])
    ADAM([Parameter(x, even), Parameter(y, odd)]).step()


def test_host_and_device_arrays_do_not_mix(device):
    here, host = device.put(np.ones(3)), np.ones(3)
    calls = [
        lambda: SGD([here, host]),
        lambda: SGD([Parameter(here, host)]),
        lambda: SGD([here]).step([host]),
        lambda: SGD([host]).step([here]),
        lambda: pyrift.clip_gradient_norm([host, here], 1),
        lambda: pyrift.GradientAccumulator([here]).add([host]),
    ]
    for call in calls:
        if device.backend == "cpu":
            call()  # whatever its library, it is host memory
        else:
            with pytest.raises(InvalidArgumentError, match="is on"):
                call()
            assert (host == 1).all() and (device.get(here) == 1).all()
