import os

import pytest


@pytest.fixture
def a(folder):
    return folder


@pytest.fixture
def b(folder, second_mount):
    """The same folder as `a`, through another mount."""
    return second_mount / folder.name


@pytest.fixture(params=["close", "fsync"])
def durability(request, folder):
    """Runs the test with each durability set on its folder."""
    os.setxattr(folder, "user.sector.durability", request.param.encode())
    return request.param
