"""A run that is saved and resumed is the run that never stopped, on every device."""

import zlib
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import pyrift
from tests.reference import decoder
from tests.support.model import normal
from tests.support.variants import HALVES, PRECISIONS

COMPACT = Path(__file__).parents[1] / "reference" / "fixtures" / "compact.riftckpt"
SHAPES = {"matrix": (5, 7), "cube": (2, 3, 4), "scalar": (), "empty": (0, 3), "long": (1031,)}
RULES = {
    "adam": lambda p, **o: pyrift.Adam(p, amsgrad=True, **o),
    "adamw": pyrift.AdamW,
    "sgd": pyrift.SGD,
    "sgd-momentum": lambda p, **o: pyrift.SGD(p, momentum=0.9, dampening=0.5, **o),
    "rmsprop": lambda p, **o: pyrift.RMSProp(p, momentum=0.5, centered=True, **o),
}
CONTIGUOUS, PAGED = {}, {"state_storage": "paged", "page_size": 10}


def as_is(array):
    return array


def fortran(array):
    return array.copy(order="F")


def permuted(array):
    return array.transpose(2, 0, 1).copy().transpose(1, 2, 0) if array.ndim == 3 else array


class Run:
    def __init__(self, device, seed, rule="adamw", dtype=np.float32, layout=as_is, **options):
        self.device, self.dtype, self.layout = device, dtype, layout
        self.rng = np.random.default_rng(seed)
        self.weights = self.draw()
        self.optimizer = RULES[rule](self.weights, **options)

    def draw(self):
        arrays = {name: normal(self.rng, s, self.dtype) for name, s in SHAPES.items()}
        return {name: self.device.put(self.layout(array)) for name, array in arrays.items()}

    def train(self, steps):
        for _ in range(steps):
            gradients = self.draw()
            if self.optimizer.step_count < 4:  # so that its first step comes after the save
                del gradients["cube"]
            self.optimizer.step(gradients)
        return self

    def save(self, path):
        pyrift.save_checkpoint(path, self.weights, self.optimizer, rng=self.rng)

    def load(self, path):
        return pyrift.load_checkpoint(path, self.weights, self.optimizer, rng=self.rng)

    def snapshot(self):
        arrays = {name: self.device.get(value) for name, value in self.weights.items()}
        arrays |= self.optimizer.state()
        return {key: array.tobytes() for key, array in arrays.items()}, self.rng.bit_generator.state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.riftckpt"


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("before", "after"), [(CONTIGUOUS, PAGED), (PAGED, CONTIGUOUS)])
def test_a_resumed_run_is_bit_identical(device, path, rule, dtype, before, after):
    unbroken = Run(device, 0, rule, dtype, **before).train(3)
    unbroken.save(path)
    resumed = Run(device, 1, rule, dtype, **after).train(5)
    assert resumed.load(path).step == 3
    assert resumed.train(3).snapshot() == unbroken.train(3).snapshot()


@pytest.mark.parametrize(("rule", "layout"), [("adam", as_is), ("rmsprop", permuted)])
def test_a_resumed_run_is_bit_identical_in_every_format(device, path, coded, rule, layout):
    options = {"dtype": coded.dtype, "layout": layout, "state_precision": coded.precision}
    unbroken = Run(device, 0, rule, **options).train(5)
    unbroken.save(path)
    resumed = Run(device, 1, rule, **options, state_storage="paged", page_size=64).train(1)
    assert resumed.load(path).options["state_precision"] == coded.precision
    assert resumed.train(2).snapshot() == unbroken.train(2).snapshot()


@pytest.mark.parametrize("saved", PRECISIONS)
@pytest.mark.parametrize("loaded", PRECISIONS)
def test_the_file_loads_into_every_precision(device, path, saved, loaded):
    first = Run(device, 0, dtype=bfloat16, state_precision=saved).train(5)
    first.save(path)
    second, twin = (Run(device, 1, dtype=bfloat16, state_precision=loaded) for _ in range(2))
    second.load(path)
    twin.optimizer.load_state(first.optimizer.state())
    np.testing.assert_equal(second.optimizer.state(), twin.optimizer.state())
    assert all(second.snapshot()[0][name] == first.snapshot()[0][name] for name in SHAPES)


def wave(step, dtype):
    """Numbers of at most seven bits, over a range that grows from block to block."""
    index = np.arange(200)
    return np.ldexp((index + step) * 7919 % 255 - 127.0, -7 - index % 5 * (index // 64)).astype(
        dtype
    )


def exact_run(device, precision):
    """Its products are exact, so fused and unfused arithmetic agree."""
    types = {"brain": bfloat16, "half": np.float16, "single": np.float32}
    weights = {name: device.put(wave(0, dtype)) for name, dtype in types.items()}
    options = {"learning_rate": 2**-9, "alpha": 0.5, "momentum": 0.5, "seed": 11}
    optimizer = pyrift.RMSProp(weights, state_precision=precision, **options)

    def train(steps):
        for _ in range(steps):
            optimizer.step([device.put(wave(optimizer.step_count + 1, t)) for t in types.values()])
        values = {name: device.get(value) for name, value in weights.items()}
        numbers = decoder.decode(values, optimizer.state())
        return zlib.crc32(b"".join(numbers[key].tobytes() for key in sorted(numbers)))

    return weights, optimizer, train


@pytest.mark.parametrize(
    ("precision", "continued"),
    [("float32", 0x794298FB), ("bfloat16", 0x50F4C281), ("int8", 0x40825BA8)],
)
def test_the_compact_fixture_decodes_and_continues_as_it_always_has(device, precision, continued):
    """It is `exact_run` after three steps in int8. Never write it again.

    One set of checksums serves every backend and instruction set: all draw the same random bits.
    """
    weights, optimizer, train = exact_run(device, precision)
    assert pyrift.load_checkpoint(COMPACT, weights, optimizer).step == 3
    assert train(0) == 0x5A880AE1
    assert train(3) == continued


@pytest.mark.parametrize("saved", [as_is, fortran, permuted])
@pytest.mark.parametrize("loaded", [as_is, fortran, permuted])
def test_the_file_does_not_depend_on_layout(device, path, saved, loaded):
    first, second = Run(device, 0, layout=saved).train(5), Run(device, 1, layout=loaded)
    first.save(path)
    second.load(path)
    assert second.snapshot() == first.snapshot()


def test_the_file_moves_between_the_device_and_the_host(device, path):
    run = Run(device, 0, layout=permuted).train(5)
    run.save(path)
    weights = {name: np.zeros(shape, np.float32) for name, shape in reversed(SHAPES.items())}
    optimizer, rng = pyrift.AdamW(weights), np.random.default_rng()
    pyrift.load_checkpoint(path, weights, optimizer, rng=rng)
    np.testing.assert_equal(weights, {name: device.get(v) for name, v in run.weights.items()})
    np.testing.assert_equal(optimizer.state(), run.optimizer.state())

    pyrift.save_checkpoint(path, weights, optimizer, rng=rng)
    back = Run(device, 1)
    back.load(path)
    assert back.snapshot() == run.snapshot()


def test_groups_and_sequences_are_named_by_position(device, path):
    saved = [pyrift.Parameter(device.put(np.full(2, value))) for value in (1.0, 2.0, 3.0)]
    groups = [pyrift.Group(saved[:1], weight_decay=0), pyrift.Group(saved[1:])]
    pyrift.save_checkpoint(path, groups, pyrift.AdamW(groups))
    loaded = {name: device.put(np.zeros(2)) for name in "201"}
    pyrift.load_checkpoint(path, loaded, pyrift.AdamW(loaded))
    assert [device.get(value).tolist() for value in loaded.values()] == [[3, 3], [1, 1], [2, 2]]


def test_a_refused_load_changes_nothing(device, path):
    Run(device, 0, "adam").train(2).save(path)
    run = Run(device, 1).train(1)
    before = run.snapshot()
    with pytest.raises(pyrift.CheckpointError, match="max_exp_avg_sq"):
        run.load(path)
    assert run.snapshot() == before


@pytest.mark.parametrize("dtype", [np.float32, *HALVES])
def test_a_non_finite_value_does_not_replace_a_good_file(device, path, dtype):
    run = Run(device, 0, dtype=dtype).train(1)
    run.save(path)
    good = path.read_bytes()
    device.write(run.weights["long"], np.float32(np.inf))
    with pytest.raises(pyrift.CheckpointError, match=r"'model\.long' is inf"):
        run.save(path)
    assert path.read_bytes() == good
