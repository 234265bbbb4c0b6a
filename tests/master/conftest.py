import logging

import pytest
import trio
import trio.testing

from sectorfs.wire.identity import Role
from tests.support.master import ALICE, BOB, open_master
from tests.support.postgres import PostgresServer


def pytest_itemcollected(item):
    """The `master` fixture runs on a clock that jumps ahead whenever every task is waiting."""

    def run(test, **_):
        return trio.run(test, clock=trio.testing.MockClock(autojump_threshold=0))

    if {"master", "database"} <= set(item.fixturenames):
        item.add_marker(pytest.mark.trio(run=run))


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def database(request, tmp_path):
    """SQLite, unless a test's parameters say "postgres"."""
    if getattr(request, "param", "sqlite") == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return str(tmp_path / "metadata.db")


@pytest.fixture
async def master(database, caplog):
    async with open_master(database, max_spec_bytes=1000, max_queued_jobs=3) as started:
        yield started
    assert not [line for line in caplog.get_records("call") if line.levelno >= logging.ERROR]


@pytest.fixture
async def root(master):
    """Has opened the root folder to everyone."""
    visitor = await master.visit()
    await visitor.change("/", mode=0o777)
    return visitor


@pytest.fixture
async def alice(master, root):
    return await master.visit(ALICE, Role.HOST)


@pytest.fixture
async def bob(master, root):
    return await master.visit(BOB, Role.HOST)
