"""A step of Muon that fails changes nothing, wherever it fails."""

import numpy as np
import pytest

import pyrift
from tests.support.model import Model, random_arrays
from tests.support.muon import MuonModel, before_each_product
from tests.support.variants import ADAMW

SHAPES = {"wide": (3, 8), "square": (4, 4)}


def trained(device, dtype=np.float32, **options):
    model = MuonModel(device, random_arrays(0, dtype, SHAPES), iterations=3, **options).train(1)
    model.randomize_gradients(1)
    return model


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, ZeroDivisionError])
@pytest.mark.parametrize("options", [{"state_precision": "int8"}, {"validation": "none"}], ids=str)
def test_an_exception_in_any_product_comes_out_as_itself(device, error, options):
    model, twin = trained(device, **options), trained(device, **options)
    with before_each_product(lambda: None) as products:
        twin.optimizer.step()
    assert len(products) in (19, 20)  # the first in bfloat16, whose rounds are shorter
    for doomed in range(len(products)):

        def fail(doomed=doomed):
            if len(taken) == doomed:
                raise error("in a product")

        with before_each_product(fail) as taken, model.refuses(error, "in a product"):
            model.optimizer.step()
    model.optimizer.step()
    assert model.outcome() == twin.outcome()


def test_no_memory_for_the_workspace(device, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    model = MuonModel(device, random_arrays(0, np.float32, SHAPES), on_nonfinite="skip")
    model.randomize_gradients(0)
    with monkeypatch.context() as patch, model.refuses(MemoryError, "no room"):
        patch.setattr("pyrift._arrays.library.Library.allocate_scratch", fail)
        model.optimizer.step()
    model.checked_step()


def test_a_failed_product_leaves_a_partner_alone_too(device):
    def fail():
        raise KeyboardInterrupt("Ctrl-C")

    model, partner = trained(device), Model(device, ADAMW, maximum_gradient_norm=None)
    partner.randomize_gradients(0)
    before = partner.snapshot()
    with (
        before_each_product(fail),
        model.refuses(KeyboardInterrupt, "Ctrl-C"),
    ):
        pyrift.step_together([partner.optimizer, model.optimizer])
    assert partner.snapshot() == before


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_gradient_is_refused_before_any_product(device, bad):
    model = trained(device)
    model.write_gradients({"square": np.float32(bad)})
    with (
        before_each_product(lambda: None) as products,
        model.refuses(pyrift.NonFiniteError, "gradient of 'square'"),
    ):
        model.optimizer.step()
    assert not products


def test_an_iteration_that_diverges_is_refused(device, dtype):
    model = trained(device, dtype)
    model.optimizer.iterations, model.optimizer.coefficient_c = 9, 100
    with model.refuses(pyrift.NonFiniteError, "direction of 'wide' is not finite"):
        model.optimizer.step()


def test_an_iteration_that_diverges_is_skipped(device):
    model = trained(device, on_nonfinite="skip")
    model.optimizer.iterations, model.optimizer.coefficient_c = 9, 100
    before = model.outcome()
    assert model.optimizer.step().skipped
    assert model.outcome() == before


def test_a_momentum_that_would_overflow_is_refused(device):
    model = trained(device)
    with model.refuses(pyrift.NonFiniteError, "momentum would overflow"):
        model.optimizer.step(gradient_scale=1e60)


@pytest.mark.parametrize(("dtype", "rate"), [(np.float16, 1e6), (np.float32, 1e40)])
def test_a_value_that_would_overflow_is_refused(device, dtype, rate):
    model = trained(device, dtype, weight_decay=0)
    model.optimizer.learning_rate = rate
    with model.refuses(pyrift.NonFiniteError, "value of 'wide' would overflow"):
        model.optimizer.step()


def test_a_signal_handler_can_save_a_checkpoint_within_a_product(device, tmp_path):
    model, twin, resumed = (trained(device) for _ in range(3))
    resumed.train(1)

    def save():
        if len(products) == 7:
            pyrift.save_checkpoint(tmp_path / "saved", model.parameters, model.optimizer)

    with before_each_product(save) as products:
        model.optimizer.step()
    pyrift.load_checkpoint(tmp_path / "saved", resumed.parameters, resumed.optimizer)
    assert resumed.outcome() == twin.outcome()
    twin.optimizer.step()
    assert model.outcome() == twin.outcome()


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer: optimizer.step(),
        lambda optimizer: pyrift.step_together([optimizer]),
        lambda optimizer: setattr(optimizer, "iterations", 1),
        lambda optimizer: optimizer.load_state(optimizer.state()),
        lambda optimizer: optimizer.zero_gradients(),
    ],
)
def test_a_change_within_a_product_is_refused(device, change):
    model = trained(device)
    with (
        before_each_product(lambda: change(model.optimizer)),
        model.refuses(pyrift.InvalidArgumentError, "in the middle of a step"),
    ):
        model.optimizer.step()


def test_closing_within_a_product_lets_the_step_finish(device):
    model, twin = trained(device), trained(device)
    with before_each_product(model.optimizer.close):
        model.optimizer.step()
    twin.optimizer.step()
    assert all((model.values()[name] == value).all() for name, value in twin.values().items())
