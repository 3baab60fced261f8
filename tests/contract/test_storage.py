"""Results depend on no storage kind, page size, length or alignment."""

import numpy as np
import pytest

import pyrift
from pyrift import NonFiniteError, Parameter
from tests.reference import oracle
from tests.support.model import Model, random_arrays
from tests.support.runs import Runs
from tests.support.variants import ADAM, ADAMW


@pytest.mark.parametrize("page_size", [1, 3, 132, 133, 4096, 2**40, 2**64 - 1])
def test_paging_changes_no_result(device, rule, dtype, page_size):
    values = random_arrays(0, dtype)
    paged = Model(device, rule, values, state_storage="paged", page_size=page_size)
    assert paged.train(2).outcome() == Model(device, rule, values).train(2).outcome()
    pages = sum(-(-value.size // page_size) for value in values.values())
    assert paged.optimizer.state_page_count == pages


@pytest.mark.parametrize("page_size", [1, 4099, 2**40])
def test_a_tensor_across_several_slabs(device, page_size):
    """Its 17 MB of state take three of the 8 MiB allocations that pages share."""
    values = random_arrays(0, np.float64, {"before": (5,), "large": (720_001,), "after": (9,)})
    rule = ADAMW.using(amsgrad=True)
    plain = Model(device, rule, values).train(1)
    paged = Model(device, rule, plain.values(), state_storage="paged", page_size=page_size)
    paged.optimizer.load_state(plain.optimizer.state())
    assert paged.train(1).outcome() == plain.train(1).outcome()

    paged.optimizer.maximum_gradient_norm = None
    paged.write_gradients({"large": np.append(np.ones(720_000), 1e200)})
    with paged.refuses(NonFiniteError, "element 720000 of the exp_avg_sq of 'large'"):
        paged.optimizer.step()


@pytest.mark.parametrize("epsilon", [1e-8, 1e-30], ids=["fast", "slow"])
@pytest.mark.parametrize("gradient_type", [np.float32, np.float64])
def test_a_tensor_of_many_tiles_matches_the_oracle(device, dtype, gradient_type, epsilon):
    model = Model(device, ADAM, random_arrays(0, dtype, {"p": (150_001,)}), epsilon=epsilon)
    model["p"].gradient = device.put(np.zeros(150_001, gradient_type))
    assert model.train(2, checked=True).optimizer.slow_step_count == (2 if epsilon < 1e-8 else 0)


def test_many_tensors_of_both_types(device, rule, storage):
    values = random_arrays(0, np.float32, {f"single{i}": (i % 5,) for i in range(150)})
    values |= random_arrays(0, np.float64, {f"double{i}": (i % 7,) for i in range(150)})
    Model(device, rule, values, **storage).train(1, checked=True)


@pytest.fixture(params=[(0, 0), (1, 1), (2, 7), (15, 0)], ids=str)
def runs(request, device, dtype):
    return [Runs(device, dtype, offset, seed) for seed, offset in enumerate(request.param)]


def test_every_length_and_offset_in_a_step(rule, runs):
    values, gradients = runs
    optimizer = rule(map(Parameter, values.arrays, gradients.arrays), maximum_gradient_norm=None)
    norm = optimizer.step().gradient_norm
    assert norm == pytest.approx(oracle.norm([gradients.old]), rel=1e-12)
    assert not gradients.new().any()
    state, zeros = optimizer.state(), dict.fromkeys(rule.slots, 0)
    actual = {slot: np.concatenate([state[f"{slot}.{i}"] for i in range(131)]) for slot in zeros}
    actual["value"] = values.new()
    expected = oracle.update(*rule, values.old, gradients.old, 1, zeros, 1)
    for key, numbers in actual.items():
        assert expected[key].admits(numbers).all(), key


def test_every_length_and_offset_in_the_helpers(device, runs):
    scaled, clamped = runs
    accumulator = pyrift.GradientAccumulator(scaled.arrays)
    accumulator.add(scaled.arrays)
    accumulator.add(clamped.arrays)
    mean = np.concatenate([device.get(array) for array in accumulator.mean().values()])
    assert (mean == (scaled.old + clamped.old) / 2).all()
    norm = pyrift.clip_gradient_norm(scaled.arrays, 1)
    np.testing.assert_allclose(scaled.new(), scaled.old / norm, rtol=3e-7)
    pyrift.clip_gradient_value(clamped.arrays, 0.5)
    assert (clamped.new() == clamped.old.clip(-0.5, 0.5)).all()


def test_every_length_and_offset_has_each_element_checked(device, dtype):
    for length in range(1, 131):
        for element in {0, length // 2, length - 1}:
            gradient = np.ones(length + 1, dtype)[length % 2 :][:length]
            gradient[element] = np.nan
            with pytest.raises(NonFiniteError, match=f"element {element} of"):
                pyrift.clip_gradient_value([device.put(gradient)], 1)
