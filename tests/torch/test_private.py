"""The drop-in without each of torch's private interfaces, and without all of them."""

import ast
import importlib
import pkgutil
import re
import sys

import pytest

from pyrift._arrays import torch_private
from tests.support.builds import ROOT
from tests.support.programs import python

SOURCE = ROOT / "pyrift" / "_arrays" / "torch_private.py"
NAMES = re.findall(r'_find\("(.*?)"\)', SOURCE.read_text())


def test_this_torch_has_them_all():
    """Or the stand-ins would slow every step, unnoticed."""
    missing = [name for name in NAMES if torch_private._find(name) is None]
    assert all("cuda" in name for name in missing)


@pytest.mark.parametrize("lost", NAMES)
def test_the_module_loads_without(lost, monkeypatch):
    find = pkgutil.resolve_name
    monkeypatch.setattr(
        pkgutil, "resolve_name", lambda name: find("gone" if name == lost else name)
    )
    monkeypatch.delitem(sys.modules, torch_private.__name__)
    monkeypatch.setattr("pyrift._arrays.torch_private", torch_private)
    assert importlib.import_module(torch_private.__name__)._find(lost) is None


def test_training_goes_on_without_any():
    script = f"""
        import pkgutil, sys, pytest
        find = pkgutil.resolve_name
        pkgutil.resolve_name = lambda name: find("gone" if name in {NAMES} else name)
        from pyrift._arrays import torch_private
        assert torch_private.map_headers() is None
        tests = "any_layout or hooks_fire or groups_may_differ or float16_values or buffers or edit"
        tests += " or sparse_form"
        names = "step", "memory", "wrappers", "bad_batches", "sparse"
        files = [f"tests/torch/test_{{name}}.py" for name in names]
        sys.exit(pytest.main([*files, "-k", f"({{tests}}) and not lightning", "-m", "not gpu"]))
    """
    assert " passed" in python("-c", script)


def test_no_other_module_names_a_private_part_of_torch():
    def is_private(name):
        members = r"_version|_local_tensor|_base|_call_impl|_\w+_hooks"
        return re.match(rf"torch\b.*\._[a-zA-Z]|.*\.({members})$", name)

    for path in set((ROOT / "pyrift").rglob("*.py")) - {SOURCE}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not any(is_private(f"{node.module}.{n.name}") for n in node.names), path
            elif isinstance(node, ast.Attribute):
                assert not is_private(ast.unparse(node).removeprefix("self._")), path
