"""Every rule that librift has is a class, which shows each of its options by name."""

import inspect

import numpy as np
import pytest

import pyrift
from pyrift._ffi.native import check, decode, lib, new_struct, query


def name_of_rule(code):
    info = new_struct("rt_rule_info")
    check(lib.rt_describe_rule(code, info))
    return decode(info.name)


NAMES = list(map(name_of_rule, range(query("int32_t", lib.rt_rule_count))))


@pytest.mark.parametrize("name", NAMES)
def test_signature_docstring_and_repr_show_every_option(name):
    rule = getattr(pyrift, name)
    optimizer = rule([np.ones((1, 1))])
    parameters, *keywords = inspect.signature(rule).parameters.values()
    assert name in pyrift.__all__ and parameters.name == "parameters"
    unsaved = {"stream": None, "capturable": False}
    assert {each.name: each.default for each in keywords} == optimizer.options | unsaved
    for option, value in optimizer.options.items():
        assert f"{option}={value!r}" in rule.__doc__
        assert f"{option}={value!r}" in repr(optimizer)
    optimizer.close()
    assert repr(optimizer) == f"{name}(closed)"


def test_a_subclass_keeps_the_rule_and_its_own_signature():
    class Cautious(pyrift.Lion):
        def __init__(self, weights, patience=3):
            super().__init__(weights, beta1=0.5)
            self.patience = patience

    assert list(inspect.signature(Cautious).parameters) == ["weights", "patience"]
    assert Cautious([np.ones(1)]).options == pyrift.Lion([np.ones(1)], beta1=0.5).options
