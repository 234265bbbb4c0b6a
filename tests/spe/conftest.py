import itertools

import pytest

from tests.support.one_off_jobs import OneOffJobs


@pytest.fixture
def jobs(cluster, folder):
    return OneOffJobs(cluster, folder)


@pytest.fixture(scope="session")
def jobs_on():
    def make(cluster):
        (folder := cluster.mount / f"test-{next(numbers)}").mkdir()
        return OneOffJobs(cluster, folder)

    numbers = itertools.count()
    return make
