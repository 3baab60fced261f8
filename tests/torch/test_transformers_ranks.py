"""`prepare` in two real processes, on gloo over loopback."""

import pytest

from tests.support.programs import on_two_ranks
from tests.torch import trainer_ranks


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    return on_two_ranks(trainer_ranks.__name__, folder)


@pytest.mark.parametrize("scenario", trainer_ranks.SCENARIOS)
def test_trainer_on_two_ranks(outputs, scenario):
    if not all(f"{scenario} passed" in output.splitlines() for output in outputs):
        pytest.fail("\n".join(outputs), pytrace=False)
