import collections
import itertools
import os

import pytest

from tests.support import builds
from tests.support.devices import DEVICES

pytest.register_assert_rewrite("tests.support.host_arrays", "tests.support.model")


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=DEVICES, default="cpu", help="where the contract tests put their arrays"
    )
    parser.addoption(
        "--device-decides",
        action="store_true",
        help="queue the contract tests' steps as capturable=True does, and replay some from graphs",
    )
    parser.addoption("--cases", type=int, default=400, help="per all-or-nothing property test")
    parser.addoption(
        "--full", action="store_true", help="run tests/stress at full size, and emulate every case"
    )
    parser.addoption("--every", type=int, default=1, help="run one in so many cases of each test")


def pytest_collection_modifyitems(config, items):
    every, seen = config.getoption("--every"), collections.defaultdict(itertools.count)
    items[:] = [item for item in items if next(seen[item.nodeid.partition("[")[0]]) % every == 0]


@pytest.fixture(scope="session")
def device(request):
    return DEVICES[request.config.getoption("--device")]()


@pytest.fixture(scope="session")
def size(request):
    """Chooses between a test's quick form and its full one."""
    return lambda quick, full: full if request.config.getoption("--full") else quick


@pytest.fixture(scope="session")
def installed_library(tmp_path_factory):
    """A `meson install` of the CPU-only library: its `prefix`, and an `environment` to use it."""
    return builds.install(tmp_path_factory.mktemp("prefix"))


def _forbid_skip(report, node):
    """In CI a skip would hide a missing tool, so only a missing GPU may cause one."""
    in_ci = os.environ.get("CI") == "true"
    if in_ci and report.skipped and not node.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only tests marked `gpu` may skip in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _forbid_skip((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip((yield), collector)
