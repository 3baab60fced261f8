import numpy as np
import pytest

from tests.support.queued import let_the_device_decide
from tests.support.variants import CODED_FORMATS, RULES, VARIANTS


def pytest_ignore_collect(collection_path, config):
    is_not_for_metal = collection_path.name.startswith(("test_loss", "test_muon", "test_adafactor"))
    return (config.getoption("--device") == "metal" and is_not_for_metal) or None


@pytest.fixture(autouse=True)
def _who_decides(request):
    # The first compares the two ways, so it has to keep both. Only the host takes sparse gradients.
    is_exempt = request.path.stem in ("test_capturable", "test_sparse")
    if request.config.getoption("--device-decides") and not is_exempt:
        let_the_device_decide(*map(request.getfixturevalue, ("device", "monkeypatch")))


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
