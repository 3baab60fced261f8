"""The core's Muon with torch's products: each type, torch's modes, streams and a real Ctrl-C."""

import math
import os
import signal

import numpy as np
import pytest
import torch

import pyrift
from pyrift._optimizer import multiplier
from tests.reference import muon_oracle
from tests.support.devices import Torch
from tests.support.model import random_arrays
from tests.support.muon import MuonModel, before_each_product, relative_error, spectrum


@pytest.fixture
def quick_products(monkeypatch):
    """Few CPUs multiply 16-bit types at any speed. Summing in float32 gives the same rounding."""

    def multiply(products, a, b, out):
        return own(products, a, b, out) if out.is_cuda else out.copy_(a.float() @ b.float())

    own = multiplier._multiply
    monkeypatch.setattr(multiplier, "_multiply", multiply)


def direction_for(place, gradient, product_type, options, **tuning):
    settings = {"learning_rate": 1, "weight_decay": 0, "momentum": 0} | options
    model = MuonModel(Torch(place), {"w": np.zeros(gradient.shape, np.float32)}, **settings)
    model.multiply_with(product_type, **tuning)
    model.write_gradients({"w": gradient})
    model.optimizer.step()
    return -model.values()["w"].astype(np.float64)


@pytest.mark.usefixtures("quick_products")
@pytest.mark.parametrize("least_panel", [0, 32])
@pytest.mark.parametrize("shape", [(2, 128, 128), (2, 128, 512), (2, 384, 128), (4, 16, 768)])
@pytest.mark.parametrize(
    ("product_type", "allowed"), [("bfloat16", 0.02), ("float16", 0.005), ("float32", 0.004)]
)
def test_each_type_is_near_the_float64_iteration(place, product_type, allowed, shape, least_panel):
    gradient, options = np.random.default_rng(0).standard_normal(shape), {"stacked": True}
    found = direction_for(place, gradient, product_type, options, least_panel=least_panel)
    assert relative_error(found, muon_oracle.direction(gradient, options)) < allowed


@pytest.mark.usefixtures("quick_products")
@pytest.mark.parametrize("iterations", [5, 12])
@pytest.mark.parametrize("polar_express", [False, True])
@pytest.mark.parametrize("product_type", ["bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(1, 8), (2, 16), (4, 4), (4, 32), (16, 64)])
def test_no_spectrum_makes_a_narrow_type_diverge(
    place, shape, product_type, polar_express, iterations
):
    rng = np.random.default_rng(0)
    gradients = np.stack([spectrum(rng, shape, decay) for decay in rng.uniform(0, 3, 300) ** 2])
    gradients[0] = np.eye(1, gradients[0].size).reshape(shape)  # all rounding errors are in line
    options = {"stacked": True, "polar_express": polar_express, "iterations": iterations}
    found = direction_for(place, gradients, product_type, options)
    assert np.linalg.norm(found, 2, axis=(1, 2)).max() < 1.3


@pytest.mark.usefixtures("quick_products")
@pytest.mark.parametrize("decay", [0, 0.5, 1, 2])
@pytest.mark.parametrize(
    ("shape", "ratio"), [((16, 256), 1.25), ((48, 192), 1.35), ((128, 512), 1.25)]
)
def test_bfloat16_is_about_as_exact_as_torchs(place, shape, ratio, decay):
    """torch never rounds the square of X X' by itself, which shows most at a side near 48."""
    rng, options = np.random.default_rng(0), {"stacked": True}
    draws = range(2**16 // math.prod(shape))
    gradients = np.stack(
        [spectrum(rng, shape, decay) if decay else rng.standard_normal(shape) for _ in draws]
    )
    theirs = torch.zeros(gradients.shape, device=place)
    matrices = list(theirs)
    for matrix, gradient in zip(matrices, gradients, strict=True):
        matrix.grad = torch.tensor(gradient, dtype=torch.float32, device=place)
    torch.optim.Muon(matrices, lr=1, momentum=0).step()
    exact = muon_oracle.direction(gradients, options)
    ours = relative_error(direction_for(place, gradients, "bfloat16", options), exact)
    assert ours < ratio * relative_error(-theirs.cpu().numpy(), exact)


def small_model(place):
    model = MuonModel(Torch(place), random_arrays(0, np.float32, {"a": (8, 32), "b": (2, 8, 8)}))
    model.randomize_gradients(0)
    return model


@pytest.mark.parametrize("mode", ["inference", "autocast"])
def test_torchs_modes_change_nothing(place, mode):
    model, twin = small_model(place), small_model(place).train(2)
    with torch.inference_mode() if mode == "inference" else torch.autocast(place):
        model.optimizer.step()
    assert model.train(1).outcome() == twin.outcome()


def test_a_signal_that_arrives_in_a_product_changes_nothing(place):
    model = small_model(place)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    with (
        before_each_product(lambda: os.kill(os.getpid(), signal.SIGINT)),
        model.refuses(KeyboardInterrupt, None),
    ):
        model.optimizer.step()
    model.checked_step()


@pytest.mark.gpu
@pytest.mark.parametrize("is_default", [False, True])
def test_products_run_on_the_optimizers_stream(gpu, is_default):
    model, twin, side = small_model(gpu), small_model(gpu).train(1), torch.cuda.Stream()
    torch.cuda.synchronize()
    own, other = (torch.cuda.default_stream(), side)[:: 1 if is_default else -1]
    model.optimizer.stream, seen = own, set()
    with (
        torch.cuda.stream(other),
        before_each_product(lambda: seen.add(torch.cuda.current_stream().cuda_stream)),
    ):
        model.optimizer.step()
    torch.cuda.synchronize()
    assert seen == {own.cuda_stream} and model.outcome() == twin.outcome()


@pytest.mark.gpu
def test_a_matrix_large_enough_for_panels_on_a_gpu(gpu):
    gradient = torch.randn(3072, 5120, device=gpu)
    ours, exact = torch.zeros_like(gradient), gradient.double() / gradient.double().norm()
    pyrift.Muon([ours], learning_rate=1, momentum=0).step([gradient])
    for _ in range(5):
        gram = exact @ exact.T
        exact = 3.4445 * exact + (2.0315 * gram @ gram - 4.775 * gram) @ exact
    assert (ours + exact).norm() < 0.006 * exact.norm()
