"""The typed rules and options that are generated for Rust and Go."""

import runpy
from types import SimpleNamespace

import pytest

from tests.support.builds import ROOT, require

BINDINGS = ROOT / "bindings"


@pytest.fixture(scope="module")
def generator():
    require("rustfmt", "gofmt")
    return SimpleNamespace(**runpy.run_path(str(BINDINGS / "make_rules.py")))


def test_the_tables_are_those_of_the_library(generator, tmp_path):
    generator.write(tmp_path, list(generator.rules_of_librift()))
    for path in generator.RUST, generator.GO:
        assert (BINDINGS / path).read_text() == (tmp_path / path).read_text(), (
            "run: python bindings/make_rules.py"
        )


def test_a_new_rule_needs_nothing_written_by_hand(generator, tmp_path):
    rules = list(generator.rules_of_librift())
    adam = rules[0].options
    options = {**adam, "trust_ratio": adam["epsilon"], "is_cautious": adam["amsgrad"]}
    generator.write(tmp_path, [*rules, generator.Rule("Eve", True, options, ["speed"])])
    rust, go = ((tmp_path / path).read_text() for path in (generator.RUST, generator.GO))
    for words in "fn eve()", "fn trust_ratio(self, value: f64)", "IS_CAUTIOUS: Setting<bool>":
        assert words in rust
    for words in "func NewEve[", "func TrustRatio(value float64)", "func IsCautious(on bool)":
        assert words in go
