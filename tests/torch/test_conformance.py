import re
import sys

import pytest

from tests.support import builds


def test_torchs_own_inputs_and_error_inputs(place):
    pytest.importorskip("expecttest")
    output = builds.run(sys.executable, "-m", "tests.torch.conformance", place)
    counts = re.findall(r"(\w+): (\d+) inputs, (\d+) errors", output)
    assert {name for name, _, _ in counts} == {
        "Adam",
        "AdamW",
        "SGD",
        "RMSprop",
        "Adagrad",
        "Adafactor",
        "Muon",
    }
    for name, inputs, errors in counts:
        assert int(inputs) > {"Adafactor": 4, "Muon": 6}.get(name, 10)  # torch lists few for those
        assert int(errors) > 5
