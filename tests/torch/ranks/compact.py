"""int8 state of DTensors, whose blocks are each rank's own, and how it moves between layouts."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import pyrift.torch
from tests.torch.ranks import scenario
from tests.torch.twins import assert_same, randn, through_a_file

# Uneven shards that end inside a block, and one that is empty when rows are sharded.
SHAPES = (7, 45), (1, 130)
RULES = {
    "AdamW": {"lr": 0.01, "amsgrad": True},
    "SGD": {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1},
}
WHOLE = StateDictOptions(full_state_dict=True)
BROADCAST = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
ONE_ROUNDING = 2**-2  # of the coarsest grid


def gathered(item):
    return (item.full_tensor() if isinstance(item, DTensor) else item).detach().clone()


class Run:
    """`placement` is None for plain tensors. Gradients depend only on the step."""

    def __init__(self, rule, placement, package=pyrift.torch, **extras):
        self.rule, self.placement, self.mesh = rule, placement, init_device_mesh("cpu", (2,))
        values = [self.spread(randn(shape, 0)) for shape in SHAPES]
        self.model = torch.nn.ParameterList(values)
        if package is pyrift.torch:
            extras.setdefault("state_precision", "int8")
        options = RULES.get(rule, {}) | extras
        self.optimizer = getattr(package, rule)(self.model.parameters(), **options)

    def spread(self, tensor):
        if self.placement is None:
            return tensor.bfloat16()
        return distribute_tensor(tensor.bfloat16(), self.mesh, [self.placement], src_data_rank=None)

    def train(self, steps):
        for step in steps:
            for value in self.model:
                magnitudes = 8.0 ** randn(value.shape, 99)  # so that blocks take different grids
                value.grad = self.spread(randn(value.shape, step + 1) * magnitudes)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def state(self, options=None):
        return get_optimizer_state_dict(self.model, self.optimizer, options=options)

    def load(self, state, options=None):
        set_optimizer_state_dict(self.model, self.optimizer, state, options=options)

    def numbers(self):
        """The whole slots in float32, the remainders' top bytes, and the counts."""
        reader = Run(self.rule, self.placement, state_precision="float32").optimizer
        reader.load_state_dict(self.optimizer.state_dict())
        entries = reader.state_dict()["state"].values()
        return [{key: gathered(item) for key, item in entry.items()} for entry in entries]


def by_checkpoint(old, new, folder):
    dcp.save(old.state(), checkpoint_id=folder)
    state = new.state()
    dcp.load(state, checkpoint_id=folder)
    new.load(state)


def by_whole(old, new, _):
    new.load(through_a_file(old.state(WHOLE)), WHOLE)


def by_broadcast(old, new, _):
    state = through_a_file(old.state(WHOLE))
    new.load({} if dist.get_rank() else state, BROADCAST)


def assert_carried_over(old, new, rounding):
    for before, after in zip(old.numbers(), new.numbers(), strict=True):
        assert before["remainder"].any()
        assert_same(after.pop("remainder"), before.pop("remainder"))
        if new.rule == "SGD" and new.optimizer.state_precision == "float32":  # it needs no count
            after.setdefault("step", before["step"])
        torch.testing.assert_close(after, before, rtol=rounding, atol=0)


@scenario
def int8_shards_step_as_plain_tensors_do(folder):
    for rule, placement in itertools.product(RULES, (Shard(0), Shard(1), Replicate())):
        run = Run(rule, placement, state_spill=folder if placement == Shard(1) else None)
        parts = [value.to_local().detach().clone() for value in run.model]
        alone = getattr(pyrift.torch, rule)(parts, **RULES[rule], state_precision="int8")
        for step in range(4):
            for part, value in zip(parts, run.model, strict=True):
                value.grad = run.spread(randn(value.shape, step))
                part.grad = value.grad.to_local()
            run.optimizer.step()
            alone.step()
        assert_same([value.to_local().detach() for value in run.model], parts)


@scenario
def int8_shards_resume_in_any_placement(folder):
    routes, placements = (by_checkpoint, by_whole, by_broadcast), (Shard(0), Shard(1), Replicate())
    for number, (rule, route, placement) in enumerate(itertools.product(RULES, routes, placements)):
        old, new = Run(rule, Shard(0)).train(range(4)), Run(rule, placement)
        route(old, new, folder / f"placement{number}")
        assert_carried_over(old, new, 0 if placement == Shard(0) else ONE_ROUNDING)
        if placement == Shard(0):
            new.model.load_state_dict(old.model.state_dict())
            assert_same(new.train(range(4, 7)).numbers(), old.train(range(4, 7)).numbers())
            assert_same(*(list(map(gathered, run.model)) for run in (old, new)))


@scenario
def int8_shards_resume_under_any_rule(folder):
    """Some have slots that are not int8, or state that is no slot."""
    rules = {
        "RMSprop": {"centered": True, "momentum": 0.5},
        "Adagrad": {"initial_accumulator_value": 0.1},
        "Lion": {"ema_decay": 0.5},
        "AdamWScheduleFree": {},
        "Muon": {},
    }

    def start(rule):
        run = Run(rule, Shard(0), **rules[rule])
        getattr(run.optimizer, "train", lambda: None)()
        return run

    for rule, route in itertools.product(rules, (by_checkpoint, by_broadcast)):
        old, new = start(rule).train(range(3)), start(rule)
        route(old, new, folder / rule)
        new.model.load_state_dict(old.model.state_dict())
        runs = old.train(range(3, 5)), new.train(range(3, 5))
        assert_same(*([*map(gathered, run.optimizer.full_values().values())] for run in runs))


@scenario
def whole_int8_state_loads_into_any_format(_):
    """The optimizer that loads has other keys than the file, and a rank may never see the file."""
    ends = [(Shard(0), None, "int8"), (None, Shard(0), "int8"), (None, None, "float32")]
    for rule, route, end in itertools.product(RULES, (by_whole, by_broadcast), ends):
        old, new = Run(rule, end[0]).train(range(4)), Run(rule, end[1], state_precision=end[2])
        route(old, new, None)
        assert_carried_over(old, new, ONE_ROUNDING if end[2] == "int8" else 0)


@scenario
def whole_int8_state_of_version_0_1_loads(_):
    """It has the codes alone."""
    for rule, placement in itertools.product(RULES, (None, Shard(0))):
        old, new = Run(rule, None).train(range(4)), Run(rule, placement, state_precision="float32")
        state = through_a_file(old.state(WHOLE))
        for entry in state["state"].values():
            for key in [key for key in entry if key.endswith("_codes")]:
                del entry[key.removesuffix("_codes")]
        new.load({} if dist.get_rank() else state, BROADCAST)
        assert_carried_over(old, new, 0)


@scenario
def int8_remainders_keep_their_unit(folder):
    """A distributed checkpoint and a broadcast cast them to the type of the state that loads."""
    plain, shards = (None, "int8"), (Shard(0), "int8")
    ways = (plain, (None, "float32")), (plain, shards), (shards, plain)
    cases = itertools.product((0, 0.9), (by_checkpoint, by_broadcast), ways)
    for number, (momentum, route, ends) in enumerate(cases):
        if (momentum, route, ends) == (0.9, by_checkpoint, (shards, plain)):
            continue  # which lacks the codes' keys
        old, new = (Run("SGD", at, momentum=momentum, state_precision=form) for at, form in ends)
        route(old.train(range(4)), new, folder / f"unit{number}")
        assert_carried_over(old, new, ONE_ROUNDING)


@scenario
def int8_remainders_of_version_0_1_load(folder):
    """It saved them as bytes, which the load casts."""
    for momentum in 0, 0.9:
        old, new = (Run("SGD", None, momentum=momentum) for _ in "ab")
        saved = old.train(range(4)).state()
        saved["state"] = {name: old.optimizer.state[p] for name, p in old.model.named_parameters()}
        dcp.save(saved, checkpoint_id=folder / f"bytes{momentum}")
        dcp.load(state := new.state(), checkpoint_id=folder / f"bytes{momentum}")
        new.load(state)
        assert_carried_over(old, new, 0)


@scenario
def a_flattened_state_is_refused_if_torch_drops_its_slots(_):
    options = StateDictOptions(full_state_dict=True, flatten_optimizer_state_dict=True)
    state = Run("SGD", None, state_precision="float32").train(range(2)).state(options)
    with pytest.raises(pyrift.InvalidArgumentError, match="'momentum_buffer' in another format"):
        Run("SGD", None).load(state, WHOLE)


@scenario
def torch_loads_int8_state_or_fails(folder):
    routes = by_checkpoint, by_whole, by_broadcast
    cases = itertools.product(RULES, routes, (None, Shard(0)))
    for number, (rule, route, placement) in enumerate(cases):
        old, new = Run(rule, placement).train(range(4)), Run(rule, placement, torch.optim)
        expectation = contextlib.nullcontext()
        if (rule, route, placement) == ("AdamW", by_checkpoint, None):
            expectation = pytest.raises(dcp.CheckpointException, match="Missing key")
        elif (rule, route) == ("SGD", by_whole):  # it has no place for the count
            expectation = pytest.raises(KeyError, match="step")
        with expectation:
            route(old, new, folder / f"torch{number}")
            for value, numbers in zip(new.model, old.numbers(), strict=True):
                for key in sorted(numbers.keys() - {"remainder", "step"}):
                    assert_same(gathered(new.optimizer.state[value][key]).float(), numbers[key])


@scenario
def a_fresh_sgd_asks_for_the_keys_of_version_0_1(_):
    """Weight decay leaves momentum even in the step that torch takes to make the state."""
    entry = Run("SGD", None).state()["state"]["0"]
    assert entry["momentum_buffer_codes"].any()
    assert "momentum_buffer" not in entry


@scenario
def int8_checkpoint(folder):
    """For a process that is on its own to load."""
    run = Run("AdamW", Shard(0)).train(range(4))
    dcp.save(run.state(), checkpoint_id=folder / "int8")
    torch.save(run.numbers(), folder / f"int8.{dist.get_rank()}.pt")
