"""What only a real GPU can show: streams that run out of step with the host and each other."""

import importlib

import pytest
import torch

import pyrift

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (pyrift.backend_available("cuda") and torch.cuda.is_available()),
        reason="needs an NVIDIA GPU, and torch built for it",
    ),
]

SIZE = 1 << 20


def write_late(gradient, number):
    """Queues the write behind about 50 ms of waiting, on the current stream."""
    torch.cuda._sleep(100_000_000)
    gradient.fill_(number)


@pytest.fixture
def parameter():
    made = pyrift.Parameter(torch.zeros(SIZE, device="cuda"), torch.zeros(SIZE, device="cuda"))
    torch.cuda.synchronize()
    return made


def assert_all(tensor, number):
    torch.cuda.synchronize()
    assert tensor.min().item() == tensor.max().item() == number


@pytest.mark.parametrize("passed", [False, True])
@pytest.mark.parametrize("validation", ["full", "none"])
def test_a_step_follows_the_current_stream(parameter, passed, validation):
    optimizer = pyrift.SGD([parameter], learning_rate=1, validation=validation)
    with torch.cuda.stream(torch.cuda.Stream()):
        write_late(parameter.gradient, 2)
        optimizer.step([parameter.gradient] if passed else None)
    assert_all(parameter.value, -2)


@pytest.mark.parametrize("writer", ["chosen", "current"])
def test_a_chosen_stream_is_ordered_with_the_current_one(parameter, writer):
    streams = {"chosen": torch.cuda.Stream(), "current": torch.cuda.Stream()}
    optimizer = pyrift.SGD([parameter], learning_rate=1, validation="none")
    optimizer.stream = streams["chosen"]
    with torch.cuda.stream(streams[writer]):
        write_late(parameter.gradient, 2)
    with torch.cuda.stream(streams["current"]):
        optimizer.step()
        seen = parameter.value.clone()
    assert_all(seen, -2)


def test_steps_on_different_streams_keep_their_order(parameter):
    optimizer = pyrift.SGD([parameter], learning_rate=1, momentum=0.5, validation="none")
    first, second = torch.zeros(SIZE, device="cuda"), torch.ones(SIZE, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        write_late(first, 4)
        optimizer.step([first])
    with torch.cuda.stream(torch.cuda.Stream()):
        optimizer.step([second])
    assert set(optimizer.state()["momentum_buffer.0"]) == {3}
    assert_all(parameter.value, -7)


@pytest.mark.parametrize("count", [3, 3000])
def test_queued_steps_each_keep_their_own_tables(count):
    values = list(torch.zeros(count, 64, device="cuda"))
    optimizer = pyrift.SGD(values, validation="none")
    batches = [list(torch.full((count, 64), float(n), device="cuda")) for n in (1, 10, 100)]
    torch.cuda._sleep(100_000_000)
    for rate, gradients in zip((1, 2, 3), batches, strict=True):
        optimizer.learning_rate = rate
        optimizer.step(gradients)
    assert_all(torch.stack(values), -321)


def test_gradients_from_another_library_and_stream(parameter):
    cupy = importlib.import_module("cupy")
    optimizer = pyrift.SGD([parameter.value], learning_rate=1)
    with cupy.cuda.Stream(non_blocking=True) as side:
        gradient = cupy.from_dlpack(parameter.gradient)
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            write_late(parameter.gradient, 2)
        optimizer.step([gradient])
    assert_all(parameter.value, -2)


def test_clipping_follows_the_current_stream(parameter):
    with torch.cuda.stream(torch.cuda.Stream()):
        write_late(parameter.gradient, 2)
        assert pyrift.clip_gradient_norm([parameter], 1024) == 2048
    assert_all(parameter.gradient, 1)


def test_a_tensor_beyond_32_bit_indices():
    value = torch.zeros(2**31 + 5, device="cuda")
    gradient = torch.ones_like(value)
    stats = pyrift.SGD([value], learning_rate=1).step([gradient])
    assert stats.gradient_norm == pytest.approx((2**31 + 5) ** 0.5, rel=1e-12)
    assert_all(value, -1)
    gradient[-1] = torch.nan
    with pytest.raises(pyrift.NonFiniteError, match=f"element {2**31 + 4} "):
        pyrift.SGD([value]).step([gradient])


def test_state_that_does_not_fit_is_a_memory_error():
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    value = torch.zeros(int(0.4 * free) // 4, device="cuda")
    with pytest.raises(MemoryError):
        pyrift.Adam([value])
    assert pyrift.SGD([value]).step([None]).step == 1
    del value
    torch.cuda.empty_cache()
