"""The CPU backend in its process: instruction sets, threads, fork, float modes and memory."""

import ctypes
import ctypes.util
import platform
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import pyrift
from tests.support.devices import Cpu
from tests.support.model import Model, bits, random_arrays
from tests.support.programs import python
from tests.support.variants import ADAM, CODED_FORMATS, RULES

INSTRUCTION_SETS = ["baseline", "avx2", "avx512"]
NARROWER_SETS = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(pyrift.instruction_set())]
LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
THREADED = {"large": (700_001,), "small": (3,), "medium": (70_003,)}


@pytest.fixture
def set_thread_count():
    yield pyrift.set_thread_count
    pyrift.set_thread_count(0)


@pytest.mark.parametrize("name", [*NARROWER_SETS, pyrift.instruction_set()])
def test_each_instruction_set_that_this_cpu_has(name):
    assert f"instruction set: {name}\n" in python("-m", "pyrift", "info", RIFT_ISA=name)
    if name in NARROWER_SETS:  # this process runs the contract on the widest
        kernels = "test_losses or test_storage or test_helpers or every_length or every_half"
        kernels += " or lone_value or fixture"
        kernels += " or oracle and (AdamW and nothing or not (float16 or int8))"
        python("-m", "pytest", "tests/contract", "-k", kernels, "--cases=100", RIFT_ISA=name)


def test_an_unknown_instruction_set_makes_the_cpu_unavailable():
    script = """
        import numpy, pyrift
        assert not pyrift.backend_available("cpu")
        try:
            pyrift.SGD([numpy.ones(1)])
        except pyrift.BackendUnavailableError as error:
            print(error)
    """
    assert "RIFT_ISA" in python("-c", script, RIFT_ISA="mmx")


def test_info():
    lines = python("-m", "pyrift", "info", OMP_NUM_THREADS="1").splitlines()
    assert lines[0].startswith(f"pyrift {pyrift.__version__} ")
    facts = dict(line.split(": ", 1) for line in lines[1:])
    for backend in ("cpu", "cuda", "metal"):
        assert (facts[backend] == "built, usable") == pyrift.backend_available(backend)
    assert facts["threads"] == "1" or sys.platform == "darwin"


def test_runtime_settings_are_checked(set_thread_count):
    default = pyrift.thread_count()
    set_thread_count(3)
    for bad in (-1, 1.5, 2**31, None):
        with pytest.raises(pyrift.InvalidArgumentError, match="thread count"):
            set_thread_count(bad)
    assert pyrift.thread_count() == 3
    set_thread_count(0)
    assert pyrift.thread_count() == default
    with pytest.raises(pyrift.InvalidArgumentError, match="'cpu', 'cuda', 'metal'"):
        pyrift.backend_available("gpu")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_results_do_not_depend_on_threads(set_thread_count, rule, dtype):
    def run(threads, **storage):
        set_thread_count(threads)
        model = Model(Cpu(), rule, values, maximum_gradient_norm=1, **storage)
        return [model.optimizer.step(values) for _ in range(2)], model.outcome()

    values = random_arrays(0, dtype, THREADED)
    assert run(1) == run(2) == run(5) == run(3, state_storage="paged", page_size=1001)


@pytest.mark.parametrize("format", CODED_FORMATS[::3], ids=str)
def test_random_rounding_does_not_depend_on_threads(set_thread_count, format):
    def run(threads):
        set_thread_count(threads)
        model = Model(Cpu(), ADAM, values, state_precision=format.precision)
        return [model.optimizer.step(values) for _ in range(2)], model.outcome()

    values = random_arrays(0, format.dtype, THREADED)
    assert run(1) == run(2) == run(5)


def test_every_thread_count_names_the_first_bad_element(set_thread_count):
    model = Model(Cpu(), ADAM, random_arrays(0, shapes=THREADED), maximum_gradient_norm=None)
    for bad in (np.nan, 1e30):
        model["large"].gradient[123_456::1000] = bad
        for threads in (1, 4):
            set_thread_count(threads)
            with model.refuses(pyrift.NonFiniteError, "element 123456 of"):
                model.optimizer.step()


def test_a_forked_child_steps_to_the_same_result():
    script = """
        import os, signal, zlib, numpy as np, pyrift
        pyrift.set_thread_count(4)
        value, gradient = np.random.default_rng(0).standard_normal((2, 2**21), np.float32)
        optimizer = pyrift.Adam([value])
        optimizer.step([gradient])
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        signal.alarm(60)
        print(optimizer.step([gradient]), zlib.crc32(value))
    """
    child, parent = python("-c", script).splitlines()
    assert child == parent


def test_a_step_releases_the_gil():
    """With an endless switch interval, the watcher can run only while the step lets go."""
    value, gradient = np.zeros((2, 2**21), np.float32)
    optimizer, seen, start = ADAM([value]), [], threading.Event()
    watcher = threading.Thread(target=lambda: seen.append(start.wait()))
    gradient += 1
    interval = sys.getswitchinterval()
    watcher.start()
    sys.setswitchinterval(1000)
    try:
        start.set()
        while not seen and optimizer.step([gradient]).step < 1000:
            pass
        assert seen
    finally:
        sys.setswitchinterval(interval)
        watcher.join()


@contextmanager
def rounding_upward():
    assert LIBM.fesetround(0x800 if platform.machine() == "x86_64" else 0x400000) == 0
    try:
        yield
    finally:
        LIBM.fesetround(0)


@contextmanager
def flushing_subnormals():
    """Sets the bits of the C library's `fenv_t` that `torch.set_flush_denormal` would."""
    if platform.machine() == "x86_64":
        word, flags = (2 if sys.platform == "darwin" else 7), 0x8040  # MXCSR's FTZ and DAZ
    else:
        word, flags = (2 if sys.platform == "darwin" else 0), 1 << 24  # FPCR's FZ
    usual = (ctypes.c_uint32 * 8)()
    assert LIBM.fegetenv(usual) == 0
    flushing = type(usual)(*usual)
    flushing[word] |= flags
    assert LIBM.fesetenv(flushing) == 0
    try:
        yield
    finally:
        LIBM.fesetenv(usual)


def float_mode(tiny=5e-324, small=1e-30):
    return {"flushes": tiny * 2 == 0, "rounds up": 1 + small > 1}


@pytest.mark.parametrize("mode", [rounding_upward, flushing_subnormals])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_the_callers_float_mode_is_neither_used_nor_changed(rule, mode):
    def run(model, gradients):
        accumulator = pyrift.GradientAccumulator(model.parameters)
        for weight in (0.1, 0.7):
            accumulator.add(gradients, weight)
        results = [pyrift.global_gradient_norm([gradients["small"]])]
        results += [pyrift.clip_gradient_norm(gradients, 0.3), bits(gradients)]
        model.optimizer.load_state(state)
        results.append(model.optimizer.step(accumulator.mean()))
        model.optimizer.learning_rate = 1e7
        results.append(model.optimizer.step(gradients))
        return results, model.outcome()

    values = random_arrays(0, shapes=THREADED)
    values["small"] *= np.float32(1e-40)
    state = Model(Cpu(), rule, random_arrays(0, np.float64, THREADED)).train(1).optimizer.state()
    usual, odd = ((Model(Cpu(), rule, values), Model(Cpu(), rule, values).values()) for _ in "ab")
    expected = run(*usual)
    assert not any(float_mode().values())
    with mode():
        before = float_mode()
        actual = run(*odd)
        assert float_mode() == before and any(before.values())
    assert actual == expected


@pytest.mark.parametrize("storage", ["contiguous", "paged"])
def test_memory_is_only_the_state_and_closing_returns_it(storage):
    script = f"""
        import resource, sys, numpy as np, pyrift
        def peak():
            unit = 1 if sys.platform == "darwin" else 1024
            return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        parameter = pyrift.Parameter(np.ones(2**23, np.float32))
        before, closed = peak(), []
        for epsilon in (1e-8, 1e-30, 1e-8):
            with pyrift.Adam([parameter], epsilon=epsilon, state_storage={storage!r}) as optimizer:
                optimizer.step()
                payload = optimizer.state_payload_bytes
            closed.append(optimizer)
        print((peak() - before) / payload)
    """
    # A process inherits its parent's peak, so a small one has to start the script.
    launcher = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    assert 0.9 < float(python("-c", launcher, script)) < 1.2
