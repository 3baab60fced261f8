import pytest
import torch

import pyrift

pytest.register_assert_rewrite("tests.torch.twins")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The torch device of a test's parameters."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def gpu():
    if not (torch.cuda.is_available() and pyrift.backend_available("cuda")):
        pytest.skip("needs a CUDA GPU")
    return "cuda"
