"""The torch examples, run as a user would run them."""

import json
import re
import shutil
import socket
import sys

import pytest
from safetensors.torch import load_file

from tests.support import builds
from tests.support.programs import LOOPBACK
from tests.torch.twins import assert_same


def test_bad_batches_end_within_5_percent_of_the_clean_run(tmp_path):
    command = sys.executable, builds.ROOT / "examples" / "bad_batches.py"
    output = builds.run(*command, cwd=tmp_path, OMP_NUM_THREADS="1")
    clean, theirs, ours = map(float, re.findall(r"^(?:torch|pyrift).*: (\S+)$", output, re.M))
    assert ours == pytest.approx(clean, rel=0.05) and not theirs < 2 * clean
    assert (tmp_path / "bad_batches.png").stat().st_size


def fine_tune(folder, *options):
    """The log of each step, and the adapters at the end."""
    short = "--steps", 8, "--save-every", 4, "--length", 16
    command = sys.executable, "examples/lora.py", "--output", folder, *short, *options
    builds.run(*command, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    last = folder / "checkpoint-8"
    log = json.loads((last / "trainer_state.json").read_text())["log_history"]
    return log, load_file(last / "adapter_model.safetensors")


def test_lora_under_trainer_follows_torch_and_resumes(tmp_path):
    log, adapters = fine_tune(tmp_path / "ours")
    theirs, _ = fine_tune(tmp_path / "theirs", "--optimizer", "torch")
    assert len(log) == 8
    assert min(step["grad_norm"] for step in theirs) > 1  # so every step was clipped
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in log] == pytest.approx([s[key] for s in theirs], rel=1e-3)

    shutil.rmtree(tmp_path / "ours" / "checkpoint-8")
    (tmp_path / "ours" / "checkpoint-4").rename(tmp_path / "checkpoint-4")
    assert_same(fine_tune(tmp_path, "--resume")[1], adapters)


def torchrun(ranks, checkpoint, *options, **environment):
    """The loss and the norm at each step that was printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address
    script = "examples/fsdp.py", "--checkpoint", checkpoint, *options
    output = builds.run(*launcher, *script, **environment)
    lines = re.findall(r"step (\d+): loss ([\d.]+), norm ([\d.]+)", output)
    return {int(step): (float(loss), float(norm)) for step, loss, norm in lines}


def test_fsdp_learns_and_resumes_on_fewer_ranks(place, tmp_path):
    whole = torchrun(1, tmp_path / "whole", "--steps", 30, **LOOPBACK)
    assert whole[30][0] < whole[10][0] < 5
    parts = torchrun(2, tmp_path / "parts", "--steps", 20, **LOOPBACK)
    environment = LOOPBACK if place == "cpu" else {"NCCL_SOCKET_IFNAME": "lo"}
    rest = torchrun(1, tmp_path / "parts", "--steps", 30, "--resume", **environment)
    assert (list(parts), list(rest)) == ([10, 20], [30])
    for step, numbers in (parts | rest).items():
        assert numbers == pytest.approx(whole[step], abs=2e-3)
