"""`muon_with_adamw`: which rule gets what, and that the two behave as one optimizer."""

import numpy as np
import pytest

import pyrift
from tests.reference import muon_oracle
from tests.support.model import Model, bits, random_arrays
from tests.support.variants import Variant

SHAPES = {"embed": (9, 4), "bias": (6,), "hidden": (6, 4), "experts": (2, 3, 4), "head": (9, 6)}
JOINT = Variant("muon_with_adamw", {})


def model_on(device, **options):
    return Model(device, JOINT, random_arrays(0, np.float64, SHAPES), **options)


def rule_of(name, shape, **arguments):
    values = {"anchor": np.ones((2, 2)), name: np.ones(shape)}
    both = pyrift.muon_with_adamw(values, **arguments).optimizers
    (owner,) = (each for each in both if name in each.parameter_names)
    group = owner.groups[owner._binding.group_indices[owner.parameter_names.index(name)]]
    if isinstance(owner, pyrift.Muon):
        return "stack" if group.stacked else "matrix"
    return "table" if group.weight_decay else "vector"


@pytest.mark.parametrize(
    ("name", "shape", "role"),
    [
        ("blocks.0.attention.weight", (4, 4), "matrix"),
        ("params.MultiHeadDotProductAttention_0.out.kernel", (2, 3, 4), "matrix"),
        ("multi_head_attention.weight", (4, 4), "matrix"),
        ("time_embed.mlp.weight", (4, 4), "matrix"),
        ("member.weight", (4, 4), "matrix"),
        ("conv.weight", (4, 2, 3, 3), "matrix"),
        ("moe.experts.up", (2, 4, 4), "stack"),
        ("transformer.wte.weight", (9, 4), "table"),
        ("model.embed_tokens.weight", (9, 4), "table"),
        ("params.Embed_0.embedding", (9, 4), "table"),
        ("pos_emb", (1, 9, 4), "table"),
        ("lm_head.weight", (9, 4), "table"),
        ("transformer/~/lm_head.w", (4, 9), "table"),
        ("params.TokenEmbedding_0.weight", (9, 4), "table"),
        ("lm_head.lora_B.default.weight", (9, 2), "table"),
        ("embed_tokens.q_proj.lora_B.default.weight", (9, 2), "matrix"),
        ("one_filter.weight", (1, 3, 4), "table"),
        ("norm.weight", (4,), "vector"),
        ("gate", (1, 4, 1), "vector"),
        ("attention.query.bias", (2, 4), "vector"),
        ("temperature", (), "vector"),
    ],
)
def test_roles_follow_from_names_and_shapes(name, shape, role):
    assert rule_of(name, shape) == role


def test_the_caller_can_name_more():
    assert rule_of("out.weight", (4, 4), also_adamw="out") == "table"
    assert rule_of("layers.w", (3, 4, 4), stacks=["layers.w"]) == "stack"
    assert rule_of("layers.norm.weight", (3, 4), stacks="layers") == "vector"
    assert rule_of("kernel", (1, 3, 4), outputs_last=True) == "matrix"
    assert rule_of("kernel", (3, 4, 1), outputs_last=True) == "table"
    with pytest.raises(pyrift.InvalidArgumentError, match="also_adamw has 'ou', which names"):
        rule_of("out.weight", (4, 4), also_adamw=["ou"])


@pytest.mark.parametrize(
    ("parameters", "options", "match"),
    [
        ({"b": np.ones(3)}, {}, "no hidden matrix"),
        ({"w": np.ones((2, 2))}, {"lr": 1}, "no option 'lr'"),
        ({1: np.ones((2, 2))}, {}, "must be a string"),
        ([pyrift.Group({"w": np.ones(s)}) for s in (2, (2, 2))], {}, "two parameters are named"),
    ],
)
def test_refusals(parameters, options, match):
    with pytest.raises(pyrift.InvalidArgumentError, match=match):
        pyrift.muon_with_adamw(parameters, **options)


@pytest.mark.parametrize(
    "form", [dict, lambda named: list(named.values())], ids=["named", "listed"]
)
def test_a_step_is_each_rules_own_under_one_norm(device, form):
    model, gradients = model_on(device, learning_rate=0.1), random_arrays(1, np.float64, SHAPES)
    before = model.values()
    stats = model.optimizer.step(form({name: device.put(g) for name, g in gradients.items()}))
    norms = {name: np.linalg.norm(gradient) for name, gradient in gradients.items()}
    assert stats.gradient_norm == pytest.approx(np.linalg.norm(list(norms.values())))
    assert model.optimizer.gradient_norms() == pytest.approx(norms)
    for name, found in model.values().items():
        g, value = gradients[name] / stats.gradient_norm, before[name]
        exact = value - 0.1 * (0.1 * value * (name != "bias") + g / (np.abs(g) + 1e-8))
        if name in ("hidden", "experts"):
            own = {"learning_rate": 0.1, "match_rms_adamw": True, "stacked": name == "experts"}
            exact, _ = muon_oracle.update(value, 0, g, own)
        np.testing.assert_allclose(found, exact, rtol=1e-9)


def test_it_has_all_that_one_optimizer_has_but_groups(device):
    model = model_on(device)
    model.randomize_gradients(0)
    joint = model.optimizer
    assert joint.step() == joint.last_step
    public = {name for name in dir(pyrift.Optimizer) if not name.startswith("_")}
    assert {name for name in public if not hasattr(joint, name)} == {"groups"}
    full = {name: device.get(value) for name, value in joint.full_values().items()}
    assert list(full) == list(SHAPES) and bits(full) == bits(model.values())


def test_a_bad_gradient_on_either_side_skips_both(device):
    model = model_on(device, on_nonfinite="skip").train(1)
    before = model.outcome()
    for name in "bias", "hidden":
        model.randomize_gradients(0)
        model.write_gradients({name: np.nan})
        assert model.optimizer.step().skipped
    assert model.outcome() == before and model.optimizer.skipped_step_count == 2


def test_options_and_groups_reach_the_rule_that_has_them():
    named = random_arrays(0, np.float64, SHAPES)
    group = pyrift.Group(named, learning_rate_scale=2, iterations=3, beta1=0.5)
    with pyrift.muon_with_adamw([group], epsilon=1e-3, momentum=0.8) as joint:
        muon, adamw = joint.optimizers
        joint.learning_rate = 0.25
        assert (muon.epsilon, muon.momentum, adamw.epsilon) == (1e-7, 0.8, 1e-3)
        assert {(each.learning_rate, each.iterations) for each in muon.groups} == {(0.5, 3)}
        assert {(each.learning_rate, each.beta1) for each in adamw.groups} == {(0.5, 0.5)}
        assert joint.state_payload_bytes == 8 * (24 + 24) + 16 * (36 + 6 + 54)
        with pytest.raises(AttributeError, match="one of `optimizers`"):
            joint.momentum = 0.5
    assert muon.closed and adamw.closed and joint.closed


def test_a_checkpoint_resumes_both_rules_and_their_options(device, tmp_path):
    first, second = (model_on(device, state_precision="int8") for _ in range(2))
    first.train(2).optimizer.learning_rate = 0.01
    first.optimizer.optimizers[1].beta2 = 0.5
    pyrift.save_checkpoint(tmp_path / "saved", first.parameters, first.optimizer)
    assert pyrift.load_checkpoint(tmp_path / "saved", second.parameters, second.optimizer).step == 2
    assert second.train(2).outcome() == first.train(2).outcome()
    with pytest.raises(pyrift.CheckpointError, match="2 joined optimizers, not 1"):
        pyrift.load_checkpoint(tmp_path / "saved", first.parameters, pyrift.AdamW(first.parameters))


@pytest.mark.parametrize("spoiled", ["exp_avg.bias", "momentum_buffer.hidden", "exp_avg.unknown"])
def test_a_state_that_one_rule_refuses_changes_neither(device, spoiled):
    model = model_on(device, maximum_gradient_norm=None).train(1)
    state = model.optimizer.state()
    state[spoiled] = state.get(spoiled, np.zeros(1)) + np.nan
    model.train(1)
    before = model.outcome()
    with pytest.raises(pyrift.RiftError, match=spoiled.partition(".")[2]):
        model.optimizer.load_state(state)
    assert model.outcome() == before
    assert [each._guard().measured_steps for each in model.optimizer.optimizers] == [2, 2]


def test_a_rule_that_was_stepped_alone_keeps_its_count(device):
    model, twin = model_on(device).train(1), model_on(device)
    model.optimizer.optimizers[1].step()
    twin.optimizer.load_state(model.optimizer.state())
    assert (twin.optimizer.step_count, twin.optimizer.state()["step.bias"]) == (1, 2)


def test_the_average_covers_both(device):
    model = model_on(device, ema_decay=0.5).train(2)
    state, own = model.optimizer.state(), bits(model.values())
    with model.optimizer.averaged_parameters():
        assert bits(model.values()) == bits({name: state[f"ema.{name}"] for name in SHAPES})
    assert bits(model.values()) == own
