import signal

import pytest


@pytest.fixture
def deadline():
    """Call it now and then. The test fails, instead of hanging, if a minute passes without."""
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    yield lambda: signal.alarm(60)
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)
