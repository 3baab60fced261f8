import re
import sys

import pytest

from tests.support import builds


def test_torchs_own_inputs_and_error_inputs(place):
    pytest.importorskip("expecttest")
    output = builds.run(sys.executable, "-m", "tests.torch.conformance", place)
    counts = re.findall(r"(\w+): (\d+) inputs, (\d+) errors", output)
    assert {name for name, _, _ in counts} == {"Adam", "AdamW", "SGD", "RMSprop", "Adagrad"}
    assert all(int(inputs) > 10 and int(errors) > 5 for _, inputs, errors in counts)
