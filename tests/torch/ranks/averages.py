"""The average and Schedule-Free's modes, where each rank holds only a part of the state."""

import itertools
from functools import partial

import schedulefree
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from pyrift.torch import SGD, AdamWScheduleFree
from tests.torch.ranks import scenario
from tests.torch.ranks.compact import Run, by_broadcast, by_whole, gathered
from tests.torch.ranks.runs import backward, fsdp, inner, network, own_half, whole
from tests.torch.twins import assert_near, assert_same, randn

OPTIONS = {"lr": 0.05, "eps": 1e-3, "warmup_steps": 2}


def output_of(model):
    with torch.no_grad():
        return model(randn((3, 4), 99).to(next(model.parameters()).dtype))


def train(model, optimizer, steps):
    inner(optimizer).train()
    for step in steps:
        backward(model, step, own_half())
        optimizer.step()


def check_against_one_process(model, optimizer):
    """Outputs are compared, since a forward pass may use other memory than the parameters'."""
    single = network().double()
    peer = schedulefree.AdamWScheduleFree(single.parameters(), **OPTIONS)
    average = AveragedModel(single, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for steps in range(3), range(3, 5):
        train(model, optimizer, steps)
        peer.train()
        for step in steps:
            backward(single, step)
            peer.step()
            average.update_parameters(single)
        assert_near(output_of(model), output_of(single))
        with inner(optimizer).averaged_parameters():
            assert_near(output_of(model), output_of(average))
        assert_near(output_of(model), output_of(single))
        inner(optimizer).eval(), peer.eval()
        assert_near(output_of(model), output_of(single))


def sharded(**options):
    model, _ = fsdp()
    return model, AdamWScheduleFree(model.parameters(), **OPTIONS, ema_decay=0.5, **options)


@scenario
def averages_under_fsdp(_):
    check_against_one_process(*sharded())


@scenario
def averages_under_fsdp1(_):
    """After a forward pass its root keeps the gathered values, and under some strategies all do."""
    strategies = ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP
    for strategy, use_orig_params in itertools.product(strategies, (False, True)):
        options = {"sharding_strategy": strategy, "use_orig_params": use_orig_params}
        wrap = partial(FullyShardedDataParallel, device_id=torch.device("cpu"), **options)
        layers = network()
        layers[0] = wrap(layers[0])
        model, extras = wrap(layers), {"ema_decay": 0.5, "shard_group": dist.group.WORLD}
        check_against_one_process(model, AdamWScheduleFree(model.parameters(), **OPTIONS, **extras))


@scenario
def an_average_under_fsdp1_that_one_rank_has_all_of(_):
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=True)
    *_, bias = model.parameters()
    optimizer = SGD([bias], 0.1, ema_decay=0.5, shard_group=dist.group.WORLD)
    outputs = []
    for step in range(2):
        backward(model, step)
        optimizer.step()
        outputs.append(output_of(model))
    with optimizer.averaged_parameters():
        assert_near(output_of(model), sum(outputs) / 2)
    assert_same(output_of(model), outputs[1])


@scenario
def averages_under_zero(_):
    model = DistributedDataParallel(network())
    zero = ZeroRedundancyOptimizer(model.parameters(), AdamWScheduleFree, **OPTIONS, ema_decay=0.5)
    check_against_one_process(model, zero)


@scenario
def averages_resume_from_a_distributed_checkpoint(folder):
    def state_of(model, optimizer):
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    for mode, precision in ("train", "float32"), ("eval", "int8"):
        saved, loaded = sharded(state_precision=precision), sharded(state_precision=precision)
        train(*saved, range(3))
        getattr(saved[1], mode)()
        checkpoint.save(state_of(*saved), checkpoint_id=f"{folder}/averages-{mode}")
        checkpoint.load(state := state_of(*loaded), checkpoint_id=f"{folder}/averages-{mode}")
        set_state_dict(*loaded, model_state_dict=state["model"], optim_state_dict=state["optim"])
        outcomes = []
        for model, optimizer in saved, loaded:
            train(model, optimizer, range(3, 5))
            with optimizer.averaged_parameters():
                outcomes.append(whole(model))
            outcomes[-1] += whole(model)
        assert_same(*outcomes)


def average_of(run):
    with run.optimizer.averaged_parameters():
        return list(map(gathered, run.model))


@scenario
def the_step_that_makes_the_state_starts_no_average(_):
    run = Run("AdamW", None, ema_decay=0.9)
    run.state()
    assert_same(average_of(run.train([0])), list(map(gathered, run.model)))


@scenario
def a_whole_state_brings_its_average_or_the_lack_of_one(_):
    for route, placement in itertools.product((by_whole, by_broadcast), (None, Shard(0))):
        old, new = Run("AdamW", placement, ema_decay=0.9).train(range(3)), Run("AdamW", placement)
        route(old, new, None)
        new.model.load_state_dict(old.model.state_dict())
        assert_same(average_of(new.train([3])), average_of(old.train([3])))

        route(Run("AdamW", placement).train(range(3)), new, None)
        assert_same(average_of(new.train([3])), list(map(gathered, new.model)))
