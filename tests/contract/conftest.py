import numpy as np
import pytest

from tests.support.variants import CODED_FORMATS, RULES, VARIANTS


def pytest_ignore_collect(collection_path, config):
    is_not_for_metal = collection_path.name.startswith(("test_loss", "test_muon"))
    return (config.getoption("--device") == "metal" and is_not_for_metal) or None


@pytest.fixture(params=VARIANTS, ids=str)
def variant(request):
    return request.param


@pytest.fixture(params=RULES, ids=lambda variant: variant.rule)
def rule(request):
    return request.param


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture(params=CODED_FORMATS, ids=str)
def coded(request):
    return request.param


@pytest.fixture(params=["contiguous", "paged"])
def storage(request):
    return {"state_storage": request.param, "page_size": 16}
