"""What each of two ranks does to show that 16-bit runs resume exactly, however they are saved.

A scheme makes a model and its optimizer. A route saves both, and loads them into a new pair.
"""

import copy
import itertools
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    ShardedOptimStateDictConfig,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp1
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import pyrift.torch
from tests.torch.rank_group import joined
from tests.torch.twins import assert_same, randn, through_a_file

OPTIONS = {"lr": 0.01, "max_grad_norm": 0.05}
BEFORE, AFTER = range(3), range(3, 5)


def network(dtype, seed):
    """The last bias leaves the second rank an empty shard."""
    torch.manual_seed(seed)
    layers = torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1)
    return torch.nn.Sequential(*layers).to(dtype)


def own_rows(step, dtype):
    return randn((8, 4), step)[dist.get_rank() :: 2].to(dtype)


def on_own_rows(model, step, dtype):
    (model(own_rows(step, dtype)) - 1).square().mean().backward()


def on_all_rows(model, step, dtype):
    (model(randn((8, 4), step).to(dtype)) - 1).square().mean().backward()


def through_two_stages(model, step, dtype):
    hidden = torch.empty(8, 6, dtype=dtype)
    if dist.get_rank() == 0:
        output = model(randn((8, 4), step).to(dtype))
        dist.send(output.detach(), 1)
        dist.recv(hidden, 1)
        output.backward(hidden)
    else:
        dist.recv(hidden, 0)
        (model(hidden.requires_grad_()) - 1).square().mean().backward()
        dist.send(hidden.grad, 0)


def ddp(model, make):
    model = DistributedDataParallel(model)
    return model, make(model.parameters()), on_own_rows


def fsdp2(model, make, shape=(2,), names=None):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model, make(model.named_parameters()), on_own_rows


def tensor_parallel(model, make):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    return model, make(model.parameters()), on_all_rows


def zero(model, make):
    model = DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), make.func, **make.keywords)
    return model, optimizer, on_own_rows


def fsdp1(model, make, has_mesh=True, **options):
    """Without a mesh it saves ShardedTensors, which dcp.load fails on if a shard is empty."""
    mesh = init_device_mesh("cpu", (2,)) if has_mesh else None
    model = Fsdp1(model, device_id=torch.device("cpu"), device_mesh=mesh, **options)
    return model, make(model.parameters(), shard_group=dist.group.WORLD), on_own_rows


def pipeline(model, make):
    stage = model[:2] if dist.get_rank() == 0 else model[2:]
    return stage, make(stage.parameters(), shard_group=dist.group.WORLD), through_two_stages


class Run:
    def __init__(self, scheme, dtype, make, seed=0):
        self.model, self.optimizer, self.backward = scheme(network(dtype, seed), make)
        self.dtype = dtype

    def train(self, steps):
        getattr(getattr(self.optimizer, "optim", self.optimizer), "train", lambda: None)()
        for step in steps:
            self.backward(self.model, step, self.dtype)
            self.optimizer.step()
            self.model.zero_grad()
        return self

    def shards(self):
        """This rank's values and state, remainders included."""
        state = getattr(self.optimizer, "optim", self.optimizer).state
        values = list(self.model.parameters())
        entries = [{"value": value, **state.get(value, {})} for value in values if value.numel()]
        remainders = (local(entry["remainder"]) for entry in entries if "remainder" in entry)
        assert self.dtype == torch.float32 or any(each.any() for each in remainders)
        return [{k: local(v) for k, v in entry.items() if v is not None} for entry in entries]


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone()


def from_first_rank(saved):
    box = [saved]
    dist.broadcast_object_list(box)
    return through_a_file(box[0])


def whole(old, new, _, **options):
    """The options are for the optimizer alone: FSDP1 cannot offload a model that is on the CPU."""
    plain = StateDictOptions(full_state_dict=True)
    weights = through_a_file(get_model_state_dict(old.model, options=plain))
    set_model_state_dict(new.model, weights, options=plain)
    options = replace(plain, **options)
    state = through_a_file(get_optimizer_state_dict(old.model, old.optimizer, options=options))
    if options.cpu_offload and not options.broadcast_from_rank0:
        state = from_first_rank(state)
    # torch sees for itself that a whole state is flattened, and fails if it is told.
    options.flatten_optimizer_state_dict = False
    set_optimizer_state_dict(new.model, new.optimizer, state, options=options)


def put_into(run, weights, state, options=None):
    set_model_state_dict(run.model, weights, options=options)
    set_optimizer_state_dict(run.model, run.optimizer, state, options=options)


def sharded(old, new, folder, save=dcp.save, planner=None, **options):
    def parts(run):
        weights, state = get_state_dict(run.model, run.optimizer, options=options)
        return {"model": weights, "optimizer": state}

    options = StateDictOptions(**options)
    save(parts(old), checkpoint_id=folder)
    loaded = parts(new)
    dcp.load(loaded, checkpoint_id=folder, planner=planner)
    put_into(new, *loaded.values(), options)


def save_in_background(saved, checkpoint_id):
    dcp.async_save(saved, checkpoint_id=checkpoint_id).result()


def consolidated(old, new, _):
    old.optimizer.consolidate_state_dict()
    saved = from_first_rank(old.optimizer.state_dict() if dist.get_rank() == 0 else None)
    new.model.load_state_dict(old.model.state_dict())
    new.optimizer.load_state_dict(saved)


def by_fsdp1(old, new, _, is_whole):
    kind = StateDictType.FULL_STATE_DICT if is_whole else StateDictType.SHARDED_STATE_DICT
    config = FullOptimStateDictConfig if is_whole else ShardedOptimStateDictConfig
    for run in (old, new):
        Fsdp1.set_state_dict_type(run.model, kind, None, config(offload_to_cpu=False))
    state = Fsdp1.optim_state_dict(old.model, old.optimizer)
    state = from_first_rank(state) if is_whole else state
    new.model.load_state_dict(old.model.state_dict())
    new.optimizer.load_state_dict(Fsdp1.optim_state_dict_to_load(new.model, new.optimizer, state))


def stages_joined(old, new, _):
    """One file has every stage, under the names of its parameters."""
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    stages = [None, None]
    dist.all_gather_object(stages, get_state_dict(old.model, old.optimizer, options=options))
    weights, state = through_a_file([a | b for a, b in zip(*stages, strict=True)])
    put_into(new, {key: weights[key] for key in new.model.state_dict()}, state, options)


FLAT = {"flatten_optimizer_state_dict": True}
BY_NAME = {
    "whole": whole,
    "offloaded": partial(whole, cpu_offload=True),
    "broadcast": partial(whole, cpu_offload=True, broadcast_from_rank0=True),
    "whole and flattened": partial(whole, **FLAT),
    "sharded": sharded,
    "sharded and flattened": partial(sharded, **FLAT),
    "in the background": partial(sharded, save=save_in_background),
}
# No route offloads: on the CPU, FSDP1 would then hand out one buffer for all of the slots.
BY_FSDP1 = {
    "whole": whole,
    "broadcast": partial(whole, broadcast_from_rank0=True),
    "sharded": sharded,
    "its own whole": partial(by_fsdp1, is_whole=True),
    "its own sharded": partial(by_fsdp1, is_whole=False),
}
MAIN_WAYS = "broadcast", "sharded", "consolidated"
BY_FEW = {way: BY_NAME[way] for way in ("whole", "broadcast", "sharded")}
PRECISIONS = "float32", "bfloat16", "int8"
MESH_NAMES = "replicate", "shard"
SCHEMES = {  # each with its routes
    "DDP": (ddp, BY_NAME),
    "fully_shard": (fsdp2, BY_NAME),
    "HSDP, sharded": (partial(fsdp2, shape=(1, 2), names=MESH_NAMES), BY_FEW),
    "HSDP, replicated": (partial(fsdp2, shape=(2, 1), names=MESH_NAMES), BY_FEW),
    "tensor parallel": (tensor_parallel, BY_NAME),
    "ZeRO": (zero, {"consolidated": consolidated}),
    "FSDP1": (fsdp1, BY_FSDP1),
    "FSDP1, original parameters": (partial(fsdp1, use_orig_params=True), BY_FSDP1),
    "FSDP1, no mesh": (
        partial(fsdp1, has_mesh=False),
        {k: v for k, v in BY_FSDP1.items() if k != "sharded"},
    ),
    "pipeline": (pipeline, {"joined": stages_joined, "sharded": partial(sharded, **FLAT)}),
}


def resume(scheme, route, has_other_rules, folder):
    """SGD keeps no count, Adagrad has state before its first step, and averages have numbers."""
    cases = [(torch.bfloat16, pyrift.torch.AdamW, {}, each) for each in PRECISIONS]
    if has_other_rules:
        cases.append((torch.float16, pyrift.torch.SGD, {"momentum": 0.9}, "int8"))
        cases.append((torch.bfloat16, pyrift.torch.Adagrad, {}, "float32"))
        cases.append((torch.bfloat16, pyrift.torch.AdamWScheduleFree, {"ema_decay": 0.5}, "int8"))
    for number, (dtype, rule, options, precision) in enumerate(cases):
        make = partial(rule, **OPTIONS, **options, state_precision=precision)
        old, new = Run(scheme, dtype, make).train(BEFORE), Run(scheme, dtype, make, seed=1)
        route(old, new, folder / str(number))
        assert_same(new.train(AFTER).shards(), old.train(AFTER).shards())


def from_torchs_optimizer(folder):
    """Its checkpoint has no remainders."""
    old = Run(fsdp2, torch.bfloat16, torch.optim.AdamW).train(BEFORE)
    new = Run(fsdp2, torch.bfloat16, pyrift.torch.AdamW, seed=1)
    sharded(old, new, folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    direct = Run(fsdp2, torch.bfloat16, pyrift.torch.AdamW, seed=2)
    direct.model.load_state_dict(old.model.state_dict())
    direct.optimizer.load_state_dict(old.optimizer.state_dict())
    assert_same(new.train(AFTER).shards(), direct.train(AFTER).shards())
    assert all(entry["step"] == AFTER.stop for entry in new.shards())


def average_beside_compact_slots(folder):
    """FSDP1 wants one type for all of a parameter's state."""
    make = partial(pyrift.torch.AdamW, **OPTIONS, ema_decay=0.5, state_precision="int8")
    scheme = partial(fsdp1, use_orig_params=True)
    for route in whole, sharded:
        old, new = (Run(scheme, torch.float32, make, seed) for seed in range(2))
        route(old.train(BEFORE), new, folder)
        assert_same(new.train(AFTER).shards(), old.train(AFTER).shards())


def between_schemes(folder):
    """The remainders are int16, int32 and float32 on the way, and come back as they left."""

    def as_version_0_1(saved, checkpoint_id):
        for entry in saved["optimizer"]["state"].values():
            entry["remainder"] = entry["remainder"].short()
        dcp.save(saved, checkpoint_id=checkpoint_id)

    make = partial(pyrift.torch.AdamW, **OPTIONS, state_precision="bfloat16")
    routes = whole, sharded, partial(sharded, save=as_version_0_1)
    for number, route in enumerate(routes):
        schemes = ddp, partial(fsdp1, use_orig_params=True), fsdp2, ddp
        runs = [Run(scheme, torch.bfloat16, make, seed) for seed, scheme in enumerate(schemes)]
        runs[2].optimizer = make(runs[2].model.parameters())  # the others have no names
        expected = copy.deepcopy(runs[0].train(BEFORE).shards())
        for hop, (old, new) in enumerate(itertools.pairwise(runs)):
            route(old, new, folder / f"{number}.{hop}")
        assert_same(runs[-1].shards(), expected)


SCENARIOS = {
    f"{name}: {way}": partial(resume, scheme, route, way in MAIN_WAYS)
    for name, (scheme, routes) in SCHEMES.items()
    for way, route in routes.items()
} | {
    each.__name__: each
    for each in (from_torchs_optimizer, average_beside_compact_slots, between_schemes)
}


def main(rank, folder):
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "skipped a step")
    with joined(rank, folder):
        for number, (name, scenario) in enumerate(SCENARIOS.items()):
            scenario(folder / str(number))
            print(f"{name} passed", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
