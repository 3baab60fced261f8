"""The core optimizer keeps up with changes to a tensor, and tells autograd of its writes."""

import numpy as np
import pytest
import torch

import pyrift
import pyrift.torch

STALE = "modified by an inplace operation"


@pytest.mark.parametrize("clear", ["never", "to none", "to zeros"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_module_trains_as_under_torch(clear, dtype):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Linear(3, 2, dtype=dtype) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    optimizer = pyrift.SGD(
        map(pyrift.Parameter, ours.parameters()), learning_rate=0.1, momentum=0.9
    )
    peer = torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.9)
    for batch in torch.randn(4, 5, 3, dtype=dtype):
        peer.zero_grad()
        if clear != "never":
            ours.zero_grad(set_to_none=clear == "to none")
        for model, stepper in (ours, optimizer), (theirs, peer):
            model(batch).square().mean().backward()
            stepper.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def descent(parameter):
    return pyrift.SGD([parameter], learning_rate=1)


def test_a_grad_of_none_leaves_the_value_alone():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = pyrift.SGD([pyrift.Parameter(weight)], weight_decay=0.5)
    weight.sum().backward()
    weight.grad = None
    optimizer.step()
    assert weight.tolist() == [1, 1]


def test_a_tensor_that_is_unfrozen_later_is_followed():
    weight = torch.ones(2)
    optimizer = descent(pyrift.Parameter(weight))
    optimizer.step()
    weight.requires_grad_().sum().backward()
    optimizer.step()
    assert weight.tolist() == [0, 0]


def test_scaling_the_gradient_keeps_following_and_assigning_another_ends_it():
    weight = torch.nn.Parameter(torch.zeros(1))
    parameter = pyrift.Parameter(weight)
    optimizer = descent(parameter)
    for _ in range(2):
        weight.grad = None
        weight.sum().backward()
        parameter.gradient *= 2
        assert pyrift.global_gradient_norm([parameter]) == 2
        optimizer.step()
    assert weight.item() == -4
    weight.sum().backward()
    parameter.gradient = np.float32([10])
    optimizer.step()
    assert (weight.item(), weight.grad.item()) == (-14, 1)


def test_an_assigned_grad_is_kept_when_torch_drops_it():
    weight = torch.nn.Parameter(torch.zeros(1))
    parameter = pyrift.Parameter(weight)
    weight.sum().backward()
    parameter.gradient, weight.grad = weight.grad, None
    descent(parameter).step()
    assert weight.item() == -1


def test_a_value_that_would_never_get_a_grad_is_refused():
    with pytest.raises(pyrift.InvalidArgumentError, match=r"no \.grad"):
        pyrift.Parameter(torch.nn.Parameter(torch.ones(2, 2)).T)


IN_PLACE = {
    "t_": torch.Tensor.t_,
    "data": lambda tensor: setattr(tensor, "data", tensor.data.T),
    "as_strided_": lambda tensor: tensor.as_strided_((2, 2), (1, 2)),
}
RETYPED = {
    "resize_": lambda tensor: tensor.resize_(1),
    "unsqueeze_": lambda tensor: tensor.unsqueeze_(0),
    "view": lambda tensor: setattr(tensor, "data", tensor.data.view(torch.bfloat16)),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("change", IN_PLACE | RETYPED)
def test_a_value_whose_layout_changes_in_place_is_refused(change):
    weight = torch.zeros(2, 2)
    optimizer = descent(weight)
    optimizer.step([torch.ones(2, 2)])
    (IN_PLACE | RETYPED)[change](weight)
    for _ in range(2):
        with pytest.raises(pyrift.InvalidArgumentError, match="the value of '0'"):
            optimizer.step([torch.ones(2, 2)])
    assert optimizer.step_count == 1


@pytest.mark.parametrize("change", IN_PLACE)
def test_a_gradient_whose_layout_changes_in_place_moves_the_right_elements(change):
    weight, gradient = torch.zeros(2, 2), torch.zeros(2, 2)
    optimizer = descent(pyrift.Parameter(weight, gradient))
    optimizer.step()
    IN_PLACE[change](gradient)
    gradient[0, 1] = 1
    optimizer.step()
    assert weight.tolist() == [[0, -1], [0, 0]]
    assert not gradient.any()


def saved_by_a_graph(tensor):
    return (torch.ones_like(tensor, requires_grad=True) * tensor).sum()


def load(parameter, path):
    pyrift.save_checkpoint(path, [parameter])
    pyrift.load_checkpoint(path, [parameter])


def skip(parameter, _):
    parameter.gradient.numpy()[0] = 1e30
    assert pyrift.SGD([parameter], learning_rate=1e30, on_nonfinite="skip").step().skipped


def refuse(parameter, _):
    with pytest.raises(pyrift.NonFiniteError):
        descent(parameter).step([torch.full((2,), torch.nan)])


def accumulate(parameter, _):
    accumulator = pyrift.GradientAccumulator([parameter])
    for _ in range(2):
        accumulator.add([parameter.gradient])
    accumulator.mean()


CALLS = {
    "step": (lambda p, _: descent(p).step(), {"value", "gradient"}),
    "passed": (lambda p, _: descent(p).step([p.gradient]), {"value"}),
    "absent": (lambda p, _: descent(p).step([None]), set()),
    "skipped": (skip, {"gradient"}),
    "refused": (refuse, set()),
    "zero": (lambda p, _: descent(p).zero_gradients(), {"gradient"}),
    "load": (load, {"value"}),
    "clip norm": (lambda p, _: pyrift.clip_gradient_norm([p], 1), {"gradient"}),
    "within norm": (lambda p, _: pyrift.clip_gradient_norm([p], 9), set()),
    "clip value": (lambda p, _: pyrift.clip_gradient_value([p], 0.5), {"gradient"}),
    "norm": (lambda p, _: pyrift.global_gradient_norm([p]), set()),
    "accumulate": (accumulate, set()),
}


@pytest.mark.parametrize("call", CALLS)
def test_autograd_refuses_an_old_graph_just_when_its_tensor_was_written(call, tmp_path):
    function, written = CALLS[call]
    parameter = pyrift.Parameter(torch.nn.Parameter(torch.ones(2)), torch.ones(2))
    graphs = {name: saved_by_a_graph(getattr(parameter, name)) for name in ("value", "gradient")}
    function(parameter, tmp_path / "file")
    for name, graph in graphs.items():
        if name in written:
            with pytest.raises(RuntimeError, match=STALE):
                graph.backward()
        else:
            graph.backward()


def test_tensors_are_noted_among_arrays_of_other_libraries_and_in_inference_mode():
    with torch.inference_mode():
        frozen = torch.ones(1)
    weight = torch.nn.Parameter(torch.ones(1))
    graph = saved_by_a_graph(weight)
    pyrift.SGD([np.ones(1), weight, frozen]).step([np.ones(1)] * 3)
    with pytest.raises(RuntimeError, match=STALE):
        graph.backward()


def shrunk():
    tensor = torch.ones(2, 2)
    tensor.untyped_storage().resize_(8)
    return tensor


GRID = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
UNLIKE = {
    "transposed": lambda: GRID.T.contiguous().T,
    "float64": GRID.double,
    "offset": lambda: torch.arange(5.0)[1:].view(2, 2),
    "numpy": GRID.numpy,
    "list": GRID.tolist,
}
UNUSABLE = {
    "negated": lambda: torch.complex(GRID, -GRID).conj().imag,
    "flat": GRID.flatten,
    "sparse": GRID.to_sparse,
    "meta": lambda: GRID.to("meta"),
    "shrunk": shrunk,
}


@pytest.mark.parametrize("kind", UNLIKE | UNUSABLE)
def test_a_gradient_unlike_the_earlier_ones_is_looked_at_afresh(kind):
    weight = torch.zeros(2, 2)
    optimizer = descent(weight)
    for _ in range(2):
        optimizer.step([torch.zeros(2, 2)])
    if kind in UNUSABLE:
        with pytest.raises(pyrift.InvalidArgumentError, match="the gradient of '0'"):
            optimizer.step([UNUSABLE[kind]()])
    else:
        optimizer.step([UNLIKE[kind]()])
        assert weight.tolist() == (-GRID).tolist()


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_reassigned_gradient_is_watched_too(steps):
    parameter = pyrift.Parameter(torch.zeros(2, 2))
    optimizer = descent(parameter)
    parameter.gradient = torch.zeros(2, 2)
    for _ in range(steps):
        optimizer.step()
    parameter.gradient.t_().copy_(GRID)
    optimizer.step()
    assert parameter.value.tolist() == (-GRID).tolist()


def test_a_checkpoint_points_a_drop_in_to_its_state_dict(tmp_path):
    weights = {"w": torch.zeros(2)}
    optimizer = pyrift.torch.AdamW(weights.values())
    for call in pyrift.save_checkpoint, pyrift.load_checkpoint:
        with pytest.raises(pyrift.InvalidArgumentError, match="state_dict"):
            call(tmp_path / "run", weights, optimizer)
