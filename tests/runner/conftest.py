import pytest

from tests.support.runner import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
