"""Schedule-Free and `ema_decay` under Trainer, which calls `train()` and `eval()` by itself."""

import pytest
import schedulefree
import torch
from transformers import TrainerCallback

import pyrift.torch
from pyrift.transformers import prepare
from tests.torch.trainers import compare, examples, logged, tiny, trainer_of, weights

EVALUATED = {"eval_strategy": "steps", "eval_steps": 3, "lr_scheduler_type": "constant"}


def with_optimizer(kind, **options):
    model = tiny()
    optimizer = kind(model.parameters(), 0.01, eps=1e-4, warmup_steps=2)
    given = {"optimizers": (optimizer, None), "eval_dataset": examples(2)}
    return trainer_of(model, given=given, **EVALUATED | options)


def test_schedule_free_trains_and_evaluates_as_the_package_does():
    ours, theirs = map(
        with_optimizer, (pyrift.torch.AdamWScheduleFree, schedulefree.AdamWScheduleFree)
    )
    ours.train(), theirs.train()
    for key in "loss", "eval_loss":
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-5) != []
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("step", [2, 3], ids=["train mode", "eval mode"])
def test_schedule_free_resumes_from_either_mode(step, tmp_path):
    options = {"folder": tmp_path, "save_strategy": "steps", "save_steps": step}
    whole, resumed = (with_optimizer(pyrift.torch.AdamWScheduleFree, **options) for _ in "ab")
    whole.train()
    folder = tmp_path / f"checkpoint-{step}"
    assert torch.load(folder / "optimizer.pt")["param_groups"][0]["train_mode"] == (step == 2)
    resumed.train(resume_from_checkpoint=str(folder))
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


def test_prepare_puts_ours_in_the_place_of_the_packages():
    given = {"eval_dataset": examples(2)}
    options = EVALUATED | {"optim": "schedule_free_adamw", "eval_steps": 2}
    trainer = compare(lambda: trainer_of(tiny(), given=given, **options))
    assert type(trainer.optimizer.optimizer) is pyrift.torch.AdamWScheduleFree


def test_after_prepare_it_is_the_average_that_is_saved_and_left_in_the_model(tmp_path):
    def make(**options):
        return with_optimizer(pyrift.torch.AdamWScheduleFree, eval_strategy="no", **options)

    saving = {"folder": tmp_path, "save_strategy": "steps", "save_steps": 3}
    saved, ended, plain = prepare(make(**saving)), prepare(make(max_steps=3)), make(max_steps=3)
    saved.train(), ended.train(), plain.train()
    plain.optimizer.eval()
    loaded = type(saved.model).from_pretrained(tmp_path / "checkpoint-3")
    for found in weights(ended), loaded.state_dict():
        torch.testing.assert_close(found, weights(plain), rtol=1e-4, atol=1e-4)


def test_a_save_that_a_later_callback_asks_for_holds_the_average_too(tmp_path):
    class Saving(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 2

    trainer = prepare(with_optimizer(pyrift.torch.AdamWScheduleFree, folder=tmp_path))
    trainer.add_callback(Saving())
    trainer.train()
    assert not torch.load(tmp_path / "checkpoint-2/optimizer.pt")["param_groups"][0]["train_mode"]


def test_prepare_takes_an_ema_decay():
    trainer = prepare(trainer_of(tiny()), ema_decay=0.5)
    trainer.train()
    optimizer, weight = trainer.optimizer.optimizer, trainer.model.lm_head.weight
    assert optimizer.state[weight]["ema_count"] == 4
    loss = trainer.evaluate(examples(2))["eval_loss"]
    with optimizer.averaged_parameters():
        assert trainer.evaluate(examples(2))["eval_loss"] != loss
    assert trainer.evaluate(examples(2))["eval_loss"] == loss
