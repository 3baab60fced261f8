import os
import signal
import subprocess
import sys

from tests.support.programs import DIGITS, KILL_AT_CALL, accuracy


def test_jax_digits_learns_on_two_devices_though_it_is_killed(tmp_path):
    def run(*killer):
        return subprocess.run(
            [sys.executable, *killer, DIGITS.with_name("jax_digits.py"), "--resume"],
            cwd=tmp_path,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
            capture_output=True,
            text=True,
            timeout=300,
        )

    killed = run("-c", KILL_AT_CALL, "pyrift.Optimizer.step", "50")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    result = run()
    assert "2 cpu device(s)\nResuming from step 42\n" in result.stdout, result.stderr
    assert accuracy(result) >= 96
