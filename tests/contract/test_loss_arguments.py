"""Arrays as users bring them give the same losses, and bad arguments write nothing."""

import math

import numpy as np
import pytest

from pyrift import InvalidArgumentError, losses
from tests.reference import loss_oracle
from tests.reference.loss_oracle import CASES, INFO_NCE
from tests.support.loss_runs import assert_close, assert_matches, fetch, put, run

LAYOUTS = {
    "fortran": np.asfortranarray,
    "sliced": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "offset": lambda array: np.append(array.flat[:1], array)[1:].reshape(array.shape),
}


@pytest.mark.parametrize("case", [*CASES, INFO_NCE], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_inputs_and_out(device, case, layout):
    inputs, options = case.sample((6, 140), np.float32)
    expected = loss_oracle.evaluate(case.name, inputs, options)
    arrays = [device.put(LAYOUTS[layout](array)) for array in inputs]
    placed = {key: put(device, option) for key, option in options.items()}
    result = fetch(device, getattr(losses, case.name)(*arrays, **placed))
    assert_matches(result, expected, np.float32)
    outs = [device.put(LAYOUTS[layout](0 * inputs[0])) for _ in range(case.gradient_count)]
    run(device, case.name, *inputs, **options, out=outs if len(outs) == 2 else outs[0])
    for out, gradient in zip(outs, expected[1], strict=True):
        assert_close(device.get(out), gradient, np.float32)
    for array, original in zip(arrays, inputs, strict=True):
        assert (device.get(array) == original).all()


def test_other_types_are_converted(device):
    (logits, labels), options = CASES[1].sample((5, 7), np.float16)
    expected = loss_oracle.evaluate("cross_entropy", (logits, labels), options)
    weights = options["class_weights"].astype(np.float64)
    for kind in (np.int8, np.int32):
        inputs = logits.astype(np.float32), labels.astype(kind)
        result = run(device, "cross_entropy", *inputs, class_weights=weights)
        assert_matches(result, expected, np.float32)
    value, _ = run(device, "cross_entropy", logits, labels, class_weights=weights)
    assert_close(value, expected[0], np.float32)

    out = device.put(np.zeros(2))
    losses.binary_cross_entropy(
        device.put(np.zeros(2, np.float32)), device.put(np.array([True, False])), out=out
    )
    assert device.get(out).tolist() == [-0.25, 0.25]


X, LABELS = np.ones((4, 3), np.float32), np.array([0, 1, 2, 0])
REFUSALS = [
    ("cross_entropy", [np.array([0, 1, 3, 7])], {}, r"element 2 of targets is 3; .* \[0, 3\)"),
    ("cross_entropy", [np.array([0, -1, 0, 0])], {}, "element 1 of targets is -1"),
    ("cross_entropy", [LABELS + 2**32], {}, "element 0 of targets is 4294967296"),
    ("cross_entropy", [LABELS - 100], {"ignore_index": -99}, "is -100; .* ignore_index, -99"),
    ("cross_entropy", [LABELS[:3]], {}, r"targets has shape \(3,\), not \(4,\)"),
    ("cross_entropy", [LABELS[:, None]], {}, r"targets has shape \(4, 1\)"),
    ("cross_entropy", [LABELS * 1.0], {}, "targets is float64 .* an integer class per row"),
    ("cross_entropy", [LABELS > 0], {}, "targets is bool"),
    ("cross_entropy", [X[:, :2]], {}, r"targets has shape \(4, 2\)"),
    ("cross_entropy", [LABELS], {"class_weights": X[:, 0]}, "class_weights has shape"),
    ("cross_entropy", [LABELS], {"label_smoothing": 1.1}, r"label_smoothing is 1.1; .* \[0, 1\]"),
    ("cross_entropy", [LABELS], {"label_smoothing": math.nan}, "label_smoothing is nan"),
    ("cross_entropy", [LABELS], {"ignore_index": 0.5}, "ignore_index must be an integer"),
    ("cross_entropy", [X / 3], {"ignore_index": 0}, "ignore_index is 0, but .* probabilities"),
    ("cross_entropy", [LABELS], {"softcap": 0}, "softcap is 0.0; it must be positive, or None"),
    ("cross_entropy", [LABELS], {"softcap": math.inf}, "softcap is inf"),
    ("cross_entropy", [LABELS], {"z_loss": -1}, "z_loss is -1"),
    ("binary_cross_entropy", [X], {"positive_weight": -1}, "positive_weight is -1"),
    ("binary_cross_entropy", [X], {"positive_weight": X[:, :1]}, "positive_weight has shape"),
    ("mse", [X[0]], {}, r"targets has shape \(3,\), not \(4, 3\).* nothing is broadcast"),
    ("mse", [X.T], {}, "targets has shape"),
    ("mse", [X.astype(np.complex64)], {}, "targets is complex64"),
    ("mse", [X], {"reduction": "average"}, "reduction is 'average'"),
    ("mse", [X], {"gradient": False}, "gradient=False"),
    ("mse", [X], {"upstream": X}, "upstream must be a finite number"),
    ("mse", [X], {"upstream": X[0], "reduction": "none"}, "upstream has shape"),
    ("huber", [X], {"delta": 0}, "delta is 0"),
    ("huber", [X], {"delta": math.inf}, "delta is inf"),
    ("contrastive", [X, LABELS - 1], {}, "element 0 of similar is -1; it must be 0 or 1"),
    ("contrastive", [X, LABELS / 2], {}, "element 1 of similar is 0.5"),
    ("contrastive", [X, LABELS > 0], {"margin": -1}, "margin is -1"),
    ("info_nce", [X], {"temperature": 0}, "temperature is 0"),
    ("info_nce", [X[:3]], {}, "keys has shape"),
    ("gaussian_kl", [X[:, :1]], {}, "log_variance has shape"),
]


@pytest.mark.parametrize(("name", "others", "options", "words"), REFUSALS)
def test_a_refusal_names_its_cause_and_writes_nothing(device, name, others, options, words):
    first, second = device.put(X), device.put(X)
    out = (first, second) if name in ("contrastive", "info_nce", "gaussian_kl") else first
    with pytest.raises(InvalidArgumentError, match=words):
        placed = {key: put(device, option) for key, option in options.items()}
        getattr(losses, name)(first, *map(device.put, others), **placed, out=out)
    assert (device.get(first) == X).all()
    assert (device.get(second) == X).all()


def test_the_first_bad_target_of_many_is_named(device):
    labels = np.zeros(70_000, np.int64)
    labels[[40_001, 69_999]] = 2
    with pytest.raises(InvalidArgumentError, match="element 40001 of targets is 2"):
        run(device, "cross_entropy", np.zeros((labels.size, 2), np.float32), labels)


def test_bad_first_inputs_and_outs_are_refused(device):
    memory = np.arange(13, dtype=np.float32)
    x, shifted = device.put_together(memory[:12].reshape(4, 3), memory[1:].reshape(4, 3))
    y, labels = device.put(X), device.put(LABELS)
    for words, call in {
        "predictions and the gradient share memory": lambda: losses.mse(x, y, out=shifted),
        "out has shape": lambda: losses.mse(x, y, out=device.put(X.T)),
        "out is int64": lambda: losses.mse(x, y, out=device.put(X.astype(np.int64))),
        "out is read-only or broadcast": lambda: losses.mse(
            x, y, out=device.put(np.lib.stride_tricks.as_strided(X, strides=(0, 4)))
        ),
        "out cannot be used": lambda: losses.mse(x, y, out=X.tolist()),
        "a pair": lambda: losses.gaussian_kl(x, y, out=x),
        r"out\[1\] share memory": lambda: losses.gaussian_kl(x, y, out=(x, x)),
        "predictions is int64": lambda: losses.mse(labels, labels),
        "at least one axis": lambda: losses.cross_entropy(device.put(np.ones(())), labels),
        "at least one class": lambda: losses.cross_entropy(device.put(X[:, :0]), labels),
        "must be a matrix": lambda: losses.info_nce(device.put(X[0]), device.put(X[0])),
    }.items():
        with pytest.raises(InvalidArgumentError, match=words):
            call()
    assert (device.get(x).ravel() == memory[:12]).all()
