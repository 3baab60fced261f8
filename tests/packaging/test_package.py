"""The package's surface: docstring examples and errors."""

import doctest
import importlib
import pkgutil

import pytest

import pyrift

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


def test_every_rule_has_an_example():
    documented = {example.name.rpartition(".")[2] for example in EXAMPLES}
    assert documented >= {"Adam", "AdamW", "SGD", "RMSProp"}


def test_errors_can_be_caught_by_their_bases():
    errors = [getattr(pyrift, name) for name in pyrift.__all__ if name.endswith("Error")]
    assert all(issubclass(error, pyrift.RiftError) for error in errors)
    assert issubclass(pyrift.InvalidArgumentError, ValueError)
    assert issubclass(pyrift.NonFiniteError, FloatingPointError)
