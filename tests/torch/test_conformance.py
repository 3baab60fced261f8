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
    }
    for name, inputs, errors in counts:
        assert int(inputs) > (4 if name == "Adafactor" else 10)  # for which torch lists only 5
        assert int(errors) > 5
