"""With `capturable=True` a GPU decides the step, with the same bits. Elsewhere nothing changes."""

import numpy as np
import pytest

import pyrift
from tests.support.model import Model, bits, normal, random_arrays
from tests.support.queued import CAPTURABLE
from tests.support.variants import ADAM, ADAMW, FORMATS, RULES, SCHEDULE_FREE, SGD, VARIANTS

# More than one tile of each pass, a tail, and tensors with one element and with none.
SHAPES = {"long": (33_000,), "matrix": (7, 19), "scalar": (), "empty": (0, 3)}


def capturable(variants):
    return [variant for variant in variants if variant.rule in CAPTURABLE]


def twins(device, variant, values, **options):
    """One whose host decides, and one whose device does."""
    options = {"on_nonfinite": "skip"} | options
    return [Model(device, variant, values, capturable=each, **options) for each in (False, True)]


def eventful_gradients(step, dtype, shapes):
    """Ordinary ones, with a NaN, a spike, the largest that fit, tiny ones, zeros and gaps."""
    rng = np.random.default_rng(step)
    largest = float(np.finfo(np.float16 if dtype == np.float16 else np.float32).max)
    factor = {22: 1e3, 24: largest / 8, 26: 1e-30, 27: 0}.get(step, 1)
    gradients = {n: (normal(rng, s, np.float64) * factor).astype(dtype) for n, s in shapes.items()}
    if step in (0, 23):
        gradients["matrix"][3, 4] = np.nan
    if step in (1, 25):
        del gradients["scalar"]
    return gradients


def assert_alike_through_events(device, variant, dtype, shapes, **options):
    waiting, queued = twins(device, variant, random_arrays(0, dtype, shapes), **options)
    for step in range(29):
        gradients = {n: device.put(g) for n, g in eventful_gradients(step, dtype, shapes).items()}
        expected = waiting.optimizer.step(gradients)
        with device.never_waiting():
            stats = queued.optimizer.step(gradients)
        if step % 3 == 0 or step > 20:  # so that some steps are queued behind others
            np.testing.assert_equal(tuple(stats), tuple(expected))
            np.testing.assert_equal(
                queued.optimizer.gradient_norms(), waiting.optimizer.gradient_norms()
            )
    assert queued.snapshot() == waiting.snapshot()
    assert queued.optimizer.spike_count == waiting.optimizer.spike_count
    assert queued.optimizer.skipped_step_count >= 2


@pytest.mark.parametrize("variant", capturable(VARIANTS), ids=str)
def test_every_option_gives_the_same_bits(device, variant, dtype):
    assert_alike_through_events(device, variant, dtype, SHAPES | {"long": (300,)})


@pytest.mark.parametrize("rule", capturable(RULES), ids=lambda variant: variant.rule)
@pytest.mark.parametrize("storage", FORMATS, ids=str)
def test_every_format_gives_the_same_bits(device, rule, storage):
    options = {"state_precision": storage.precision, "maximum_gradient_norm": None}
    assert_alike_through_events(device, rule, storage.dtype, SHAPES | {"long": (300,)}, **options)


def test_tiles_and_pages_give_the_same_bits(device, storage):
    assert_alike_through_events(device, ADAMW, np.float32, SHAPES, **storage)


def test_more_tensors_than_one_launch_carries(device):
    values = random_arrays(0, shapes={str(index): (2,) for index in range(600)})
    waiting, queued = twins(device, ADAM, values)
    gradients = {name: device.put(value[::-1].copy()) for name, value in values.items()}
    assert queued.optimizer.step(gradients) == waiting.optimizer.step(gradients)
    assert queued.outcome() == waiting.outcome()


def test_a_step_without_checks_gives_the_same_bits(device):
    options = {"validation": "none", "on_nonfinite": "raise", "maximum_gradient_norm": None}
    waiting, queued = (model.train(3) for model in twins(device, ADAMW, None, **options))
    assert queued.snapshot() == waiting.snapshot()


def test_skipping_is_the_default_and_raising_is_refused(device):
    assert Model(device, ADAM, capturable=True).optimizer.options["on_nonfinite"] == "skip"
    with pytest.raises(pyrift.InvalidArgumentError, match=r'capturable.*"raise"'):
        Model(device, ADAM, capturable=True, on_nonfinite="raise")


def one_number(device, variant=ADAM, **options):
    model = Model(device, variant, {"p": np.zeros(1)}, capturable=True, **options)
    model.write_gradients({"p": 1})
    return model


def test_a_rate_on_the_device_is_for_one_step(device):
    model = one_number(device, SGD, learning_rate=1)
    model.optimizer.step(learning_rate=device.put(np.float32(0.25)))
    model.write_gradients({"p": 1})
    model.optimizer.step()
    assert model.values()["p"] == -1.25


@pytest.mark.parametrize("rate", [np.nan, -1])
def test_a_bad_rate_on_the_device_fails_the_step(device, rate):
    model = one_number(device)
    with model.refuses(pyrift.InvalidArgumentError, f"learning_rate is {rate}"):
        tuple(model.optimizer.step(learning_rate=device.put(np.float32(rate))))


@pytest.fixture
def gpu(device):
    if device.backend != "cuda":
        pytest.skip("needs --device with CUDA arrays")
    return device


@pytest.mark.gpu
class TestOnlyOnCuda:
    def test_replays_read_the_rate_and_skip_a_nan(self, gpu):
        model, rate, gradient = one_number(gpu), gpu.put(np.float64(0)), gpu.put(np.ones(1))
        graph = gpu.capture(lambda: model.optimizer.step([gradient], learning_rate=rate))
        assert (model.values()["p"], model.optimizer.step_count) == (0, 0)
        for number, g in [(0.1, 1), (0.3, np.nan), (0.05, 1), (0, 1)]:
            gpu.write(rate, number), gpu.write(gradient, g)
            graph.replay()
            assert model.optimizer.last_step.skipped == np.isnan(g)
        assert model.values()["p"] == pytest.approx(-0.15, rel=1e-7)
        assert (model.optimizer.step_count, model.optimizer.skipped_step_count) == (3, 1)

    def test_replays_follow_options_loads_and_steps_between_them(self, gpu):
        waiting, queued = twins(gpu, ADAMW, None)
        queued.optimizer.beta1 = waiting.optimizer.beta1 = 0.8  # first sent within the capture
        graph = gpu.capture(queued.optimizer.step)
        saved = Model(gpu, ADAMW).train(2).optimizer.state()
        changes = [
            lambda model: None,
            lambda model: setattr(model.optimizer, "beta1", 0.5),
            lambda model: model.train(1),
            lambda model: model.optimizer.load_state(saved),
            lambda model: setattr(model.optimizer, "maximum_gradient_norm", 0.1),
        ]
        for seed, change in enumerate(changes):
            for model in waiting, queued:
                change(model)
                model.randomize_gradients(seed)
            waiting.optimizer.step()
            graph.replay()
            assert queued.snapshot() == waiting.snapshot()

    def test_each_graph_keeps_the_gradients_that_were_bound_at_its_capture(self, gpu):
        model, graphs = one_number(gpu, SGD, learning_rate=1, maximum_gradient_norm=None), []
        gradients = [gpu.put(np.zeros(1)) for _ in range(2)]
        for gradient in gradients:
            model["p"].gradient = gradient
            graphs.append(gpu.capture(model.optimizer.step))
        for index, number in [(1, 1), (0, 2), (1, 4)]:
            gpu.write(gradients[index], number)
            graphs[index].replay()
        assert model.values()["p"] == -7

    def test_a_replay_in_eval_mode_changes_nothing(self, gpu):
        model = Model(gpu, SCHEDULE_FREE, capturable=True).train(2)
        graph = gpu.capture(model.optimizer.step)
        model.optimizer.eval()
        model.randomize_gradients(0)
        with model.refuses(pyrift.InvalidArgumentError, "replayed.*eval mode"):
            graph.replay()
            model.optimizer.last_step  # noqa: B018

    def test_too_many_skips_fail_a_later_call_once(self, gpu):
        model, bad = one_number(gpu, max_consecutive_skips=2), [gpu.put(np.array([np.inf]))]
        for _ in range(3):
            model.optimizer.step(bad)
        assert model.optimizer.skipped_step_count == 2
        with pytest.raises(
            pyrift.NonFiniteError, match=r"after 2 skipped.*element 0 .* 'p' is inf"
        ):
            model.optimizer.step()
        assert model.optimizer.step().step == 1

    def test_stats_expire_with_the_next_step(self, gpu):
        model = one_number(gpu)
        read = model.optimizer.step()
        assert read.step == 1
        unread = model.optimizer.step()
        model.optimizer.step()
        assert read.step == 1
        with pytest.raises(pyrift.InvalidArgumentError, match="before the next"):
            unread.step  # noqa: B018

    def test_stats_outlast_a_step_that_is_refused(self, gpu):
        model = one_number(gpu)
        stats = model.optimizer.step()
        with pytest.raises(pyrift.InvalidArgumentError, match="gradient_scale"):
            model.optimizer.step(gradient_scale=0)
        assert stats.step == 1

    def test_what_would_wait_is_refused_in_a_capture(self, gpu):
        waiting, queued = (model.train(1) for model in twins(gpu, ADAM, None))
        before = bits(waiting.values())

        def capture():
            for call in waiting.optimizer.step, queued.optimizer.state:
                with pytest.raises(pyrift.InvalidArgumentError, match="CUDA graph"):
                    call()
            queued.optimizer.step()

        gpu.capture(capture).replay()
        assert bits(waiting.values()) == before
        assert (waiting.optimizer.step().step, queued.optimizer.step_count) == (2, 2)

    def test_a_rate_on_the_device_is_not_an_option(self, gpu):
        with pytest.raises(pyrift.InvalidArgumentError, match=r"pass it to step\(\)"):
            one_number(gpu, learning_rate=gpu.put(np.float32(0.1)))
