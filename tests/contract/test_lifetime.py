"""Closing, keeping arrays alive, and sharing an optimizer between threads."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyrift import GradientAccumulator, InvalidArgumentError, Parameter
from tests.support.model import Model, random_arrays
from tests.support.variants import ADAM, SGD


def test_after_closing_every_use_is_an_error(device, rule):
    model = Model(device, rule).train(1)
    state, group = model.optimizer.state(), model.optimizer.groups[0]
    with pytest.raises(KeyError), model.optimizer as optimizer:
        raise KeyError
    optimizer.close()
    assert optimizer.closed
    for name in dir(optimizer):
        if not name.startswith("_") and name not in ("close", "closed", "averaged_parameters"):
            with pytest.raises(InvalidArgumentError, match="closed"):
                getattr(optimizer, name)(*[state] * (name == "load_state"))
    for use in (
        optimizer.__enter__,
        optimizer.averaged_parameters().__enter__,
        lambda: group.weight_decay,
        lambda: setattr(optimizer, "learning_rate", 1),
    ):
        with pytest.raises(InvalidArgumentError, match="closed"):
            use()


def test_an_optimizer_cannot_be_copied(device):
    optimizer = Model(device, ADAM).optimizer
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="state"):
            duplicate(optimizer)


def test_the_optimizer_keeps_its_arrays_alive(device):
    listed = [Parameter(device.put(np.ones(1000)), device.put(np.full(1000, 2.0)))]
    optimizer = SGD(listed)
    listed.clear()
    gc.collect()
    newcomers = [device.put(np.full(1000, 7.0)) for _ in range(4)]
    assert optimizer.step().gradient_norm == pytest.approx(2 * 1000**0.5)
    assert all((device.get(array) == 7).all() for array in newcomers)


def test_threads_that_share_an_optimizer_take_turns(device):
    values = random_arrays(0, shapes={"p": (20_000,)})
    shared, serial = Model(device, ADAM, values), Model(device, ADAM, values)
    gradients = [device.put(values["p"])]

    def step_and_read(_):
        step = shared.optimizer.step(gradients).step
        assert shared.optimizer.state()["step"] >= step
        return step

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(step_and_read, range(24))) == list(range(1, 25))
    for _ in range(24):
        serial.optimizer.step(gradients)
    assert shared.outcome() == serial.outcome()


def test_closing_beside_other_threads_steps(device):
    value, gradient = device.put(np.zeros(20_000)), device.put(np.ones(20_000))
    optimizer = SGD([value], learning_rate=1, momentum=1e-30)

    def step_or_close(turn):
        try:
            return optimizer.close() if turn == 12 else optimizer.step([gradient])
        except InvalidArgumentError:
            return None

    with ThreadPoolExecutor(4) as pool:
        steps = sum(stats is not None for stats in pool.map(step_or_close, range(24)))
    assert steps >= 9
    assert (device.get(value) == -steps).all()


def test_threads_that_share_an_accumulator_take_turns(device):
    accumulator = GradientAccumulator([device.put(np.zeros(20_000))])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(accumulator.add, [[device.put(np.full(20_000, i / 2))] for i in range(17)]))
    np.testing.assert_allclose(device.get(accumulator.mean()["0"]), 4, rtol=1e-14)


def test_an_owner_in_a_cycle_can_use_its_optimizer_as_it_is_collected(device):
    steps = []

    class Trainer:
        def __del__(self):
            steps.append(self.optimizer.step([device.put(np.ones(1000))]).step)

    trainer = Trainer()
    trainer.optimizer, trainer.itself = ADAM([device.put(np.ones(1000))]), trainer
    release = trainer.optimizer._release
    del trainer
    gc.collect()
    assert steps == [1]
    assert not release.alive


def test_an_optimizer_that_its_parameters_refer_to_is_collected(device):
    class Owned(Parameter):
        pass

    parameter = Owned(device.put(np.ones(3)), device.put(np.ones(3)))
    parameter.optimizer = ADAM([parameter])
    optimizer = weakref.ref(parameter.optimizer)
    del parameter
    gc.collect()
    assert optimizer() is None


def test_closing_in_mid_step_refuses_the_step(device):
    value = device.put(np.ones(1000))
    optimizer = ADAM([value])

    def gradients():  # as a signal handler could
        optimizer.close()
        yield device.put(np.ones(1000))

    with pytest.raises(InvalidArgumentError):
        optimizer.step(gradients())
    assert (device.get(value) == 1).all()
    assert not optimizer._release.alive
