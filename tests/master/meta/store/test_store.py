import errno
import os
import random
import threading
from contextlib import closing, suppress

import pytest
import trio
import trio.testing

from sectorfs.master.meta.store import postgres as postgres_store
from sectorfs.master.meta.store.database import DatabaseDamaged, StoreFailed
from sectorfs.master.meta.store.schema import installed_schemas, migrate
from sectorfs.master.meta.store.store import SMALL_COMMIT, Store
from sectorfs.master.meta.store.urls import connect_postgres
from tests.support.damage import middle_leaf, zero_page
from tests.support.master import on_both_stores, open_database, refused
from tests.support.waiting import wait_for

FIRST = "-- version 1\nCREATE TABLE pets (name TEXT PRIMARY KEY) WITHOUT ROWID;\n"
SECOND = FIRST + "-- version 2\nALTER TABLE pets ADD COLUMN legs INTEGER NOT NULL DEFAULT 4;\n"


@pytest.fixture
def store(database):
    with closing(open_database(database)) as opened:
        yield Store(opened)


@on_both_stores
def test_only_what_was_committed_survives(database):
    with closing(open_database(database)) as opened:
        store = Store(opened)
        store.set_setting("kept", b"\0\xff")
        first = store.next_id("thing")
        store.commit()
        store.set_setting("dropped", b"x")
    with closing(open_database(database)) as opened:
        store = Store(opened)
        assert (store.setting("kept"), store.setting("dropped")) == (b"\0\xff", None)
        assert store.committed == 1
        assert store.next_id("thing") > first


@on_both_stores
def test_a_failed_block_is_undone_alone(store):
    happened, logged = [], []
    store.on_commit = lambda _, statements: logged.extend(values[0] for _, values in statements)
    with store.transaction():
        store.set_setting("outer", b"1")
        store.after(lambda: happened.append("outer"))
        with pytest.raises(KeyError), store.transaction():
            store.set_setting("inner", b"2")
            store.next_id("thing")
            store.after(lambda: happened.append("inner"))
            store.on_rollback(lambda: happened.append("undone"))
            raise KeyError
        assert happened == ["undone"]
    assert store.next_id("thing") == 1
    store.commit()
    assert happened == ["undone", "outer"]
    assert store.column("SELECT name FROM settings") == ["outer"]
    assert logged == ["outer", "thing", "position"]


@on_both_stores
def test_any_nesting_of_failures_leaves_just_what_succeeded(store):
    def block(depth):
        added = []
        with suppress(KeyError), store.transaction():
            for _ in range(chance.randrange(4)):
                if depth < 3 and chance.random() < 0.5:
                    added += block(depth + 1)
                else:
                    added.append(chance.getrandbits(60))
                    store.write("INSERT INTO orphans VALUES (?)", added[-1])
            if chance.random() < 0.4:
                raise KeyError
            return added
        return []

    chance, kept = random.Random(1), []
    for _ in range(150):
        kept += block(0)
        if chance.random() < 0.1:
            store.commit()
        assert store.column("SELECT ino FROM orphans ORDER BY ino") == sorted(kept)


def test_many_failures_do_not_each_repeat_the_work_before_them(store, monkeypatch):
    ran, execute = [], store.database.execute
    monkeypatch.setattr(store.database, "execute", lambda *what: ran.append(1) or execute(*what))
    for number in range(200):
        store.set_setting(str(number), b"")
        with suppress(KeyError), store.transaction():
            store.set_setting("failed", b"")
            raise KeyError
    assert len(ran) < 6 * 200


@on_both_stores
@pytest.mark.parametrize("fails", [False, True])
async def test_work_goes_on_during_a_large_sync_but_is_not_acknowledged(store, monkeypatch, fails):
    def slow_sync():
        disk.wait(30)
        if fails:
            raise StoreFailed("the disk broke")
        sync()

    async def write(count):
        for number in range(count):
            store.set_setting(f"{count} {number}", b"")
        with suppress(StoreFailed):
            await store.synced()
            acknowledged.append(count)

    disk, sync, acknowledged = threading.Event(), store.database.sync, []
    monkeypatch.setattr(store.database, "sync", slow_sync)
    async with trio.open_nursery() as writers:
        for count in (SMALL_COMMIT + 1, 0, 1):
            writers.start_soon(write, count)
            await trio.testing.wait_all_tasks_blocked()
        assert (acknowledged, store.committed, store.setting("1 0")) == ([], 0, b"")
        disk.set()
    assert (len(acknowledged), store.committed) == ((0, 0) if fails else (3, 2))


@on_both_stores
def test_a_number_out_of_range_fails_its_own_transaction_only(store):
    store.set_setting("before", b"1")
    with refused(errno.EINVAL):
        store.write("INSERT INTO orphans VALUES (?)", 1 << 63)
    store.commit()
    assert store.setting("before") == b"1"


@on_both_stores
async def test_writers_share_one_commit_and_wait_for_it(store):
    async def write(name):
        store.set_setting(name, b"")
        await store.synced()
        seen.append(store.committed)

    seen = []
    async with trio.open_nursery() as writers:
        for number in range(20):
            writers.start_soon(write, str(number))
    assert seen == [1] * 20


@on_both_stores
async def test_what_nobody_waits_for_is_committed_too(store, nursery):
    nursery.start_soon(store.run)
    store.set_setting("name", b"")
    with trio.fail_after(30):
        while not store.committed:
            await trio.sleep(0.01)
    nursery.cancel_scope.cancel()


@on_both_stores
def test_an_older_schema_is_migrated_and_a_newer_one_refused(database):
    with closing(open_database(database)) as opened:
        migrate(opened, {"zoo": FIRST})
        opened.execute("INSERT INTO pets VALUES (?)", ["cat"])
        migrate(opened, {"zoo": SECOND})
        assert opened.query("SELECT * FROM pets") == [("cat", 4)]
        for older in ({"zoo": FIRST}, installed_schemas()):
            with refused(errno.EINVAL, "newer release"):
                migrate(opened, older)


@on_both_stores
def test_another_programs_database_is_left_alone(database):
    with closing(open_database(database)) as opened:
        opened.define("CREATE TABLE customers (id INTEGER)")
        with refused(errno.EINVAL, "another program"):
            Store(opened)
        assert opened.tables() == ["customers"]


def test_sqlite_syncs_every_commit_is_private_and_has_one_master(store, database, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fdatasync", lambda file: synced.append(os.fstat(file)))
    store.set_setting("name", b"")
    store.commit()
    assert synced == [os.stat(f"{database}-wal")]
    assert store.rows("PRAGMA journal_mode") + store.rows("PRAGMA synchronous") == [("wal",), (1,)]
    assert store.database.path.stat().st_mode & 0o077 == 0
    with refused(errno.EBUSY, "stop it first"):
        open_database(database)


def test_a_file_that_is_no_database_is_refused(database, tmp_path):
    (tmp_path / "metadata.db").write_text("hello\n" * 100)
    for _ in range(2):
        with pytest.raises(DatabaseDamaged):
            open_database(database)


def test_a_query_that_failed_halfway_leaves_the_file_unlocked(database):
    with closing(open_database(database)) as opened:
        store = Store(opened)
        for number in range(200):
            store.set_setting(f"name-{number}", bytes(100))
        store.commit()
    zero_page(database, middle_leaf(database, "settings"))
    with closing(open_database(database)) as failed, pytest.raises(DatabaseDamaged):
        failed.execute("BEGIN IMMEDIATE")
        failed.query("SELECT * FROM settings")
    with closing(open_database(database)) as opened:
        store = Store(opened)
        store.next_id("thing")
        store.commit()
        assert store.committed == 2


async def test_nothing_is_acknowledged_once_the_disk_is_full(store):
    store.rows("PRAGMA max_page_count = 1")
    store.set_setting("small", b"")
    with pytest.raises(StoreFailed):
        store.set_setting("large", bytes(1 << 20))
    with pytest.raises(StoreFailed):
        await store.synced()


def test_a_deposed_master_can_neither_write_nor_answer(postgres, monkeypatch):
    url = postgres.new_database()
    with closing(open_database(url)) as first, closing(connect_postgres(url)) as second:
        old = Store(first)
        old.set_setting("unacknowledged", b"")
        assert not second.try_lock(depose=True)
        monkeypatch.setattr(postgres_store, "SILENT_SECONDS", 0.6)
        wait_for(lambda: second.try_lock(depose=True), "the takeover")
        with pytest.raises(StoreFailed):
            first.keep_alive()
        with pytest.raises(StoreFailed):
            old.commit()
        assert Store(second).setting("unacknowledged") is None


def test_a_malformed_url_is_refused_without_showing_its_password():
    with refused(errno.EINVAL, r"^the database's URL is malformed[^%]*$"):
        connect_postgres("postgresql://me:se%cret@/sector?host=/nonexistent")


@pytest.mark.parametrize("whole_server", [True, False])
def test_a_frozen_postgres_fails_a_call_but_a_slow_query_is_left_alone(
    postgres, monkeypatch, whole_server
):
    monkeypatch.setattr(postgres_store, "SLOW_SECONDS", 1.0)
    with closing(open_database(f"{postgres.new_database()}&connect_timeout=2")) as opened:
        ((backend, _),) = opened.query(
            "SELECT pg_backend_pid(), pg_sleep(?)", [1.6 * (not whole_server)]
        )
        with (
            postgres.frozen(None if whole_server else backend),
            pytest.raises(StoreFailed, match="does not answer"),
        ):
            opened.query("SELECT 1")
