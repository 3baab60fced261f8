"""Writes vectors.txt from the float64 oracles: python -m tests.reference.make_vectors"""

import math
from pathlib import Path

import numpy as np

from tests.reference import loss_oracle, oracle

PATH = Path(__file__).with_name("vectors.txt")

PREAMBLE = """\
# Vectors for every language, from the float64 oracles by `python -m tests.reference.make_vectors`.
#
# Tokens are separated by spaces. Lines that are empty or begin with # mean nothing.
#   case KIND FUNCTION TITLE   begins a case
#   KEY NUMBER...              belongs to the latest case, in which no key repeats
# A number may be nan or inf, and a flag is 0 or 1. Arrays that go in are exact in float32, so every
# case runs in either float type. A result is right if
#   |actual - expected| <= relative * |expected| + absolute
#
# tolerance  has `relative` and `absolute` for the float type that is its FUNCTION.
# optimizer  runs the rule FUNCTION over the parameter w, in group 0, and b, in group 1.
#              option.NAME, override.NAME    what differs from the defaults; overrides are group 1's
#              value.w, value.b              the start
#              gradient_scale, steps         then for each step N, from 1:
#              N.gradient.w, N.gradient.b    one that is missing is absent
#              N.refused                     1 if the step fails as non-finite; if 0, its stats are
#              N.norm, N.clip_scale
#              N.value.w, N.value.b          after the step
#              state.KEY                     the whole state at the end
# gradients  has the arrays w and b. clip_norm has `maximum` and gives `norm`; clip_value has
#            `limit`; accumulate has `batches` of N.w, N.b and N.weight. All give result.w and .b.
# schedule   has the arguments of rt_schedule_FUNCTION by name, and a `rate` for each `step`.
# loss       has `rows`, `columns`, `upstream` and the arguments of rt_loss_FUNCTION by name; an
#            array that is missing is absent, and `classes` are integer targets. It gives
#            result.terms, .sum and .mean, and the mean's gradient.0 (and .1), times `upstream`.
# transform  has `rows`, `columns` and the arguments of rt_FUNCTION by name, results included (the
#            array `rows` is `input`), and the `sample_gradient` or `unit_gradient` from which its
#            backward gives gradient.0 (and .1).
"""

TOLERANCES = {"float32": (1e-5, 1e-7), "float64": (1e-10, 1e-13)}
SIZES = {"w": 5, "b": 2}
ROWS, COLUMNS = 3, 4
STEPS = 3


def sample(rng, shape, least=-2, most=2):
    """Sixteenths, which every float type holds exactly."""
    return rng.integers(16 * least, 16 * most, shape, endpoint=True) / 16


def arrays(rng):
    return {name: sample(rng, size) for name, size in SIZES.items()}


def under(prefix, fields):
    return {f"{prefix}.{key}": value for key, value in fields.items()}


def training(rng, rule, title, *, overrides=None, gradient_scale=1, spoil=None, **options):
    """`spoil` changes the gradients of the second step."""
    options, overrides = {"learning_rate": 0.1} | options, overrides or {}
    groups = {"w": options, "b": options | overrides}
    groups["b"]["learning_rate"] *= groups["b"].pop("learning_rate_scale", 1)
    maximum = (oracle.DEFAULTS[rule] | options)["maximum_gradient_norm"]
    values, counts, successes = arrays(rng), dict.fromkeys(SIZES, 0), 0
    states = {name: oracle.initial_state(rule, groups[name], SIZES[name]) for name in SIZES}
    fields = under("option", options) | under("override", overrides) | under("value", values)
    fields |= {"gradient_scale": gradient_scale, "steps": STEPS}
    for step in range(1, STEPS + 1):
        gradients = arrays(rng)
        if spoil and step == 2:
            spoil(gradients)
        norm = oracle.norm(gradients.values(), gradient_scale)
        outcome = {"refused": math.isnan(norm)}
        if not outcome["refused"]:
            successes += 1
            outcome |= {"norm": norm, "clip_scale": oracle.clip_scale(norm, maximum)}
            scale = gradient_scale * outcome["clip_scale"]
            for name, gradient in gradients.items():
                counts[name] += 1
                results = oracle.update(
                    rule, groups[name], values[name], gradient, scale, states[name], counts[name]
                )
                states[name] = {key: result.exact for key, result in results.items()}
                values[name] = states[name].pop("value")
        fields |= under(step, under("gradient", gradients) | outcome | under("value", values))
    state = {"step": successes} | under("step", {n: c for n, c in counts.items() if c != successes})
    state |= {f"{slot}.{name}": states[name][slot] for name in SIZES for slot in states[name]}
    return f"optimizer {rule.lower()} {title}", fields | under("state", state)


def optimizer_cases(rng):
    yield training(rng, "Adam", "defaults")
    yield training(rng, "Adam", "unclipped", maximum_gradient_norm=math.inf, weight_decay=0.25)
    yield training(rng, "Adam", "amsgrad", amsgrad=True, beta1=0.8, beta2=0.5, epsilon=0.01)
    yield training(rng, "Adam", "refused", spoil=lambda gradients: gradients["b"].put(1, math.nan))
    yield training(rng, "Adam", "absent", spoil=lambda gradients: gradients.pop("b"))
    yield training(rng, "AdamW", "defaults")
    yield training(rng, "AdamW", "scaled", gradient_scale=0.125, maximize=True)
    overrides = {"learning_rate_scale": 0.5, "weight_decay": 0, "beta1": 0.5}
    yield training(rng, "AdamW", "groups", weight_decay=0.25, overrides=overrides)
    yield training(rng, "SGD", "defaults")
    yield training(rng, "SGD", "dampened", momentum=0.9, dampening=0.25, weight_decay=0.25)
    yield training(rng, "SGD", "nesterov", momentum=0.9, nesterov=True, maximum_gradient_norm=2)
    yield training(rng, "RMSProp", "defaults", learning_rate=0.01)
    yield training(rng, "RMSProp", "centered", centered=True, momentum=0.5, alpha=0.9)
    yield training(rng, "Lion", "defaults")
    yield training(rng, "Lion", "decayed", beta1=0.7, beta2=0.8, weight_decay=0.5, maximize=True)
    yield training(rng, "Adagrad", "defaults")
    decays = {"learning_rate_decay": 0.5, "weight_decay": 0.25}
    overrides = {"initial_accumulator_value": 2}
    yield training(
        rng, "Adagrad", "decayed", initial_accumulator_value=0.1, overrides=overrides, **decays
    )


def gradient_cases(rng):
    given = arrays(rng)
    norm = oracle.norm(given.values())
    for title, maximum in ("clipped", 1.5), ("within", 100):
        results = {name: oracle.clip_scale(norm, maximum) * given[name] for name in SIZES}
        fields = given | {"maximum": maximum, "norm": norm} | under("result", results)
        yield f"gradients clip_norm {title}", fields
    results = {name: given[name].clip(-0.75, 0.75) for name in SIZES}
    yield "gradients clip_value clipped", given | {"limit": 0.75} | under("result", results)

    weights = [4, 4, 3]
    batches = [arrays(rng) | {"weight": weight} for weight in weights]
    fields = {"batches": len(batches)}
    for number, batch in enumerate(batches, 1):
        fields |= under(number, batch)
    results = {name: np.average([b[name] for b in batches], 0, weights) for name in SIZES}
    yield "gradients accumulate weighted", fields | under("result", results)


def half_cosine(step, start, end, first, last):
    progress = np.interp(step, [start, end], [0, 1])
    return last + (first - last) * (1 + np.cos(np.pi * progress)) / 2


def schedule_cases():
    step = np.array([0, 1, 6, 7, 11, 12, 20, 29, 35, 39, 40, 1000])
    warmup = {"peak": 0.3, "warmup_steps": 7}
    rising = np.interp(step, [0, 7], [0, 0.3])
    ending = {"total_steps": 40, "final": 0.01}
    cycle = {"total_steps": 40, "warmup_fraction": 0.3, "initial_divisor": 25, "final_divisor": 100}
    up, down = half_cosine(step, 0, 11, 0.3 / 25, 0.3), half_cosine(step, 11, 39, 0.3, 0.3 / 2500)
    decay = {"initial": 0.3, "every": 7, "factor": 0.9}
    schedules = {
        "linear_warmup": (warmup, rising),
        "warmup_cosine": (warmup | ending, np.minimum(rising, half_cosine(step, 7, 40, 0.3, 0.01))),
        "warmup_stable_decay": (
            warmup | {"decay_steps": 11} | ending,
            np.interp(step, [0, 7, 29, 40], [0, 0.3, 0.3, 0.01]),
        ),
        "one_cycle": ({"peak": 0.3} | cycle, np.minimum(up, down)),
        "step_decay": (decay, 0.3 * 0.9 ** (step // 7)),
        "exponential_decay": (decay, 0.3 * 0.9 ** (step / 7)),
    }
    for name, (arguments, rate) in schedules.items():
        yield f"schedule {name} curve", arguments | {"step": step, "rate": rate}


def loss(function, title, inputs, upstream=1, **options):
    def evaluate(reduction):
        return loss_oracle.evaluate(function, list(inputs.values()), options, reduction, upstream)

    mean, gradients = evaluate("mean")
    results = {"terms": evaluate("none")[0], "sum": evaluate("sum")[0], "mean": mean}
    fields = {"rows": ROWS, "columns": COLUMNS, "upstream": upstream} | inputs | options
    fields |= under("result", results) | under("gradient", dict(enumerate(gradients)))
    return f"loss {function} {title}", fields


def loss_cases(rng):
    x, y = sample(rng, (2, ROWS, COLUMNS))
    weights = sample(rng, COLUMNS, 0.5, 2)
    plain = {"ignore_index": -100, "label_smoothing": 0}
    yield loss("cross_entropy", "classes", {"logits": x, "classes": np.array([2, 0, 3])}, **plain)
    options = {"class_weights": weights, "ignore_index": -1, "label_smoothing": 0.1}
    inputs = {"logits": x, "classes": np.array([1, -1, 3])}
    yield loss("cross_entropy", "weighted", inputs, upstream=0.5, **options)
    inputs = {"logits": x, "targets": rng.multinomial(16, np.ones(COLUMNS) / COLUMNS, ROWS) / 16}
    yield loss("cross_entropy", "probabilities", inputs, **plain)
    yield loss("binary_cross_entropy", "scalar", inputs, positive_weight=1.5)
    title, fields = loss("binary_cross_entropy", "weighted", inputs, positive_weight=weights)
    yield title, fields | {"positive_weight": 1, "positive_weights": weights}

    inputs = {"predictions": x, "targets": y}
    yield loss("mse", "scaled", inputs, upstream=2)
    yield loss("mae", "plain", inputs)
    yield loss("huber", "plain", inputs, delta=0.7)
    yield loss("contrastive", "plain", {"a": x, "b": y, "similar": np.array([0, 1, 0])}, margin=4)
    yield loss("gaussian_kl", "plain", {"mean": x, "log_variance": y / 2})

    similarities = sample(rng, (ROWS, ROWS), -1, 1)
    terms, (slopes,) = loss_oracle.softmax_terms(similarities / 0.3, np.eye(ROWS))
    fields = {"rows": ROWS, "columns": ROWS, "upstream": 1, "similarities": similarities}
    results = {"terms": terms, "sum": terms.sum(), "mean": terms.mean()}
    fields |= {"temperature": 0.3} | under("result", results)
    yield "loss info_nce plain", fields | {"gradient.0": slopes / 0.3 / ROWS}


def transform_cases(rng):
    x, log_variance, noise, pull = sample(rng, (4, ROWS, COLUMNS))
    shape = {"rows": ROWS, "columns": COLUMNS}
    spread = np.exp(log_variance / 2) * noise
    fields = {"mean": x, "log_variance": log_variance, "noise": noise, "sample": x + spread}
    fields |= {"sample_gradient": pull, "gradient.0": pull, "gradient.1": pull * spread / 2}
    yield "transform reparameterize plain", shape | fields

    lengths = np.sqrt((x * x).sum(1, keepdims=True) + 1e-12)
    units = x / lengths
    gradient = (pull - units * (pull * units).sum(1, keepdims=True)) / lengths
    fields = {"input": x, "units": units, "unit_gradient": pull, "gradient.0": gradient}
    yield "transform normalize_rows plain", shape | fields


def cases():
    """Each case's heading, and its numbers by key."""
    for dtype, (relative, absolute) in TOLERANCES.items():
        yield f"tolerance {dtype} all", {"relative": relative, "absolute": absolute}
    yield from optimizer_cases(np.random.default_rng(1))
    yield from gradient_cases(np.random.default_rng(2))
    yield from schedule_cases()
    yield from loss_cases(np.random.default_rng(3))
    yield from transform_cases(np.random.default_rng(4))


def text():
    lines = [PREAMBLE.rstrip()]
    for heading, fields in cases():
        lines += ["", f"case {heading}"]
        for key, numbers in fields.items():
            lines.append(" ".join([key, *(f"{x + 0.0:.12g}" for x in np.ravel(numbers))]))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(text())
