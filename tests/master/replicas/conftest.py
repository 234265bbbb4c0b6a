import os
import random

import pytest

from tests.master.replicas.simulation import World


@pytest.fixture
def make_world(tmp_path, monkeypatch):
    worlds = []

    def make(seed=0, database=None, **shape):
        monkeypatch.setattr(os, "urandom", random.Random(f"ids {seed}").randbytes)
        worlds.append(World(database or tmp_path / f"{len(worlds)}.db", seed=seed, **shape))
        return worlds[-1]

    yield make
    for world in worlds:
        world.store.close()
