"""Muon in four real processes, on gloo over loopback."""

import pytest

from tests.support.programs import on_ranks
from tests.torch import muon_ranks


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    return on_ranks(muon_ranks.RANK_COUNT, muon_ranks.__name__, tmp_path_factory.mktemp("muon"))


@pytest.mark.parametrize("scenario", muon_ranks.SCENARIOS)
def test_muon_across_ranks(outputs, scenario):
    if not all(f"{scenario} passed" in output.splitlines() for output in outputs):
        pytest.fail("\n".join(outputs), pytrace=False)
