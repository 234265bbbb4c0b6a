import argon2
import pytest

from tests.support.security import Realm


@pytest.fixture
async def realm(tmp_path, nursery, monkeypatch):
    cheap = argon2.PasswordHasher.from_parameters(argon2.profiles.CHEAPEST)
    monkeypatch.setattr(argon2, "PasswordHasher", lambda: cheap)
    started = Realm(tmp_path, nursery)
    await nursery.start(started.serve)
    await nursery.start(started.serve_master)
    return started
