"""`capturable=True` in the drop-in. With `--device emulated`, these run without a GPU."""

import copy
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import pyrift
import pyrift.torch
from tests.support.programs import on_two_ranks
from tests.torch import gpus
from tests.torch.twins import SHAPES, assert_same, randn, snapshot, through_a_file

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:skipped a step")]

RULES = [
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"ema_decay": 0.9, "max_grad_norm": 1.0}),
    ("AdamW", {"state_precision": "int8"}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1}),
    ("SGD", {}),
    ("RMSprop", {"centered": True, "state_precision": "bfloat16"}),
    ("Adagrad", {"initial_accumulator_value": 0.1}),
    ("Lion", {}),
    ("AdamWScheduleFree", {"warmup_steps": 3}),
]


@pytest.fixture
def stand(request):
    is_emulated = request.config.getoption("--device") == "emulated"
    if not is_emulated:
        request.getfixturevalue("gpu")
    with (gpus.Emulated() if is_emulated else gpus.Real()).in_use() as made:
        yield made


class Run:
    """An optimizer over tensors whose gradients stay at their addresses."""

    def __init__(self, stand, name="AdamW", dtype=torch.float32, shapes=SHAPES, **options):
        self.values = [randn(s, n, dtype).to(stand.place) for n, s in enumerate(shapes)]
        for value in self.values:
            value.grad = torch.zeros_like(value)
        self.optimizer = getattr(pyrift.torch, name)(self.values, **options)
        getattr(self.optimizer, "train", lambda: None)()

    def fill(self, seed, factor=1.0):
        for n, value in enumerate(self.values):
            value.grad.copy_(randn(value.shape, 100 * seed + n) * factor)
        return self

    def step(self, seed, factor=1.0):
        self.fill(seed, factor).optimizer.step()
        return self

    def outcome(self):
        optimizer = self.optimizer
        guard = optimizer.state_dict().get("guard")
        return snapshot(optimizer), guard, optimizer.skipped_step_count, optimizer.last_step[:1]


def twins(stand, *arguments, **options):
    """One that waits and one that is capturable, both after a first step."""
    return [Run(stand, *arguments, capturable=each, **options).step(0) for each in (False, True)]


def assert_alike(waiting, queued):
    (ours, *our_counts), (theirs, *their_counts) = queued.outcome(), waiting.outcome()
    assert our_counts == their_counts
    assert_same(ours, theirs)


@pytest.mark.parametrize(("name", "options"), RULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_eager_steps_and_replays_give_the_bits_of_steps_that_wait(stand, name, options, dtype):
    waiting, queued = twins(stand, name, dtype, **options)
    graph = stand.capture(queued.optimizer.step)
    for seed in range(1, 9):
        factor = torch.nan if seed in (3, 6) else 1
        waiting.step(seed, factor), queued.fill(seed, factor)
        with stand.never_waiting():
            graph.replay() if seed % 2 else queued.optimizer.step()
        if seed in (4, 7):
            assert queued.optimizer.last_step == waiting.optimizer.last_step
            assert queued.optimizer.gradient_norms() == waiting.optimizer.gradient_norms()
            assert_alike(waiting, queued)
    assert_alike(waiting, queued)


@pytest.mark.parametrize(("name", "options"), RULES)
def test_on_the_cpu_the_flag_changes_nothing(name, options):
    runs = twins(SimpleNamespace(place="cpu"), name, torch.float32, **options)
    assert_alike(*(run.step(1, torch.nan).step(2) for run in runs))


def test_replays_read_the_rate_and_a_nan_skips_only_its_own(stand):
    p = torch.zeros(1, device=stand.place)
    p.grad, rate = torch.ones_like(p), torch.tensor(0.0, device=stand.place)
    optimizer = pyrift.torch.Adam([p], lr=rate, capturable=True)
    optimizer.step()
    graph = stand.capture(optimizer.step)
    for number, gradient in [(0.1, 1), (0.3, torch.nan), (0.05, 1), (0, 1)]:
        rate.fill_(number), p.grad.fill_(gradient)
        graph.replay()
    assert p.item() == pytest.approx(-0.15, rel=1e-6)
    assert (optimizer.state[p]["step"], optimizer.skipped_step_count) == (4, 1)


def test_a_scheduler_reaches_a_graph_through_a_tensor(stand):
    runs = [
        Run(stand, lr=torch.tensor(0.5, device=stand.place), capturable=each)
        for each in (False, True)
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5) for run in runs]
    waiting, queued = (run.step(0) for run in runs)
    graph = stand.capture(queued.optimizer.step)
    for seed in range(1, 4):
        for scheduler in schedulers:
            scheduler.step()
        waiting.step(seed), queued.fill(seed), graph.replay()
    assert_alike(waiting, queued)


def test_numbers_that_change_between_eager_steps_need_no_wait(stand):
    waiting, queued = twins(stand)
    for seed in range(1, 4):
        for run in waiting, queued:
            run.optimizer.param_groups[0].update(lr=0.1 / seed, betas=(0.9 / seed, 0.99))
        waiting.step(seed), queued.fill(seed)
        with stand.never_waiting():
            queued.optimizer.step()
    assert_alike(waiting, queued)


@pytest.mark.parametrize("change", ["group", "late gradient", "load", "copy", "keyword"])
def test_a_new_plan_goes_on_from_the_queued_steps(stand, change):
    runs = [Run(stand, capturable=each) for each in (False, True)]
    for run in runs:
        late = torch.ones(3, device=stand.place)
        if change == "late gradient":
            run.optimizer.add_param_group({"params": [late]})
        run.step(0).step(1).step(2, torch.nan).step(3)
        if change == "group":
            run.optimizer.add_param_group({"params": [late]})
        elif change == "load":
            run.optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
        elif change == "copy":
            run.values, run.optimizer = copy.deepcopy((run.values, run.optimizer))
        elif change == "keyword":
            run.optimizer.max_grad_norm = 0.5
        late.grad = torch.ones_like(late)
        run.step(4, torch.nan).step(5).step(6)
    assert_alike(*runs)
    assert runs[1].optimizer.param_groups[0]["capturable"]


def test_a_write_to_the_state_is_seen_by_the_next_replay(stand):
    run = Run(stand, "SGD", shapes=[(3,)], lr=2.0, momentum=0.9, capturable=True).step(0)
    graph = stand.capture(run.optimizer.step)
    graph.replay()
    run.optimizer.state[run.values[0]]["momentum_buffer"].fill_(3e38)
    before = run.values[0].clone()
    graph.replay()
    assert run.optimizer.last_step.skipped
    assert torch.equal(run.values[0], before)


def test_state_that_is_held_does_not_make_a_step_wait(stand):
    waiting, queued = twins(stand)
    held = [run.optimizer.state[run.values[0]]["exp_avg"] for run in (waiting, queued)]
    for seed in range(1, 4):
        for slot in held:
            slot.data.mul_(1e10)
        waiting.step(seed), queued.fill(seed)
        with stand.never_waiting():
            queued.optimizer.step()
    assert_alike(waiting, queued)


def test_held_state_is_measured_by_a_step_that_follows_a_replay(stand):
    run = Run(stand, "SGD", shapes=[(3,)], lr=2.0, momentum=0.9, capturable=True).step(0)
    graph = stand.capture(run.optimizer.step)
    held = run.optimizer.state[run.values[0]]["momentum_buffer"]
    graph.replay()
    held.fill_(3e38)
    assert run.step(1).optimizer.last_step.skipped


def test_a_slot_that_is_replaced_is_stepped_however_often_the_state_is_read(stand):
    runs = twins(stand)
    for run in runs:
        entry = run.step(1).optimizer.state[run.values[0]]
        old, entry["exp_avg"] = entry["exp_avg"], torch.ones_like(entry["exp_avg"])
        assert run.optimizer.state[run.values[0]]["exp_avg"] is not old
        run.step(2)
    assert_alike(*runs)


@pytest.mark.parametrize("name", ["state", "skipped_step_count", "spike_count", "last_step"])
def test_a_read_cannot_move_another_threads_step_to_its_own_stream(stand, name, monkeypatch):
    optimizer, was_locked = Run(stand, capturable=True).step(0).step(1).optimizer, []
    handle = optimizer._plan.handles[0]
    monkeypatch.setattr(
        handle, "follow_stream", lambda: was_locked.append(optimizer._lock._is_owned())
    )
    getattr(optimizer, name)
    assert set(was_locked) == {True}


@pytest.mark.parametrize("change", ["load", "copy"])
def test_the_latest_stats_outlast_the_queue(stand, change):
    runs = twins(stand)
    for run in runs:
        saved = through_a_file(run.optimizer.state_dict())
        run.step(1).step(2)
        if change == "load":
            run.optimizer.load_state_dict(saved)
        else:
            run.optimizer = copy.deepcopy(run.optimizer)
    assert runs[1].optimizer.last_step == runs[0].optimizer.last_step


def test_a_count_that_the_caller_sets_is_kept(stand):
    runs = twins(stand)
    for run in runs:
        counter = run.optimizer.state[run.values[0]]["step"]
        run.step(1).step(2)
        counter.fill_(40)
        run.step(3)
    assert_alike(*runs)


def test_counts_go_on_past_float32(stand):
    runs = twins(stand)
    for run in runs:
        for entry in run.optimizer.state.values():
            entry["step"].fill_(2**24 - 2)
        run.step(1).step(2).step(3).step(4).step(5)
        assert run.optimizer.state[run.values[0]]["step"].item() == 2**24 + 3
        run.step(6)
    assert_alike(*runs)


def messages_of(run, factors):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed, factor in enumerate(factors):
            run.step(seed, factor)
            run.values[0].sum().item()  # the GPU has then got that far
    return [str(each.message) for each in caught]


def test_warnings_are_the_same_and_come_a_step_later(stand):
    factors = [1] * 22 + [torch.nan, 1, 1e4, 1]
    waiting, queued = (messages_of(run, factors) for run in twins(stand))
    assert queued == waiting
    assert len(queued) == 2


def test_a_skip_before_a_load_is_still_warned_of(stand):
    run = Run(stand, capturable=True).step(0)
    saved = through_a_file(run.optimizer.state_dict())
    run.step(1, torch.nan).optimizer.load_state_dict(saved)
    with pytest.warns(RuntimeWarning, match=r"skipped a step \(1 so far\) at step 2"):
        run.step(2)


def test_reading_the_stats_warns_of_a_skipped_replay(stand):
    run = Run(stand, capturable=True).step(0)
    graph = stand.capture(run.optimizer.step)
    run.fill(1, torch.nan), graph.replay()
    with pytest.warns(RuntimeWarning, match="skipped a step") as caught:
        assert run.optimizer.last_step.skipped
    assert caught[0].filename == __file__


def test_too_many_skips_raise_at_a_later_step(stand):
    run = Run(stand, capturable=True, max_consecutive_skips=2).step(0)
    before = snapshot(run.optimizer)
    messages_of(run, [torch.inf] * 3)
    with pytest.raises(pyrift.NonFiniteError, match="after 2 skipped in a row"):
        run.step(1)
    assert_same(snapshot(run.optimizer), before)
    assert run.step(1).optimizer.last_step.step == 2


def scaled_step(run, scaler, seed, factor):
    scaler.scale(torch.zeros((), device=run.values[0].device))
    run.fill(seed, factor * scaler.get_scale())
    scaler.step(run.optimizer)
    scaler.update()


def test_grad_scaler_skips_in_silence_and_leaves_gradients_unscaled(stand):
    runs = twins(stand, max_grad_norm=1.0)
    for run in runs:
        scaler = torch.amp.GradScaler(stand.place.partition(":")[0], init_scale=1024)
        for seed, factor in enumerate([1, torch.inf, 1, 1]):
            scaled_step(run, scaler, seed, factor)
        assert (scaler.get_scale(), run.optimizer.skipped_step_count) == (512, 0)
        assert torch.equal(run.values[0].grad.cpu(), randn(SHAPES[0], 300))
    assert_alike(*runs)


def test_grad_scaler_cannot_skip_for_ever(stand):
    run = Run(stand, capturable=True, max_consecutive_skips=3).step(0)
    scaler = torch.amp.GradScaler(stand.place.partition(":")[0], init_scale=4)
    for seed in range(4):
        scaled_step(run, scaler, seed, torch.nan)
    with pytest.raises(pyrift.NonFiniteError, match="after 3 skipped in a row"):
        run.optimizer.last_step  # noqa: B018


def guarded(stand, **options):
    runs = Run(stand), Run(stand, "SGD", momentum=0.9, state_precision="bfloat16")
    joint = runs[0]
    joint.values += runs[1].values
    joint.optimizer = pyrift.torch.Guarded([run.optimizer for run in runs], **options)
    return joint.step(0)


def test_guarded_optimizers_share_a_verdict_on_the_gpu(stand):
    waiting, queued = (guarded(stand, max_grad_norm=1.0, capturable=c) for c in (False, True))
    for seed in range(1, 5):
        for run in waiting, queued:
            run.fill(seed).values[-1].grad[3] = torch.nan if seed == 2 else 1
        waiting.optimizer.step()
        with stand.never_waiting():
            queued.optimizer.step()
    assert_alike(waiting, queued)
    assert queued.optimizer.optimizers[1].last_step == waiting.optimizer.last_step


def test_a_joint_failure_is_raised_once_and_names_its_cause(stand):
    run = guarded(stand, max_consecutive_skips=1, capturable=True)
    for seed in (1, 2):
        run.fill(seed).values[0].grad[0, 1] = torch.inf
        run.optimizer.step()
    assert run.optimizer.skipped_step_count == 1
    with pytest.raises(pyrift.NonFiniteError, match=r"element 1 .* is inf"):
        run.step(3)
    assert run.step(3).optimizer.last_step.step == 2


def test_the_tally_is_reduced_on_the_stream(stand, tmp_path):
    dist.init_process_group(stand.backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        waiting, queued = twins(stand, max_grad_norm=1.0, shard_group=dist.group.WORLD)
        step = queued.optimizer.step
        for seed in range(1, 5):
            if seed == 3 and stand.backend == "nccl":  # the emulator cannot capture torch's work
                step = stand.capture(step).replay
            factor = torch.nan if seed in (2, 3) else 1
            waiting.step(seed, factor), queued.fill(seed, factor)
            with stand.never_waiting():
                step()
        assert_alike(waiting, queued)
        del step  # NCCL waits for its graphs to be destroyed
    finally:
        dist.destroy_process_group()


def test_two_ranks_agree(stand, tmp_path):
    if stand.backend == "nccl":
        pytest.skip("NCCL needs a GPU for each rank")
    for output in on_two_ranks("tests.torch.capturable_ranks", tmp_path):
        assert output.endswith("agreed\n"), output


def refused_in_capture(stand, optimizer, match):
    def work():
        with pytest.raises(pyrift.InvalidArgumentError, match=match):
            optimizer.step()

    with warnings.catch_warnings(action="ignore"):  # that the graph is empty
        stand.capture(work)


def test_a_capture_needs_the_flag_and_a_step_before_it(stand):
    refused_in_capture(stand, Run(stand).step(0).step(1).optimizer, "capturable")
    refused_in_capture(stand, Run(stand, capturable=True).optimizer, "take a step first")


def test_a_capture_refuses_to_freeze_what_is_meant_to_change(stand):
    run = Run(stand, capturable=True)
    torch.optim.lr_scheduler.StepLR(run.optimizer, 1)
    refused_in_capture(stand, run.step(0).optimizer, "freeze lr")
    betas = torch.tensor(0.9), torch.tensor(0.99)
    refused_in_capture(stand, Run(stand, capturable=True, betas=betas).step(0).optimizer, "betas")


def test_a_number_that_a_graph_has_missed_is_told_of_until_a_step_passes_it_on(stand):
    waiting, queued = twins(stand)
    graph = stand.capture(queued.optimizer.step)
    for run in waiting, queued:
        run.optimizer.param_groups[0]["betas"] = 0.5, 0.9
    for _ in range(2):
        with pytest.raises(pyrift.InvalidArgumentError, match="betas was changed after"):
            queued.optimizer.last_step  # noqa: B018
    waiting.step(1).step(2), queued.step(1).fill(2), graph.replay()
    assert_alike(waiting, queued)


def test_a_keyword_or_a_group_that_a_graph_would_miss_is_refused_at_once(stand):
    waiting, queued = twins(stand)
    graph, optimizer = stand.capture(queued.optimizer.step), queued.optimizer
    optimizer.max_grad_norm = None  # as it was
    with pytest.raises(pyrift.InvalidArgumentError, match="miss a change to max_grad_norm"):
        optimizer.max_grad_norm = 0.5
    with pytest.raises(pyrift.InvalidArgumentError, match="miss a new group"):
        optimizer.add_param_group({"params": [torch.ones(1, device=stand.place)]})
    waiting.step(1).step(2), queued.fill(1), graph.replay(), queued.step(2)
    assert_alike(waiting, queued)


@pytest.mark.parametrize("is_tensor", [False, True])
def test_a_rate_that_takes_the_place_of_a_captured_tensor_is_refused(stand, is_tensor):
    run = Run(stand, lr=torch.tensor(0.5, device=stand.place), capturable=True).step(0)
    group, optimizer = run.optimizer.param_groups[0], run.optimizer
    stand.capture(optimizer.step)
    captured = weakref.ref(group["lr"])
    group["lr"] = torch.tensor(0.25, device=stand.place) if is_tensor else 0.5
    optimizer.defaults["lr"] = 0.5  # so that only the graph needs the tensor
    assert captured() is not None  # a replay would read it
    for call in optimizer.step, lambda: optimizer.last_step:
        with pytest.raises(pyrift.InvalidArgumentError, match="lr that is assigned"):
            call()
    optimizer.forget_graphs()
    assert run.step(1).optimizer.last_step.step == 2


def test_what_would_leave_a_graph_behind_is_refused_until_it_is_forgotten(stand):
    waiting, queued = twins(stand)
    graph, optimizer = stand.capture(queued.optimizer.step), queued.optimizer
    with pytest.raises(pyrift.InvalidArgumentError, match="forget_graphs"):
        optimizer.load_state_dict(optimizer.state_dict())
    waiting.step(1), queued.fill(1), graph.replay()
    for run in waiting, queued:
        run.optimizer.param_groups[0]["maximize"] = True
    with pytest.raises(pyrift.InvalidArgumentError, match="maximize was changed after"):
        optimizer.last_step  # noqa: B018
    for _ in range(2):
        with pytest.raises(pyrift.InvalidArgumentError, match="forget_graphs"):
            optimizer.step()
    optimizer.forget_graphs()
    assert_alike(waiting.step(2), queued.step(2))


def test_raising_is_refused():
    with pytest.raises(pyrift.InvalidArgumentError, match=r'capturable.*"raise"'):
        pyrift.torch.Adam([torch.ones(1)], capturable=True, on_nonfinite="raise")


def with_a_table(stand):
    model = torch.nn.BatchNorm1d(2).eval()
    model.register_buffer("table", torch.ones(3))
    return model.to(stand.place)


def test_buffers_that_no_batch_changes_are_no_obstacle(stand):
    runs = [Run(stand, capturable=each, model=with_a_table(stand)) for each in (False, True)]
    for run in runs:
        run.step(0).optimizer.model.table.add_(1)
        run.optimizer.max_grad_norm = 0.5  # so that the buffers are looked at again
        run.step(1).step(2, torch.nan).step(3)
    with stand.never_waiting():
        runs[1].optimizer.step()
    assert_alike(runs[0].step(3), runs[1])


def test_what_needs_the_verdict_at_once_is_refused(stand):
    with pytest.raises(pyrift.InvalidArgumentError, match="changes a buffer, here 'running_mean'"):
        Run(stand, capturable=True, model=torch.nn.BatchNorm1d(2)).step(0)
    model = with_a_table(stand)
    run = Run(stand, capturable=True, model=model)
    model.table.data.add_(1)  # as a forward pass may, leaving the version as it was
    with pytest.raises(pyrift.InvalidArgumentError, match="changes a buffer, here 'table'"):
        run.step(0)
    ours, other = Run(stand, capturable=True), torch.ones(1, device=stand.place)
    other.grad = torch.ones_like(other)
    with pytest.raises(pyrift.InvalidArgumentError, match="not pyrift's"):
        pyrift.torch.Guarded([ours.optimizer, torch.optim.SGD([other])]).step()


def test_a_sparse_gradient_is_made_dense(stand):
    runs = twins(stand, "SGD", torch.float32, [(6, 2)])
    for run in runs:
        run.values[0].grad = run.fill(1).values[0].grad.to_sparse(1)
        run.optimizer.step()
    assert_alike(*runs)


def test_a_whole_training_step_is_captured(gpu):
    def train(is_captured):
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3)
        model = torch.nn.Sequential(*layers).to(gpu)
        optimizer = pyrift.torch.AdamW(model.parameters(), max_grad_norm=1.0, capturable=True)
        inputs, labels = torch.randn(32, 8, device=gpu), torch.randint(3, (32,), device=gpu)

        def step():
            optimizer.zero_grad()
            pyrift.torch.functional.cross_entropy(model(inputs), labels, wait=False).backward()
            optimizer.step()

        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize(), step(), torch.cuda.synchronize()
        if is_captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        for first_label in 0, 7, 1:  # there is no class 7
            labels[0] = first_label
            graph.replay() if is_captured else step()
        assert (optimizer.last_step.step, optimizer.skipped_step_count) == (3, 1)
        return snapshot(optimizer)

    assert_same(train(is_captured=True), train(is_captured=False))
