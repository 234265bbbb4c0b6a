import pytest

from tests.support.guides import environment_for_hosts
from tests.support.installing import build_wheel


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def environment(wheel, tmp_path_factory):
    return environment_for_hosts(tmp_path_factory.mktemp("environment") / "venv", wheel)
