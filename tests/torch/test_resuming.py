"""Two real processes, on gloo over loopback, save and resume under every sharding scheme."""

import pytest

from tests.support.programs import on_two_ranks
from tests.torch import resuming


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Starting the ranks is slow, so they play every scenario."""
    folder = tmp_path_factory.mktemp("resuming")
    return on_two_ranks(resuming.__name__, folder)


@pytest.mark.parametrize("scenario", resuming.SCENARIOS)
def test_a_run_resumes_bit_for_bit(outputs, scenario):
    if not all(f"{scenario} passed" in output.splitlines() for output in outputs):
        pytest.fail("\n".join(outputs), pytrace=False)
