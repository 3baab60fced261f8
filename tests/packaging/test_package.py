"""The package's surface: docstring examples and errors."""

import doctest
import importlib
import pkgutil
import re

import pytest

import pyrift
from pyrift._optimizer import rules

MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(pyrift.__path__, "pyrift.")
    if module.name not in ("pyrift.librift", "pyrift.libreader")
] + [pyrift]
EXAMPLES = [
    test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_docstring_example(example):
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("name", rules.__all__)
def test_every_rule_has_equations_a_paper_and_an_example(name):
    docstring = getattr(pyrift, name).__doc__
    assert re.search(r"^    [pz] -= .*", docstring, re.MULTILINE)
    assert re.search(r"20\d\d\.\shttps?://", docstring)
    assert f"pyrift.{name}" in {example.name for example in EXAMPLES}


def test_errors_can_be_caught_by_their_bases():
    errors = [getattr(pyrift, name) for name in pyrift.__all__ if name.endswith("Error")]
    assert all(issubclass(error, pyrift.RiftError) for error in errors)
    assert issubclass(pyrift.InvalidArgumentError, ValueError)
    assert issubclass(pyrift.NonFiniteError, FloatingPointError)
