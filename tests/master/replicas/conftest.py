import os
import random

import pytest

from tests.master.replicas.simulation import World


@pytest.fixture
def make_world(tmp_path, monkeypatch):
    worlds = []

    def make(seed=0, **shape):
        monkeypatch.setattr(os, "urandom", random.Random(f"ids {seed}").randbytes)
        worlds.append(World(tmp_path / str(len(worlds)), seed=seed, **shape))
        return worlds[-1]

    yield make
    for world in worlds:
        world.store.close()
