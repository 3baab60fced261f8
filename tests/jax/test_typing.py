"""mypy knows each rule's keywords and attributes, in the core and over pytrees."""

import inspect
import subprocess
import sys

import pytest

import pyrift
import pyrift.jax
from tests.support.builds import ROOT

RULES = pyrift._optimizer.rules.__all__


@pytest.mark.parametrize("name", RULES)
def test_a_pytree_rule_has_the_keywords_of_the_core(name):
    ours, cores = (inspect.signature(getattr(each, name)) for each in (pyrift.jax, pyrift))
    only_on_gpus = {"stream", "capturable"} & cores.parameters.keys()
    assert ours.parameters.keys() ^ cores.parameters.keys() == {"groups", *only_on_gpus}
    assert "spike_factor=20" in getattr(pyrift.jax, name).__doc__


def test_mypy_takes_every_option_and_refuses_others(tmp_path):
    """Under --strict, an ignore that silences nothing is an error too."""
    lines = ["import pyrift, pyrift.jax", "pyrift.jax.SGD({}, groups=[]).groups[0]"]
    for name in RULES:
        for rule in f"pyrift.{name}", f"pyrift.jax.{name}":
            _, *keywords = inspect.signature(eval(rule)).parameters.values()
            lines.append(f"{rule}([], {', '.join(map(str, keywords))})")
            lines.append(f"{rule}([], lr=1.0)  # type: ignore[call-arg]")
            lines.append(f"{rule}([], validation='some')  # type: ignore[arg-type]")
            for option in getattr(pyrift, name)._rule.of_optimizer:
                lines.append(f"{rule}([]).{option} = {rule}([]).{option}")
                lines.append(f"{rule}([]).{option} = ''  # type: ignore[assignment]")
    script = tmp_path / "uses.py"
    script.write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", script]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
