import signal

import pytest


@pytest.fixture(scope="session")
def size(request):
    """Chooses between a test's quick form and its full one."""
    return lambda quick, full: full if request.config.getoption("--full") else quick


@pytest.fixture
def deadline():
    """Call it now and then. The test fails, instead of hanging, if a minute passes without."""
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    yield lambda: signal.alarm(60)
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)
