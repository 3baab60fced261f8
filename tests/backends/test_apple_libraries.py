"""Real MLX and torch MPS arrays. Away from a Mac, MLX's are host arrays, and move the same way."""

import copy
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import pyrift
import pyrift.torch
from pyrift._arrays.libraries import library_of
from pyrift._arrays.reader import locate_plain
from pyrift._arrays.views import METAL
from tests.support import builds
from tests.support.model import random_arrays

mx = pytest.importorskip("mlx.core")

MLX_BACKEND = "metal" if mx.metal.is_available() else "cpu"
SHAPES = {"matrix": (70, 90), "bias": (5,), "scalar": ()}


def assert_trains_as_numpy_does(backend, put, get):
    """Gradients are the library's own results, not yet computed when the step is called."""
    expected, start = random_arrays(0, shapes=SHAPES), random_arrays(0, shapes=SHAPES)
    values = {name: put(value) for name, value in start.items()}
    with pyrift.AdamW(values, learning_rate=0.1) as ours, pyrift.AdamW(expected) as reference:
        reference.learning_rate = 0.1
        assert ours.backend == backend
        for _ in range(5):
            stats = ours.step({name: value * value + 1 for name, value in values.items()})
            usual = reference.step({name: value * value + 1 for name, value in expected.items()})
            assert stats.gradient_norm == pytest.approx(usual.gradient_norm)
    for name, value in values.items():
        np.testing.assert_allclose(get(value + 0), expected[name], atol=1e-5)


def test_mlx_arrays_are_trained_in_place():
    assert_trains_as_numpy_does(MLX_BACKEND, mx.array, np.array)


def test_an_mlx_array_that_is_assigned_to_is_followed():
    value, gradient = mx.zeros(3), mx.zeros(3)
    with pyrift.SGD([pyrift.Parameter(value, gradient)], learning_rate=1) as optimizer:
        for _ in range(2):
            value[0] = 10
            gradient += 2
            optimizer.step()
    assert (value.tolist(), gradient.tolist()) == ([8, -4, -4], [0, 0, 0])


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_mlx_gradients_of_any_layout(dtype):
    value, base = mx.zeros((2, 3), dtype), mx.arange(12, dtype=dtype).reshape(6, 2)
    accumulator = pyrift.GradientAccumulator([value])
    accumulator.add([base[3:].T])
    accumulator.add([mx.broadcast_to(mx.array(2, dtype), (2, 3))])
    pyrift.SGD([value], learning_rate=1, maximize=True).step(accumulator.mean())
    assert value.tolist() == [[4, 5, 6], [4.5, 5.5, 6.5]]
    column = base[:, 1]
    pyrift.clip_gradient_value([column], 4)
    assert column.tolist() == [1, 3, 4, 4, 4, 4]


def step(array, _):
    return partial(pyrift.SGD([array], learning_rate=1).step, [mx.ones(4)])


def zero(array, _):
    return pyrift.SGD([pyrift.Parameter(mx.zeros(4), array)]).zero_gradients


def clip(array, _):
    return partial(pyrift.clip_gradient_value, [array], 1)


def load(array, folder):
    pyrift.save_checkpoint(folder / "run", [np.ones(4, np.float32)])
    return partial(pyrift.load_checkpoint, folder / "run", [array])


def differentiate(array, _):
    if MLX_BACKEND == "metal":
        pytest.skip("Metal has no losses")
    return partial(pyrift.losses.mse, array, mx.ones(4), out=array)


@pytest.mark.parametrize(
    ("prepare", "written"), [(step, 2), (zero, 0), (clip, 1), (load, 1), (differentiate, 1)]
)
def test_writing_to_an_mlx_array_changes_no_other(prepare, written, tmp_path):
    """MLX lets all of these share its memory."""
    array = mx.array([3.0] * 4)
    write = prepare(array, tmp_path)
    others = [copy.deepcopy(array), array[:], array.reshape(-1), array.astype(array.dtype)]
    mx.eval(others)
    not_yet_evaluated = array + 0
    write()
    assert array.tolist() == [written] * 4
    assert [other.tolist() for other in [*others, not_yet_evaluated]] == [[3] * 4] * 5


def test_mlx_layers_that_are_copies_of_one_train_apart():
    first = mx.zeros(2)
    second = copy.deepcopy(first)
    optimizer = pyrift.SGD([first, second], learning_rate=1)
    optimizer.step([mx.ones(2), None])
    assert (first.tolist(), second.tolist()) == ([-1, -1], [0, 0])


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_mlx_arrays_resume_from_a_checkpoint(dtype, tmp_path):
    first, second = mx.ones((3, 2), dtype).T, mx.zeros((3, 2), dtype).T
    gradients = [mx.arange(6, dtype=dtype).reshape(2, 3)]
    saved, resumed = (pyrift.SGD([v], learning_rate=0.25, momentum=0.5) for v in (first, second))
    saved.step(gradients)
    pyrift.save_checkpoint(tmp_path / "run", {"w": first}, saved)
    pyrift.load_checkpoint(tmp_path / "run", {"w": second}, resumed)
    saved.step(gradients)
    resumed.step(gradients)
    assert second.tolist() == first.tolist() != [[1] * 3] * 2


def test_an_mps_tensor_is_on_metal_and_its_data_ptr_is_not_taken_for_an_address():
    with FakeTensorMode():
        tensor = torch.empty(4, device="mps")
        library = library_of(tensor)
        assert library.device(tensor) == METAL
        assert library.allocate([2], "float32", METAL).is_mps
        assert locate_plain(tensor) is None


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_the_drop_in_refuses_mps_tensors():
    with FakeTensorMode(), pytest.raises(pyrift.InvalidArgumentError, match="is on mps"):
        weight = torch.empty(0, device="mps", requires_grad=True)
        weight.grad = torch.empty(0, device="mps")
        pyrift.torch.AdamW([weight]).step()


def test_torch_clips_where_the_backend_is_unavailable():
    program = """if True:
        import pyrift.torch, torch
        assert not pyrift.backend_available("cpu")
        weight = torch.zeros(2, requires_grad=True)
        weight.grad = torch.tensor([3.0, 4.0])
        assert pyrift.torch.clip_grad_norm_(weight, 1) == 5
        assert torch.allclose(weight.grad, torch.tensor([0.6, 0.8]))
    """
    builds.run(sys.executable, "-c", program, RIFT_ISA="abacus")


def test_the_norm_of_float32_gradients_reaches_their_device_as_float32():
    """MPS has no float64."""
    moved = []

    class NoteMoves(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to and isinstance(args[1], torch.device):
                moved.append(args[0].dtype)
            return function(*args, **kwargs or {})

    weight = torch.zeros(2, requires_grad=True)
    weight.grad = torch.tensor([3.0, 4.0])
    with NoteMoves():
        pyrift.torch.clip_grad_norm_(weight, 1)
    assert moved == [torch.float32]


needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs torch's MPS")


@pytest.mark.gpu
@needs_mps
def test_mps_tensors_are_trained_in_place():
    def put_at_an_offset(value):
        padded = torch.from_numpy(np.append(np.float32(0), value)).to("mps")
        return padded[1:].view(value.shape)

    assert_trains_as_numpy_does("metal", put_at_an_offset, lambda tensor: tensor.cpu().numpy())


@pytest.mark.gpu
@needs_mps
def test_mps_gradients_are_clipped():
    weight = torch.zeros(2, device="mps", requires_grad=True)
    weight.grad = torch.tensor([3.0, 4.0], device="mps")
    assert pyrift.torch.clip_grad_norm_(weight, 1).item() == 5
    assert weight.grad.tolist() == pytest.approx([0.6, 0.8])
