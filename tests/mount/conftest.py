import pytest


@pytest.fixture
def a(folder):
    return folder


@pytest.fixture
def b(folder, second_mount):
    """The same folder as `a`, through another mount."""
    return second_mount / folder.name
