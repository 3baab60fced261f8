"""Inside one autocast block torch casts a weight only once, whatever is written to it later."""

import contextlib
import copy

import pytest
import torch

import pyrift
import pyrift.torch

INPUTS = torch.ones(1, 4)


def trained(rule, **options):
    """A model, with a drop-in or core optimizer whose average is far from the values."""
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    if issubclass(rule, torch.optim.Optimizer):
        optimizer = rule(model.parameters(), lr=1, **options)
    else:
        optimizer = rule(map(pyrift.Parameter, model.parameters()), learning_rate=1, **options)
    getattr(optimizer, "train", lambda: None)()
    for _ in range(5):
        model(INPUTS).sum().backward()
        optimizer.step()
    return model, optimizer


def output_of(model):
    """Checked against that of a copy, of which autocast has no casts."""
    output = model(INPUTS)
    assert torch.equal(output, copy.deepcopy(model)(INPUTS))
    return output.tolist()


def assert_followed(model, change):
    with torch.autocast("cpu"):
        before = output_of(model)
        with change:
            changed = output_of(model)
        assert changed != before
        assert output_of(model) != changed


@pytest.mark.parametrize("package", [pyrift, pyrift.torch])
def test_it_follows_the_average_in_and_out(package):
    model, optimizer = trained(package.AdamW, ema_decay=0.9)
    assert_followed(model, optimizer.averaged_parameters())


@pytest.mark.parametrize("package", [pyrift, pyrift.torch])
def test_it_follows_the_mode(package):
    model, optimizer = trained(package.AdamWScheduleFree)

    @contextlib.contextmanager
    def eval_mode():
        optimizer.eval()
        yield
        optimizer.train()

    assert_followed(model, eval_mode())


def test_it_follows_a_loaded_checkpoint(tmp_path):
    model, _ = trained(pyrift.AdamW)
    zeros = {name: torch.zeros_like(each) for name, each in model.named_parameters()}
    pyrift.save_checkpoint(tmp_path / "zeros", zeros)
    with torch.autocast("cpu"):
        assert output_of(model) != [[0, 0]]
        pyrift.load_checkpoint(tmp_path / "zeros", dict(model.named_parameters()))
        assert output_of(model) == [[0, 0]]
