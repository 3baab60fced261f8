"""Python against vectors.txt, which the C, Rust and Go tests read too."""

import contextlib

import numpy as np
import pytest

import pyrift
from pyrift import losses, schedules
from tests.reference import make_vectors, oracle

NAMES = "w", "b"
RULES = {name.lower(): getattr(pyrift, name) for name in oracle.DEFAULTS}
FLAGS = {"maximize", "amsgrad", "nesterov", "centered"}
COUNTS = {"ignore_index", "warmup_steps", "decay_steps", "total_steps", "every"}


def parse(text):
    cases = {}
    for key, *tokens in (line.split() for line in text.splitlines() if line and line[0] != "#"):
        if key == "case":
            fields = cases[tuple(tokens)] = {}
        else:
            fields[key] = np.array(tokens, float)
    return cases


CASES = parse(make_vectors.PATH.read_text())


class Case:
    def __init__(self, heading, dtype):
        self.function, self.fields, self.dtype = heading[1], CASES[heading], dtype
        self.shape = [int(self.fields[key][0]) for key in ("rows", "columns") if key in self.fields]

    def number(self, key):
        name = key.rpartition(".")[2]
        return (bool if name in FLAGS else int if name in COUNTS else float)(self.fields[key][0])

    def array(self, key):
        return self.fields[key].astype(self.dtype)

    def matrix(self, key):
        return self.array(key).reshape(self.shape)

    def under(self, prefix, read):
        keys = [key for key in self.fields if key.startswith(prefix)]
        return {key.removeprefix(prefix): read(key) for key in keys}

    def check(self, key, actual):
        relative, absolute = (x[0] for x in CASES["tolerance", self.dtype, "all"].values())
        expected = self.fields[key]
        np.testing.assert_allclose(np.ravel(actual), expected, relative, absolute, err_msg=key)

    def check_all(self, prefix, actual):
        assert actual.keys() == self.under(prefix, str).keys()
        for key, array in actual.items():
            self.check(prefix + key, array)

    def check_gradients(self, gradients):
        listed = gradients if isinstance(gradients, tuple) else [gradients]
        self.check_all("gradient.", {str(i): gradient for i, gradient in enumerate(listed)})


def cases_of(*prefix):
    chosen = [heading for heading in CASES if heading[: len(prefix)] == prefix]
    assert chosen
    cases = [
        pytest.param(Case(heading, dtype), id="-".join([*heading[1:], dtype]))
        for heading in chosen
        for dtype in ("float32", "float64")
    ]
    return pytest.mark.parametrize("case", cases)


def test_the_file_is_what_the_oracles_give():
    advice = "run `python -m tests.reference.make_vectors`"
    assert make_vectors.PATH.read_text().startswith(make_vectors.PREAMBLE), advice
    fresh = parse(make_vectors.text())
    assert list(CASES) == list(fresh), advice
    for heading, fields in fresh.items():
        assert list(CASES[heading]) == list(fields), advice
        for key, numbers in fields.items():  # another libm may round the last digit the other way
            np.testing.assert_allclose(CASES[heading][key], numbers, 2e-11, err_msg=advice)


@cases_of("optimizer")
def test_optimizer(case):
    values, options = case.under("value.", case.array), case.under("option.", case.number)
    if options.get("maximum_gradient_norm") == np.inf:
        options["maximum_gradient_norm"] = None
    overrides = case.under("override.", case.number)
    groups = [pyrift.Group({"w": values["w"]}), pyrift.Group({"b": values["b"]}, **overrides)]
    with RULES[case.function](groups, **options) as optimizer:
        for step in range(1, int(case.number("steps")) + 1):
            gradients = case.under(f"{step}.gradient.", case.array)
            refused = case.number(f"{step}.refused")
            with pytest.raises(pyrift.NonFiniteError) if refused else contextlib.nullcontext():
                stats = optimizer.step(gradients, gradient_scale=case.number("gradient_scale"))
            if not refused:
                case.check(f"{step}.norm", stats.gradient_norm)
                case.check(f"{step}.clip_scale", stats.clip_scale)
            case.check_all(f"{step}.value.", values)
        case.check_all("state.", optimizer.state())


@cases_of("gradients", "clip_norm")
def test_clip_norm(case):
    gradients = {name: case.array(name) for name in NAMES}
    case.check("norm", pyrift.global_gradient_norm(gradients))
    case.check("norm", pyrift.clip_gradient_norm(gradients, case.number("maximum")))
    case.check_all("result.", gradients)


@cases_of("gradients", "clip_value")
def test_clip_value(case):
    gradients = {name: case.array(name) for name in NAMES}
    pyrift.clip_gradient_value(gradients, case.number("limit"))
    case.check_all("result.", gradients)


@cases_of("gradients", "accumulate")
def test_accumulate(case):
    accumulator = pyrift.GradientAccumulator(case.under("result.", case.array))
    for batch in range(1, int(case.number("batches")) + 1):
        gradients = {name: case.array(f"{batch}.{name}") for name in NAMES}
        accumulator.add(gradients, case.number(f"{batch}.weight"))
    case.check_all("result.", accumulator.mean())


@cases_of("schedule")
def test_schedule(case):
    arguments = {key: case.number(key) for key in case.fields if key not in ("step", "rate")}
    schedule = getattr(schedules, case.function)
    case.check("rate", [schedule(int(step), **arguments) for step in case.fields["step"]])


def loss_arguments(case):
    if case.function == "info_nce":  # Python's takes queries and keys; its kernel is this one
        scale = 1 / case.number("temperature")
        inputs = [case.matrix("similarities") * scale, np.arange(case.shape[0])]
        return losses.cross_entropy, inputs, {"upstream": scale}
    inputs, options = [], {}
    for key, numbers in case.fields.items():
        if key in ("classes", "similar"):
            inputs.append(numbers.astype(int))
        elif key in ("class_weights", "positive_weights"):
            options[key.replace("positive_weights", "positive_weight")] = case.array(key)
        elif "." in key or key in ("rows", "columns"):
            continue
        elif numbers.size > 1:
            inputs.append(case.matrix(key))
        else:
            options[key] = case.number(key)
    return getattr(losses, case.function), inputs, options


@cases_of("loss")
def test_loss(case):
    loss, inputs, options = loss_arguments(case)
    for reduction, key in {"none": "terms", "sum": "sum", "mean": "mean"}.items():
        case.check(f"result.{key}", loss(*inputs, **options, reduction=reduction).value)
    case.check_gradients(loss(*inputs, **options).gradient)


@cases_of("transform", "reparameterize")
def test_reparameterize(case):
    mean, *spread, pull = map(case.matrix, ["mean", "log_variance", "noise", "sample_gradient"])
    case.check("sample", losses.reparameterize(mean, *spread))
    case.check_gradients(losses.reparameterize_backward(*spread, pull))
