"""Options, groups and queries."""

import math

import numpy as np
import pytest

import pyrift
from pyrift import Group, InvalidArgumentError
from tests.reference import oracle
from tests.support.model import SHAPES, Model, random_arrays
from tests.support.variants import ADAM, ADAMW, RMSPROP, SGD

NOT_NUMBERS = [math.nan, math.inf, -math.inf, "1", True, 1j, 10**400]
OUT_OF_RANGE = {
    "learning_rate": [-1e-9, None],
    "weight_decay": [-1],
    "momentum": [-0.1],
    "dampening": [],
    "beta1": [-0.1, 1.01],
    "ema_decay": [-0.1, 1],
    "warmup_steps": [-1],
    "r": [],
    "weight_lr_power": [-1],
    "beta2": [-0.1, 1],
    "alpha": [-0.1, 1],
    "epsilon": [0, -1e-8],
    "learning_rate_decay": [-0.1],
    "initial_accumulator_value": [-0.1, 1e39],
    "maximum_gradient_norm": [0, -1],
}
COMMON = {
    "spike_factor": 20,
    "max_consecutive_skips": 50,
    "on_nonfinite": "raise",
    "validation": "full",
    "state_storage": "contiguous",
    "page_size": 4096,
    "state_precision": "float32",
    "state_spill": None,
    "seed": 0,
}


def test_options_report_the_defaults_and_rebuild_the_optimizer(device, variant):
    model = Model(device, variant)
    options = model.optimizer.options
    assert options == COMMON | oracle.DEFAULTS[variant.rule] | variant.options
    assert type(model.optimizer)(model.parameters, **options).options == options


def test_beta1_is_not_the_end_of_its_range_that_the_rule_divides_by(device, rule):
    refused = 0 if rule.rule == "AdamWScheduleFree" else 1
    with pytest.raises(InvalidArgumentError, match="beta1"):
        Model(device, rule, beta1=refused)


def test_an_option_out_of_range_is_named_wherever_it_is_given(device, rule):
    model = Model(device, rule)
    for name in oracle.DEFAULTS[rule.rule]:
        for bad in OUT_OF_RANGE[name] + NOT_NUMBERS if name in OUT_OF_RANGE else [2, "no", None]:
            with pytest.raises(InvalidArgumentError, match=name):
                rule(model.parameters, **{name: bad})
            with pytest.raises(InvalidArgumentError, match=name):
                rule([Group(model.parameters, **{name: bad})])
            for target in (model.optimizer, model.optimizer.groups[0]):
                with pytest.raises(InvalidArgumentError, match=name):
                    setattr(target, name, bad)
    assert model.train(1).snapshot() == Model(device, rule).train(1).snapshot()


@pytest.mark.parametrize(
    ("rule", "options", "match"),
    [
        (ADAM, {"beta1": 1.5}, r"beta1 is 1.5.*\[0, 1\)"),
        (ADAM, {"state_storage": "sparse"}, "'contiguous', 'paged'"),
        (ADAM, {"on_nonfinite": "ignore"}, "on_nonfinite"),
        (ADAM, {"validation": None}, "validation"),
        (ADAM, {"validation": "none"}, "maximum_gradient_norm"),
        (SGD, {"validation": "none", "on_nonfinite": "skip"}, "on_nonfinite"),
        *((ADAM, {"page_size": size}, "page_size") for size in (0, -1, 1.5, 2**64)),
        (ADAM, {"page_size": 0, "state_storage": "paged"}, "page_size"),
        (ADAM, {"lr": 0.1}, "no option 'lr'"),
        (ADAM, {"momentum": 0.9}, "no option 'momentum'"),
        (SGD, {"nesterov": True}, "nesterov"),
        (SGD, {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "nesterov"),
    ],
    ids=str,
)
def test_construction_refuses(device, rule, options, match):
    with pytest.raises(InvalidArgumentError, match=match):
        Model(device, rule, **options)


@pytest.mark.parametrize(
    ("rule", "name", "value", "match"),
    [
        (ADAM, "amsgrad", True, "max_exp_avg_sq"),
        (SGD, "momentum", 0.9, "momentum_buffer"),
        (RMSPROP, "momentum", 0.9, "momentum_buffer"),
        (RMSPROP, "centered", True, "grad_avg"),
        (SGD.using(momentum=0.9, nesterov=True), "momentum", 0, "nesterov"),
        (SGD.using(validation="none"), "maximum_gradient_norm", 1, "validation"),
    ],
    ids=str,
)
def test_a_change_that_cannot_hold_is_refused(device, rule, name, value, match):
    model = Model(device, rule)
    with model.refuses(InvalidArgumentError, match):
        setattr(model.optimizer, name, value)


@pytest.mark.parametrize("name", ["lr", "page_size", "state_storage", "step_count", "validation"])
def test_a_misspelt_or_fixed_option_cannot_be_set(device, name):
    optimizer = Model(device, ADAM).optimizer
    for target in (optimizer, optimizer.groups[0]):
        with pytest.raises(AttributeError):
            setattr(target, name, 1)


def test_every_option_can_change_between_steps(device, rule):
    model = Model(device, rule).train(1)
    for name, value in (oracle.DEFAULTS[rule.rule] | rule.options).items():
        needs_a_slot = name in ("centered", "amsgrad", "ema_decay") and not value
        if name != "nesterov" and not needs_a_slot:
            changed = not value if type(value) is bool else np.float32(0.25)
            setattr(model.optimizer, name, changed)
            assert getattr(model.optimizer, name) == changed
            model.variant = model.variant.using(**{name: getattr(model.optimizer, name)})
            model.train(1, checked=True)


def test_groups_override_options(device, rule, storage):
    changes = {"momentum": 0, "amsgrad": True, "beta1": 0.5, "initial_accumulator_value": 2}
    own = {name: value for name, value in changes.items() if name in oracle.DEFAULTS[rule.rule]}
    groups = {
        "matrix": {"learning_rate_scale": 3, "weight_decay": 0.2},
        "bias": own | {"maximize": True},
        "scalar": {"learning_rate_scale": 0},
        "empty": {},
    }
    model = Model(device, rule, groups=groups, **storage).train(2, checked=True)
    model.optimizer.groups[1].weight_decay = groups["bias"]["weight_decay"] = 0.5
    model.train(1, checked=True)
    assert model.values()["scalar"] == random_arrays(0)["scalar"]


def test_groups_follow_the_optimizer_unless_they_override_it(device):
    a, b = (device.put(np.ones(2)) for _ in range(2))
    optimizer = ADAMW([Group([a], learning_rate_scale=0.5, weight_decay=0), Group([]), Group([b])])
    optimizer.learning_rate, optimizer.weight_decay = 0.2, 0.3
    assert [group.learning_rate for group in optimizer.groups] == [0.1, 0.2, 0.2]
    assert [group.weight_decay for group in optimizer.groups] == [0, 0.3, 0.3]
    assert optimizer.parameter_names == ("0", "1")


@pytest.mark.parametrize(
    "name", ["learning_rate", "maximum_gradient_norm", "page_size", "momentum", "typo"]
)
def test_a_group_cannot_set(device, name):
    with pytest.raises(InvalidArgumentError, match=name):
        ADAM([Group([device.put(np.ones(2))], **{name: 0.5})])


def test_queries(device, variant, dtype, storage):
    optimizer = Model(device, variant, random_arrays(0, dtype), **storage).train(2).optimizer
    assert optimizer.backend == device.backend
    assert optimizer.state_storage == storage["state_storage"]
    assert optimizer.page_size == optimizer.state_page_size == 16
    assert optimizer.state_page_count == (9 + 1 + 1 if optimizer.state_storage == "paged" else 0)
    assert optimizer.state_payload_bytes == 139 * len(variant.slots) * dtype().itemsize
    assert (optimizer.parameter_names, optimizer.parameter_tensor_count) == (tuple(SHAPES), 4)
    assert (optimizer.step_count, optimizer.skipped_step_count, optimizer.closed) == (2, 0, False)


def test_beta_powers(device):
    model = Model(device, ADAM, beta1=0.5)
    assert (model.optimizer.beta1_power, model.optimizer.beta2_power) == (1, 1)
    model.train(3)
    powers = model.optimizer.beta1_power, model.optimizer.beta2_power
    assert powers == pytest.approx((0.125, 0.999**3), rel=1e-15)


def test_the_backend_is_available(device):
    assert pyrift.backend_available(device.backend)


def test_groups_share_constants_only_if_their_options_and_step_counts_agree(device):
    """Each tensor has a group, and must move exactly as under an optimizer of its own."""
    kinds = [{}, {"weight_decay": 0}, {"amsgrad": True}, {"learning_rate_scale": 0.5}, {"beta2": 0}]
    overrides = [kinds[kind] for kind in (0, 0, 1, 0, 1, 2, 3, 4, 2, 0, 0, 4)]

    def trained(indices):
        values = {str(i): device.put(np.ones(3, np.float32)) for i in indices}
        groups = [Group({str(i): values[str(i)]}, **overrides[i]) for i in indices]
        with pyrift.AdamW(groups, maximum_gradient_norm=None) as optimizer:
            for step in range(4):
                gradient = np.float32([1, -2, 3]) / 10**step
                optimizer.step({str(i): device.put(gradient) for i in indices if i % 3 != step})
        return [device.get(value).tolist() for value in values.values()]

    everyone = range(len(overrides))
    assert trained(everyone) == [trained([i])[0] for i in everyone]
