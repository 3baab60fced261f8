"""The examples, run as a user would run them."""

import re
import signal
import subprocess
import sys

import pytest
from matplotlib.image import imread
from safetensors.numpy import load_file

import pyrift
from tests.support.programs import DIGITS, KILL_AT_CALL, accuracy


def run_digits(directory, *arguments, kill_at=None, status=0):
    killer = ["-c", KILL_AT_CALL, *map(str, kill_at)] if kill_at else []
    command = [sys.executable, *killer, DIGITS, *arguments]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
    assert result.returncode == (-signal.SIGKILL if kill_at else status), result.stderr
    return result


def bytes_of_tensors(path):
    return {name: tensor.tobytes() for name, tensor in load_file(path).items()}


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    return run_digits(directory), directory / "digits.riftckpt"


def test_digits_learns_and_leaves_only_its_checkpoint(plain_run):
    result, checkpoint = plain_run
    assert accuracy(result) >= 96
    assert pyrift.instruction_set() in result.stdout
    assert "40/40" in result.stderr
    assert list(checkpoint.parent.iterdir()) == [checkpoint]


def test_digits_learns_from_another_seed(plain_run, tmp_path):
    assert accuracy(run_digits(tmp_path, "--seed", "1")) >= 96
    assert bytes_of_tensors(tmp_path / "digits.riftckpt") != bytes_of_tensors(plain_run[1])


def test_digits_learns_with_lion(tmp_path):
    assert accuracy(run_digits(tmp_path, "--rule", "lion")) >= 96
    assert "optim.exp_avg_sq.output.bias" not in load_file(tmp_path / "digits.riftckpt")


def test_digits_ends_the_same_however_often_it_is_killed(plain_run, tmp_path):
    checkpoint = tmp_path / "run.riftckpt"
    resume = ["--resume", "--checkpoint", checkpoint]
    paged = [*resume, "--state-storage", "paged", "--page-size", "100"]

    run_digits(tmp_path, *resume, kill_at=("os.replace", 1))  # in the very first save
    assert not checkpoint.exists()
    run_digits(tmp_path, *paged, kill_at=("pyrift.Optimizer.step", 300))  # in mid-epoch
    run_digits(tmp_path, *resume, kill_at=("os.replace", 5))  # with a draft written
    run_digits(tmp_path, *paged, kill_at=("os.rmdir", 7))  # with a save all but finished
    result = run_digits(tmp_path, *resume)

    assert f"Resuming from step {(6 + 4 + 7) * 43}\n" in result.stdout
    assert bytes_of_tensors(checkpoint) == bytes_of_tensors(plain_run[1])
    assert accuracy(result) == accuracy(plain_run[0])
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_digits_refuses_a_damaged_checkpoint_and_keeps_it(plain_run, tmp_path):
    damaged = plain_run[1].read_bytes()[:-1]
    (tmp_path / "digits.riftckpt").write_bytes(damaged)
    assert "truncated" in run_digits(tmp_path, "--resume", status=1).stderr
    assert (tmp_path / "digits.riftckpt").read_bytes() == damaged


def test_vae_learns_and_draws(tmp_path):
    command = [sys.executable, DIGITS.with_name("vae.py")]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300)
    # Drawing the average digit every time would cost 27 nats.
    assert float(re.search(r"reconstruction ([\d.]+)", output)[1]) < 19
    assert imread(tmp_path / "vae.png").std() > 0.1
