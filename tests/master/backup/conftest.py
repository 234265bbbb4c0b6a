import pytest

from sectorfs.master.backup import announcer, shipping
from tests.support.backup import World


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "ROUND_SECONDS", 0.01)
    monkeypatch.setattr(shipping, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(shipping, "PART_BYTES", 50_000)
    monkeypatch.setattr(announcer, "ROUND_SECONDS", 0.01)
    return World(tmp_path)
