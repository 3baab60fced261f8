"""Two real processes, on gloo over loopback, save and resume under every sharding scheme."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import builds
from tests.support.programs import LOOPBACK
from tests.torch import resuming


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Starting the ranks is slow, so they play every scenario."""
    folder = tmp_path_factory.mktemp("resuming")

    def play(rank):
        command = sys.executable, "-m", resuming.__name__, rank, folder
        return builds.attempt(*command, **LOOPBACK).stdout

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(play, range(2)))


@pytest.mark.parametrize("scenario", resuming.SCENARIOS)
def test_a_run_resumes_bit_for_bit(outputs, scenario):
    if not all(f"{scenario} passed" in output.splitlines() for output in outputs):
        pytest.fail("\n".join(outputs), pytrace=False)
