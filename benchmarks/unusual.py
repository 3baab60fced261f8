"""AdamW on types, layouts and habits that it was not tuned for."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import pyrift
import pyrift.torch
from harness import Bench, Contender, Result, check_agreement, race
from steps import Field
from workloads import WORKLOADS, Shapes

PEER = "torch clip + fused"
_fused = partial(torch.optim.AdamW, fused=True)
_dropin = partial(pyrift.torch.AdamW, max_grad_norm=1)


def _in_form(field: Field, form: str) -> Iterator[Result]:
    names = f"AdamW, {form}", f"AdamW, passed gradients, {form}", f"torch.AdamW, {form}"
    field.add_torch(PEER, _fused, zeroes=False)
    field.add_pyrift(names[0], pyrift.AdamW)
    field.add_pyrift(names[1], pyrift.AdamW, passed=True)
    field.add_torch(names[2], _dropin, clips=False, zeroes=False)
    field.race()
    for name in names:
        yield field.result(name, PEER, 1)


def float64(bench: Bench, workload: str) -> Iterator[Result]:
    yield from _in_form(Field(bench, workload, Tensor.double), "float64")


def channels_last(bench: Bench, workload: str) -> Iterator[Result]:
    def form(tensor: Tensor) -> Tensor:
        return tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor

    yield from _in_form(Field(bench, workload, form), "channels_last")


def _clip_and_step(parameters: list[Any], optimizer: Any) -> None:
    torch.nn.utils.clip_grad_norm_(parameters, 1)
    optimizer.step()


def moving_gradients(bench: Bench, workload: str) -> Iterator[Result]:
    """Every step finds new gradient arrays at other addresses, as after `zero_grad()`."""
    shapes = WORKLOADS[workload]()
    start, source = bench.random(shapes, seed=1), bench.random(shapes, seed=2)
    places = [[each.clone() for each in source] for _ in range(2)]

    def mover(owners: list[Any], attribute: str, wrap: Callable[[Any], Any]) -> Callable[[], None]:
        turns = cycle(places)

        def move() -> None:
            gradients = next(turns)
            torch._foreach_copy_(gradients, source)
            for owner, gradient in zip(owners, gradients, strict=True):
                setattr(owner, attribute, wrap(gradient))

        return move

    own = list(map(pyrift.Parameter, bench.own_copies(start)))
    ours, theirs = ([torch.nn.Parameter(each.clone()) for each in start] for _ in range(2))
    as_users_have = Tensor.numpy if bench.device == "cpu" else Tensor.detach
    contenders = {
        "AdamW, moving gradients": Contender(
            pyrift.AdamW(own).step, mover(own, "gradient", as_users_have)
        ),
        "torch.AdamW, moving gradients": Contender(
            _dropin(ours).step, mover(ours, "grad", Tensor.detach)
        ),
    }
    peer = Contender(
        partial(_clip_and_step, theirs, _fused(theirs)), mover(theirs, "grad", Tensor.detach)
    )
    times = race(bench, contenders | {PEER: peer})
    for values in ours, [parameter.value for parameter in own]:
        check_agreement(values, theirs, 1e-3)
    for name in contenders:
        yield Result(name, workload, times[name], PEER, times[PEER])


def late_gradients(bench: Bench, workload: str) -> Iterator[Result]:
    """A whole run, in which each step brings the first gradient of one more parameter."""
    shapes: Shapes = [(64, 64)] * int(workload)
    start, gradients = bench.random(shapes, seed=1), bench.random(shapes, seed=2)
    for habit, keeps in ("and keeps it", True), ("for that step", False):
        ours, theirs = ([torch.nn.Parameter(each.clone()) for each in start] for _ in range(2))

        def run(parameters: list[Any], make: Any, clips: bool, keeps: bool = keeps) -> None:
            optimizer = make(parameters)
            optimizer.zero_grad()
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.clone()
                _clip_and_step(parameters, optimizer) if clips else optimizer.step()
                parameter.grad = parameter.grad if keeps else None

        contenders = {
            "ours": Contender(partial(run, ours, _dropin, False)),
            PEER: Contender(partial(run, theirs, _fused, True)),
        }
        times = race(bench, contenders)
        name = f"torch.AdamW, each gets a gradient late, {habit}"
        yield Result(name, workload, times["ours"], PEER, times[PEER])


def held_state(bench: Bench, workload: str) -> Iterator[Result]:
    """While the caller could write to the state unseen, each step reads it once more."""
    field, held, name = Field(bench, workload), [], "torch.AdamW, its state held"

    def holding(parameters: list[Any]) -> Any:
        optimizer = _dropin(parameters)
        held.append(optimizer.state)
        return optimizer

    field.add_torch("not held", _dropin, clips=False, zeroes=False)
    field.add_torch(name, holding, clips=False, zeroes=False)
    field.race()
    yield field.result(name, "not held", 32 / 40)  # the bytes that each moves per element


def torch_tensors(bench: Bench, workload: str) -> Iterator[Result]:
    """The core on a torch model's parameters, which it has to watch and tell autograd of."""
    field, name, peer = Field(bench, workload), "AdamW on torch's tensors", f"{PEER} + zero"
    field.add_torch(peer, _fused)
    core = lambda tensors: pyrift.AdamW(list(map(pyrift.Parameter, tensors)))  # noqa: E731
    field.add_torch(name, core, clips=False, zeroes=False)
    field.race()
    yield field.result(name, peer, field.target(15, 3, 1.7))


def one_tensor(bench: Bench, workload: str) -> Iterator[Result]:
    """500 million elements. To fit in 14 GB, one gradient serves both, and repeats itself."""
    rows, (start, source) = 500, bench.random([(1_000_000,)] * 2, seed=1)
    ours, theirs = start.repeat(rows, 1), start.repeat(rows, 1)
    gradient = theirs.grad = source.repeat(rows, 1)
    optimizer = _fused([theirs])

    def clip_step_and_zero() -> None:
        _clip_and_step([theirs], optimizer)
        optimizer.zero_grad(set_to_none=False)

    refill, peer = partial(gradient.copy_, source), f"{PEER} + zero"
    contenders = {
        "AdamW": Contender(pyrift.AdamW([pyrift.Parameter(ours, gradient)]).step, refill),
        peer: Contender(clip_step_and_zero, refill),
    }
    times = race(bench, contenders)
    check_agreement([ours[::50]], [theirs[::50]], 1e-3)
    yield Result("AdamW", workload, times["AdamW"], peer, times[peer])
