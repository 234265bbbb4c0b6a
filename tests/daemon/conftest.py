import pytest

from tests.support.jobs import Jobs


@pytest.fixture
def jobs(cluster, folder):
    return Jobs(cluster, folder)
