"""What a checkpoint holds, and what saving and loading refuse."""

import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import xxhash

import pyrift
from pyrift import CheckpointError, InvalidArgumentError, load_checkpoint, save_checkpoint
from tests.core.checkpoint_run import Run, snapshot_in

VERSION_1 = Path(__file__).parents[1] / "reference" / "fixtures" / "version1.riftckpt"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.riftckpt"


def contents_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.get_tensors(), file.metadata()


def write_as_documented(path, tensors, header):
    """A second writer, which knows only docs/formats.md."""
    checksums = {name: xxhash.xxh3_64_hexdigest(t.tobytes()) for name, t in tensors.items()}
    header = {name: text for name, text in header.items() if name != "header_checksum"}
    header["checksums"] = json.dumps(checksums)
    layout = {n: [f"{t.dtype.kind.upper()}{8 * t.itemsize}", t.shape] for n, t in tensors.items()}
    text = json.dumps([header, layout], sort_keys=True, separators=(",", ":"))
    header["header_checksum"] = xxhash.xxh3_64_hexdigest(text.encode())
    safetensors.numpy.save_file(tensors, path, header)


def assert_refused(run, path, cause):
    before = run.snapshot()
    with pytest.raises(CheckpointError, match=cause) as caught:
        run.load(path)
    assert str(path) in str(caught.value)
    assert run.snapshot() == before


def test_the_version_1_fixture_opens():
    """Never write the fixture again: it stands for the files that users already have."""
    weights = {"weight": np.zeros((2, 3), np.float32), "biais é": np.zeros(2)}
    optimizer, rng = pyrift.SGD(weights, momentum=0.9), np.random.default_rng()
    saved = load_checkpoint(VERSION_1, weights, optimizer, rng=rng)

    assert (saved.step, saved.batch_position, saved.metadata) == (2, 7, {"note": "première"})
    assert (saved.options["learning_rate"], saved.options["momentum"]) == (0.25, 0.5)
    assert weights["weight"].tolist() == [[-0.625, 0.375, 1.375], [2.375, 3.375, 4.375]]
    assert weights["biais é"].tolist() == [0.5, 1.5]
    assert {key: entry.tolist() for key, entry in optimizer.state().items()} == {
        "step": 2,
        "step.biais é": 1,
        "momentum_buffer.weight": [[1.5] * 3] * 2,
        "momentum_buffer.biais é": [2, -2],
    }
    assert rng.bit_generator.state == np.random.PCG64(1).state


def test_safetensors_reads_it(path):
    run = Run(0, state_storage="paged", page_size=4)
    run.save(str(path))
    tensors, header = contents_of(path)
    expected = {f"model.{name}": value for name, value in run.weights.items()}
    expected |= {f"optim.{key}": entry for key, entry in run.optimizer.state().items()}
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor, expected[name], strict=True)
    assert header["format_version"] == "2"
    assert json.loads(header["optimizer_state"]) == {
        "backend": "cpu",
        "state_storage": "paged",
        "state_page_size": 4,
        "state_page_count": 3,
        "state_payload_bytes": 80,
    }


def test_a_file_written_from_the_documentation_loads(path):
    Run(0).save(path)
    write_as_documented(path, *contents_of(path))
    assert snapshot_in(path) == Run(0).snapshot()


def test_options_that_were_constructed_differently_are_reported_but_not_applied(path):
    first, second = Run(0, beta1=0.5), Run(1, learning_rate=0.25)
    first.save(path)
    assert second.load(path) == (2, None, {}, first.optimizer.options)
    assert (second.optimizer.beta1, second.optimizer.learning_rate) == (0.9, 0.25)


def test_the_model_alone(path):
    first, second = Run(0), Run(1)
    first.save(path)
    assert load_checkpoint(path, second.weights).step == 2
    np.testing.assert_equal(second.weights, first.weights)
    np.testing.assert_equal(second.optimizer.state(), Run(1).optimizer.state())

    save_checkpoint(path, first.weights)
    assert load_checkpoint(path, second.weights) == (None, None, {}, None)
    assert_refused(Run(2), path, "saved without an optimizer")


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_every_bit_generator_goes_on(path, kind):
    first, second = (np.random.Generator(getattr(np.random, kind)(seed)) for seed in (0, 1))
    first.random(3, np.float32)  # leaves half a word in its buffer
    save_checkpoint(path, [np.ones(1)], rng=first)
    load_checkpoint(path, [np.ones(1)], rng=second)
    np.testing.assert_array_equal(second.random(999, np.float32), first.random(999, np.float32))


def test_text_stays_text(tmp_path):
    texts = [
        "权重 🙂",
        'a"b\\c\n',
        "e\u0301",
        "é",
        "__metadata__",
        "step",
        "model.x",
        "1e3",
        "null",
    ]
    weights = {text: np.full(1, float(index)) for index, text in enumerate(texts)}
    metadata = {text: text for text in [*texts, "", "\0", "\udc80", "format_version"]}
    path = tmp_path / "模型 🙂"
    save_checkpoint(path, weights, pyrift.Adam(weights), metadata=metadata)

    loaded = {text: np.zeros(1) for text in reversed(texts)}
    assert load_checkpoint(path, loaded, pyrift.Adam(loaded)).metadata == metadata
    np.testing.assert_equal(loaded, weights)
    assert "权重 🙂" in contents_of(path)[1]["metadata"]


def test_metadata_takes_json_and_numpy(path):
    metadata = {"best": math.inf, "big": 2**80, "loss": np.float32(0.5), "seen": (np.arange(2),)}
    Run(0).save(path, metadata=metadata, batch_position={"epoch": np.int64(3), "row": 0})
    saved = Run(1).load(path)
    assert saved.metadata == {"best": math.inf, "big": 2**80, "loss": 0.5, "seen": [[0, 1]]}
    assert saved.batch_position == {"epoch": 3, "row": 0}


SHARED = np.ones(4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"metadata": {"a": object()}}, "metadata cannot be stored"),
        ({"metadata": {"a": {1: 2}}}, "key 1 is not a string"),
        ({"metadata": "text"}, "metadata is a str"),
        ({"batch_position": b"1"}, "batch_position cannot be stored"),
        ({"rng": np.random.RandomState(0)}, "rng is a RandomState"),
        ({"optimizer": "adam"}, "optimizer is a str"),
        ({"path": None}, "path must be"),
        ({"parameters": iter([])}, "at least one parameter"),
        ({"parameters": {1: SHARED}}, "name must be a valid string"),
        ({"parameters": [pyrift.Group({"a": np.ones(1)}) for _ in "12"]}, "empty or repeated"),
        ({"parameters": {"a": SHARED, "b": SHARED[3:]}}, "'a' and 'b' share memory"),
        ({"parameters": {"a": SHARED[::2]}}, "not dense"),
        ({"parameters": {"a": np.arange(2)}}, "int64"),
    ],
)
def test_bad_arguments_keep_the_old_file(path, arguments, cause):
    Run(0).save(path)
    with pytest.raises(InvalidArgumentError, match=cause):
        save_checkpoint(**{"path": path, "parameters": [np.ones(1)]} | arguments)
    assert snapshot_in(path) == Run(0).snapshot()


def test_a_closed_optimizer_is_refused(path):
    run = Run(0)
    run.save(path)
    run.optimizer.close()
    for call in run.save, run.load:
        with pytest.raises(InvalidArgumentError, match="closed"):
            call(path)


def test_what_could_not_be_loaded_is_not_saved(path):
    Run(0).save(path)
    run = Run(1)
    with pytest.raises(CheckpointError, match="header too large"):
        run.save(path, metadata={"log": "x" * 100_000_000})
    run.weights["a"][1, 2] = np.nan
    with pytest.raises(CheckpointError, match=r"element \(1, 2\) of 'model.a' is nan"):
        run.save(path)
    unchecked = Run(1, validation="none", maximum_gradient_norm=None)
    unchecked.optimizer.step({"a": np.full((2, 3), 1e30, np.float32)})
    with pytest.raises(CheckpointError, match=r"'optim.exp_avg_sq.a' is inf"):
        unchecked.save(path)
    assert snapshot_in(path) == Run(0).snapshot()


def test_extreme_finite_values_are_kept(path):
    extreme, loaded = np.array([1.7e308, -1.7e308, 5e-324, -0.0]), np.ones(4)
    save_checkpoint(path, extreme)
    load_checkpoint(path, loaded)
    assert loaded.tobytes() == extreme.tobytes()


def test_every_truncation_is_refused(path):
    Run(0).save(path)
    whole, run = path.read_bytes(), Run(1)
    with path.open("r+b") as file:
        for size in reversed(range(len(whole))):
            file.truncate(size)
            assert_refused(run, path, "truncated")


def test_every_flipped_bit_is_refused(path):
    Run(0).save(path, batch_position=5, metadata={"é": 1.5})
    whole, run = path.read_bytes(), Run(1)
    before = run.snapshot()
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(whole):
            for bit in range(8):
                file.seek(position)
                file.write(bytes([byte ^ 1 << bit]))
                with pytest.raises(CheckpointError, match=r"corrupt|newer"):
                    run.load(path)
            file.seek(position)
            file.write(bytes([byte]))
    assert run.snapshot() == before


def test_other_files_are_refused_by_cause(path):
    run = Run(1)
    assert_refused(run, path, "No such file")
    assert_refused(run, path.parent, "not a regular file")
    path.write_text("a file of some other kind")
    assert_refused(run, path, "not a checkpoint")
    safetensors.numpy.save_file(run.weights, path)
    assert_refused(run, path, "pyrift did not write")
    Run(0).save(path)
    tensors, header = contents_of(path)
    safetensors.numpy.save_file(tensors, path, header | {"format_version": "3"})
    assert_refused(run, path, "version, 3, is newer")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model.b": None}, "no parameter 'b'"),
        ({"model.c": np.ones(1)}, "parameter 'c', which the model lacks"),
        ({"model.b": np.ones(3)}, r"'b' has shape \(3,\), not \(2,\)"),
        ({"model.a": np.ones((3, 2), np.float32)}, r"'a' has shape \(3, 2\)"),
        ({"model.b": np.ones(2, np.float32)}, "'b' is float32, not float64"),
        ({"model.b": np.array([0, np.inf])}, "'b' is inf"),
        ({"optim.exp_avg.b": None}, "lacks 'exp_avg.b'"),
        ({"optim.exp_avg_sq.b": -np.ones(2)}, "does not match the optimizer"),
    ],
)
def test_a_mismatch_changes_nothing(path, change, cause):
    Run(0).save(path)
    tensors, header = contents_of(path)
    changed = {name: tensor for name, tensor in (tensors | change).items() if tensor is not None}
    write_as_documented(path, changed, header)
    assert_refused(Run(1), path, cause)


def test_another_rule_or_generator_changes_nothing(path):
    run = Run(0)
    run.save(path)
    assert_refused(Run(1, rule=pyrift.RMSProp), path, "does not match the optimizer")
    save_checkpoint(path, run.weights, run.optimizer)
    assert_refused(Run(1), path, "saved without an rng")
    save_checkpoint(path, run.weights, run.optimizer, rng=np.random.Generator(np.random.SFC64(0)))
    assert_refused(Run(1), path, "its rng is a SFC64")


def test_an_interrupt_does_not_leave_a_load_half_done(path, monkeypatch):
    Run(0).save(path)
    run, load_state = Run(1), pyrift.Optimizer.load_state

    def interrupted(optimizer, state):
        monkeypatch.undo()
        load_state(optimizer, state)
        raise KeyboardInterrupt

    monkeypatch.setattr(pyrift.Optimizer, "load_state", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run.load(path)
    assert run.snapshot() == Run(0).snapshot()


def test_contiguous_state_is_not_copied(path):
    weights = [np.full(1 << 20, index, np.float32) for index in range(4)]
    optimizer = pyrift.Adam(weights)
    tracemalloc.start()
    try:
        save_checkpoint(path, weights, optimizer)
        load_checkpoint(path, weights, optimizer)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weights[0].nbytes / 4
