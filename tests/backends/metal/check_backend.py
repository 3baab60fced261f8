"""What only Metal does, beyond the contract. This runs on a Mac, and in emulation."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import pyrift
from pyrift import InvalidArgumentError
from pyrift._arrays.views import METAL
from pyrift._ffi.native import check, ffi, lib, new_struct, query
from tests.backends.metal import arrays
from tests.reference import oracle
from tests.support.devices import Cpu
from tests.support.model import Model, random_arrays
from tests.support.variants import ADAM, SGD

DEVICE = arrays.MetalDevice()
PART_SIZE = 1 << 22  # elements per dispatch


@pytest.mark.parametrize("spread", [0, 3, 60])
@pytest.mark.parametrize("exponent", [-145, -126, -70, 0, 70, 127])
def test_the_norm_has_doubles_accuracy_at_every_scale(exponent, spread):
    rng = np.random.default_rng(0)
    exponents = exponent - spread * rng.random(5000) ** 0.1
    gradient = np.float32(rng.uniform(-2, 2, 5000) * np.exp2(exponents))
    gradient[4321] = np.float32(np.ldexp(2 - 2.0**-23, exponent))
    norm = pyrift.global_gradient_norm([DEVICE.put(gradient)])
    assert norm == pytest.approx(oracle.norm([gradient]), rel=1e-10, abs=0)


def test_the_largest_squares_do_not_wrap_round():
    gradient = np.full(5000, np.finfo(np.float32).max)
    norm = pyrift.global_gradient_norm([DEVICE.put(gradient)])
    assert norm == pytest.approx(oracle.norm([gradient]), rel=1e-14)


def test_a_tensor_longer_than_one_dispatch():
    """SGD from rest with a unit rate has nothing to round but the formats, which are exact."""
    gradient = np.resize(random_arrays(0, bfloat16, {"p": (1009,)})["p"], PART_SIZE + 100)
    results = []
    for device in (DEVICE, Cpu()):
        rule = SGD.using(learning_rate=1, momentum=0.5, state_precision="int8")
        model = Model(device, rule, {"p": np.ones_like(gradient)})
        model.write_gradients({"p": gradient})
        results.append((model.optimizer.step().gradient_norm, model.outcome()))
        assert not model.gradients()["p"].any()
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-10)
    is_same = results[0][1] == results[1][1]  # too long for pytest to print
    assert is_same


@pytest.mark.parametrize("options", [arrays.PRIVATE, arrays.MANAGED])
def test_unshared_storage_is_refused(options):
    with pytest.raises(InvalidArgumentError, match=r"value of 'w'.*private or managed"):
        ADAM({"w": arrays.empty(4, np.float32, options=options)})


def test_a_rule_with_reductions_is_refused():
    with pytest.raises(InvalidArgumentError, match="Adafactor does not run on the metal backend"):
        pyrift.Adafactor([DEVICE.put(np.ones((2, 2), np.float32))])


def test_losses_and_streams_are_refused():
    array = DEVICE.put(np.ones(4, np.float32))
    with pytest.raises(InvalidArgumentError, match="the metal backend has no losses"):
        pyrift.losses.mse(array, array, out=array)
    with pytest.raises(InvalidArgumentError, match="metal backend take no stream"):
        ADAM([array], stream=1)
    assert (array.get() == 1).all()


def clip_from_c(address, size, dtype=lib.RT_FLOAT32):
    table = ffi.new("rt_array[]", [(address, size, dtype)])
    gradients = new_struct("rt_gradients", arrays=table, count=1, device=METAL)
    return query("double", lib.rt_clip_gradient_norm, gradients, 1)


def test_muon_is_refused():
    with pytest.raises(InvalidArgumentError, match="Muon runs on the CPU and on CUDA, but not on"):
        pyrift.Muon([DEVICE.put(np.ones((2, 2), np.float32))])


def test_a_c_caller_registers_its_buffers():
    array = arrays.to_device(np.float32([7, 3, 4, 7]))
    buffer, address = ffi.cast("void*", array.buffer.object), array.buffer.contents + 4
    arrays.synchronize()
    with pytest.raises(InvalidArgumentError, match="not in the memory of metal:0"):
        clip_from_c(address, 2)
    for _ in range(2):
        assert query("void*", lib.rt_metal_register_buffer, buffer) + 4 == ffi.cast(
            "void*", address
        )
    check(lib.rt_metal_unregister_buffer(buffer))
    for arguments in [(address, 4), (address + 4, 2, lib.RT_FLOAT64)]:
        with pytest.raises(InvalidArgumentError, match="does not lie within one"):
            clip_from_c(*arguments)
    assert clip_from_c(address, 2) == 5
    assert array.get() == pytest.approx([7, 0.6, 0.8, 7])
    check(lib.rt_metal_unregister_buffer(buffer))
    with pytest.raises(InvalidArgumentError, match="not registered"):
        check(lib.rt_metal_unregister_buffer(buffer))
    with pytest.raises(InvalidArgumentError, match="not an MTLBuffer"):
        query("void*", lib.rt_metal_register_buffer, ffi.cast("void*", arrays.GPU))
