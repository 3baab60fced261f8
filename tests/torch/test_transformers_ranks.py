"""`prepare` in two real processes, on gloo over loopback."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import builds
from tests.support.programs import LOOPBACK
from tests.torch import trainer_ranks


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")

    def play(rank):
        command = sys.executable, "-m", trainer_ranks.__name__, rank, folder
        return builds.attempt(*command, **LOOPBACK).stdout

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(play, range(2)))


@pytest.mark.parametrize("scenario", trainer_ranks.SCENARIOS)
def test_trainer_on_two_ranks(outputs, scenario):
    if not all(f"{scenario} passed" in output.splitlines() for output in outputs):
        pytest.fail("\n".join(outputs), pytrace=False)
