"""The optimizer under `prepare`, against the stock Trainer."""

import math
import re
import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TrainerCallback

import pyrift.torch
from pyrift.errors import InvalidArgumentError
from pyrift.transformers import prepare
from tests.support import builds
from tests.torch.trainers import (
    VOCABULARY,
    arguments,
    assert_same_run,
    compare,
    logged,
    tiny,
    trainer_of,
    watching,
    weights,
)
from tests.torch.twins import assert_same

GUARDS = "only guards its steps"


def test_the_step_takes_over_the_norm(monkeypatch):
    trainer = trainer_of(tiny())
    monkeypatch.delattr(type(trainer.accelerator), "clip_grad_norm_")
    assert prepare(trainer) is trainer
    trainer.train()
    optimizer = trainer.optimizer.optimizer
    assert type(optimizer) is pyrift.torch.AdamW
    assert (optimizer.model, optimizer.max_grad_norm) == (trainer.model, 0.7)
    assert list(optimizer.gradient_norms()) == list(dict(trainer.model.named_parameters()))
    assert min(logged(trainer, "grad_norm")) > 0.7  # so the comparisons below cover clipping


def test_a_step_is_read_only_for_the_log(monkeypatch):
    """Reading it makes a capturable optimizer wait for the GPU."""
    trainer, readers = prepare(trainer_of(tiny(), logging_steps=2, max_steps=4)), []

    def spy(self, name):
        caller = sys._getframe(1)
        if name == "last_step" and caller.f_globals["__name__"].startswith("pyrift.transformers"):
            readers.append(caller.f_code.co_name)
        return object.__getattribute__(self, name)

    monkeypatch.setattr(pyrift.torch.AdamW, "__getattribute__", spy, raising=False)
    trainer.train()
    assert readers == ["log", "log"]


def test_without_clipping():
    compare(lambda: trainer_of(tiny(), max_grad_norm=0))


def test_without_validation_trainer_goes_on_clipping():
    compare(lambda: trainer_of(tiny()), validation="none")


@pytest.mark.parametrize(
    ("optim", "options", "kind"),
    [
        ("adamw_torch", None, "AdamW"),
        ("sgd", "momentum=0.9,nesterov=true", "SGD"),
        ("rmsprop", "eps=1e-3", "RMSprop"),
        ("adagrad", "eps=1e-3", "Adagrad"),
        ("adafactor", None, "Guarded"),
    ],
)
def test_the_chosen_rule_is_kept(optim, options, kind):
    told = GUARDS if kind == "Guarded" else None
    trainer = compare(lambda: trainer_of(tiny(), optim=optim, optim_args=options), told=told)
    assert type(trainer.optimizer.optimizer) is getattr(pyrift.torch, kind)


def with_optimizer(kind, part=slice(None), limit=0.7, **options):
    model = tiny()
    optimizer = kind(list(model.parameters())[part], lr=0.01, eps=1e-4, **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return trainer_of(model, given={"optimizers": (optimizer, schedule)}, max_grad_norm=limit)


@pytest.mark.parametrize("part", [slice(None), slice(3)], ids=["all", "some parameters"])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, pyrift.torch.Adam])
def test_the_users_optimizer_and_schedule_are_kept(kind, part):
    compare(lambda: with_optimizer(kind, part), told=GUARDS if kind is torch.optim.AdamW else None)


@pytest.mark.parametrize("limit", [0, 5])
def test_the_users_own_limit_is_kept(limit):
    trainer = compare(lambda: with_optimizer(pyrift.torch.Adam, limit=limit, max_grad_norm=0.1))
    assert trainer.optimizer.optimizer.max_grad_norm == 0.1


def test_a_class_with_keywords():
    given = {"optimizer_cls_and_kwargs": (torch.optim.Adam, {"eps": 1e-4, "amsgrad": True})}
    trainer = compare(lambda: trainer_of(tiny(), given=given))
    assert type(trainer.optimizer.optimizer) is pyrift.torch.Adam


def test_a_model_in_place_of_the_trainer_is_refused():
    with pytest.raises(InvalidArgumentError, match="takes the Trainer"):
        prepare(tiny())


def test_keywords_that_cannot_work_are_refused():
    with pytest.raises(TypeError, match=r"'lr'.*TrainingArguments"):
        prepare(trainer_of(tiny()), lr=1)
    with pytest.raises(InvalidArgumentError, match=r"state_precision.*Adafactor"):
        prepare(trainer_of(tiny(), optim="adafactor"), state_precision="int8").train()


def test_preparing_and_training_twice():
    theirs, ours = trainer_of(tiny()), prepare(prepare(trainer_of(tiny())), spike_factor=7)
    with watching() as seen:
        for trainer in (theirs, ours, theirs, ours):
            trainer.train()
            trainer.args.max_grad_norm = 1.5
    assert_same_run(ours, theirs)
    assert (seen.fused, seen.told) == (8, [])
    assert ours.optimizer.optimizer.spike_factor == 7


class Spoiling(TrainerCallback):
    """Multiplies the gradient of the head at some steps."""

    def __init__(self, model, factors):
        self.factors, self.step = factors, 0
        model.lm_head.weight.register_hook(lambda gradient: gradient * factors.get(self.step, 1))

    def on_step_begin(self, args, state, control, **_):
        self.step = state.global_step + 1


def spoiled(factors, **options):
    model = tiny()
    return trainer_of(model, given={"callbacks": [Spoiling(model, factors)]}, **options)


def test_the_log_shows_skips_and_spikes():
    trainer = prepare(spoiled({2: math.nan, 25: 1e6}, max_steps=26, max_grad_norm=0))
    with pytest.warns(RuntimeWarning, match="lm_head.weight"):
        trainer.train()
    assert logged(trainer, "skipped_steps") == [0] + [1] * 25
    assert logged(trainer, "spikes") == [0] * 24 + [1] * 2
    norms = logged(trainer, "grad_norm")
    assert not math.isfinite(norms[1]) and norms[24] > 1e4
    assert all(each.isfinite().all() for each in trainer.model.parameters())


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_float16_autocast_with_an_overflow(optim, monkeypatch):
    def run(change):
        """accelerate only sets this up by itself on a GPU."""
        trainer = change(spoiled({2: math.inf}, optim=optim, learning_rate=1e-3))
        accelerator = trainer.accelerator
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", 1024), True
        monkeypatch.setattr(accelerator.state, "_mixed_precision", "fp16")
        trainer.train()
        assert accelerator.scaler.get_scale() == 512
        assert not math.isfinite(trainer.state.log_history[1].pop("grad_norm"))
        return trainer

    theirs = run(lambda trainer: trainer)
    with watching() as seen:
        assert_same_run(run(prepare), theirs, 3e-3)
    assert seen.fused == 4


def saving(folder, family, dtype=torch.float32, **options):
    model = tiny(family, dtype)
    return trainer_of(model, folder=folder, save_strategy="steps", save_steps=2, **options)


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float32, "float32"), (torch.bfloat16, "int8")]
)
def test_a_resumed_run_ends_bit_for_bit_the_same(tmp_path, dtype, precision):
    whole, resumed = (
        prepare(saving(tmp_path, "gpt2", dtype), state_precision=precision) for _ in "ab"
    )
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_same(weights(resumed), weights(whole))
    assert logged(resumed, "grad_norm") == logged(whole, "grad_norm")
    state = resumed.optimizer.state[resumed.model.lm_head.weight]
    assert ("exp_avg_codes" in state) == (precision == "int8")


@pytest.mark.filterwarnings("ignore:pyrift kept")
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adafactor"])
@pytest.mark.parametrize("prepared", [0, 1], ids=["to stock", "from stock"])
def test_a_run_can_switch_at_a_checkpoint(tmp_path, optim, prepared):
    trainers = [saving(tmp_path, "llama", optim=optim) for _ in "ab"]
    prepare(trainers[prepared])
    trainers[0].train()
    trainers[1].train(str(tmp_path / "checkpoint-2"))
    assert_same_run(*trainers)


def tokenizer():
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, "3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_keeps_its_own_head(method, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = [{"prompt": f"{n} 5 ", "chosen": f"{n + 1} 7 ", "rejected": "9 "} for n in range(4, 20)]
    if method == "SFT":
        rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]

    def make():
        return getattr(trl, f"{method}Trainer")(
            tiny(),
            args=arguments(tmp_path, getattr(trl, f"{method}Config")),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer(),
            **({"ref_model": tiny()} if method == "DPO" else {}),
        )

    trainer = compare(make, told="fuses it already", fused=0)
    assert type(trainer.optimizer.optimizer) is pyrift.torch.AdamW


def test_the_example_shows_one_loss_curve_twice(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    small = "--steps", 4, "--batch", 2, "--length", 16, "--dtype", "float32", "--rate", 0.01
    command = sys.executable, "examples/finetune.py", "--model", tmp_path, "--state", "float32"
    output = builds.run(*command, *small, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    pairs = re.findall(r"loss at step \d+ +([\d.]+) +([\d.]+)", output)
    theirs, ours = ([float(each) for each in side] for side in zip(*pairs, strict=True))
    assert len(ours) == 4 and ours[-1] < ours[0]
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert re.search(r"seconds a step +[\d.]+ +[\d.]+ .*\npeak MB +\d+ +\d+ ", output)
