"""`cluster` and `second_mount` are shared by all tests of a process, so a test that uses them
stays in its own `folder` and harms no service. Other tests start a `Cluster` of their own."""

import contextlib
import os
import re
import signal
import sys

import hypothesis
import pytest

from tests.support.cluster import Cluster
from tests.support.metrics import wait_until_whole
from tests.support.warm_start import warm_starts

hypothesis.settings.register_profile(
    "repeatable",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--cold-starts", action="store_true", help="start every program afresh")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_root: skipped unless run as root")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that clusters are taken down


# These files take longest. They start first, so that no process is left with one at the end.
LONGEST = (
    "test_faults",
    "test_three_hosts",
    "test_upgrade",
    "test_recovery",
    "test_trouble",
    "test_through_the_mount",
    "test_postgres",
    "test_wide_area",
    "test_demo",
    "test_power_cut",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture(scope="session", autouse=True)
def starts(request):
    with contextlib.nullcontext() if request.config.getoption("cold_starts") else warm_starts():
        yield


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster() as started:
        wait_until_whole(started)
        yield started


@pytest.fixture
def cluster(shared_cluster):
    logs = {log: log.stat().st_size for log in (shared_cluster.folder / "log").iterdir()}
    yield shared_cluster
    for log, size in logs.items():  # pytest shows these if the test failed
        if added := log.read_bytes()[size:][-3000:]:
            print(f"--- {log.name}\n{added.decode(errors='replace')}", file=sys.stderr)


@pytest.fixture(scope="session")
def second_mount(shared_cluster):
    return shared_cluster.add_mount()


@pytest.fixture
def folder(cluster, request):
    """A new folder in the root of the shared cluster's mount. Its name also suits a job."""
    name = re.sub(r"\W", "_", request.node.name)[:40]
    path = cluster.mount / f"{name}-{os.urandom(3).hex()}"
    path.mkdir()
    return path
