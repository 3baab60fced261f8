"""The proof that lets a step be written in place."""

import sys

import pytest

from tests.reference import oracle
from tests.support import builds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses the GNU toolchain")


def test_a_carried_bound_is_never_below_the_state():
    program = builds.build(builds.configured("release"), "tests/check_bounds")
    records = {rule: rest for rule, *rest in map(str.split, builds.run(program).splitlines())}
    assert records.keys() == oracle.DEFAULTS.keys() | {"Muon", "Adafactor"}
    for rule, (finite_bounds, violations, closest) in records.items():
        assert int(violations) == 0, rule
        # The runs press hard enough that a slightly smaller bound would have been caught.
        assert int(finite_bounds) > 1_000_000, rule
        assert float(closest) > 0.9999, rule


def test_nvcc_compiles_the_proof_for_a_gpu(tmp_path):
    builds.require("nvcc")
    source, ptx = "tests/native/proof/on_device.cu", tmp_path / "on_device.ptx"
    builds.run("nvcc", "-std=c++20", "-Werror=all-warnings", "-I.", "--ptx", source, "-o", ptx)
    assert ".entry decide_Adam(" in ptx.read_text()
