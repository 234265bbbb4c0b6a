import contextlib
import errno

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from sectorfs.master.fs.lock_table import FileLocks, SessionLock
from sectorfs.master.meta.store.schema import installed_schemas, migrate
from sectorfs.protocol.files import (
    LOCK_END,
    CancelLockWait,
    Close,
    FindConflict,
    Lock,
    LockKind,
    SetLock,
)
from sectorfs.wire.framing import pack
from tests.support.master import (
    SESSION_TIMEOUT,
    on_both_stores,
    open_database,
    open_master,
    refused,
)

NONE, SHARED, EXCLUSIVE = LockKind


def lock(kind, start=0, end=LOCK_END, owner=(1 << 64) - 1, flock=False):
    return Lock(kind, owner, start, end, 77, flock)


claims = st.builds(
    lambda session, kind, start, length, *rest: SessionLock(
        session, lock(kind, start, start + length, *rest)
    ),
    st.sampled_from([b"a", b"b"]),
    st.sampled_from(LockKind),
    st.integers(0, 8),
    st.integers(1, 6),
    st.integers(0, 1),
    st.booleans(),
)


@given(st.lists(claims, max_size=30))
def test_the_table_agrees_with_a_lock_on_each_byte(history):
    table, model = FileLocks(), {}
    for claim in history:
        kind, span = claim.lock.kind, range(claim.lock.start, claim.lock.end)
        blocked = kind is not NONE and any(
            at in span and owner != claim.owner and owner[2] == claim.lock.flock
            for (owner, at), other in model.items()
            if EXCLUSIVE in (kind, other)
        )
        assert any(table.conflicts(claim)) == blocked
        if not blocked:
            table.change(*table.change_for(claim))
            model |= {(claim.owner, at): kind for at in span}
            model = {key: kind for key, kind in model.items() if kind is not NONE}
        held = table.of_session(b"a") + table.of_session(b"b")
        assert len(held) == table.count
        found = [
            ((c.owner, at), c.lock.kind) for c in held for at in range(c.lock.start, c.lock.end)
        ]
        assert sorted(found) == sorted(model.items())
        ends = {(c.owner, c.lock.kind, c.lock.end) for c in held}
        assert not any((c.owner, c.lock.kind, c.lock.start) in ends for c in held)


@pytest.fixture
async def handles(alice, bob):
    await alice.write("f", mode=0o666)
    return [(await user.open("f", write=True)).handle for user in (alice, bob)]


@on_both_stores
async def test_a_lock_survives_a_restart_and_ends_with_its_session(master, alice, bob, handles):
    await alice.call(SetLock(handles[0], lock(EXCLUSIVE, 5, 10)))
    await master.restart()
    await bob.connect([handles[1]])
    with refused(errno.EAGAIN):
        await bob.call(SetLock(handles[1], lock(SHARED)))
    found = await bob.call(FindConflict(handles[1], lock(SHARED)))
    assert (found.start, found.end, found.pid) == (5, 10, 0)
    began = trio.current_time()
    await bob.call(SetLock(handles[1], lock(SHARED), wait=60))
    assert trio.current_time() - began == pytest.approx(SESSION_TIMEOUT, abs=0.5)


async def test_a_wait_ends_at_its_deadline_or_when_it_is_cancelled(alice, bob, handles, nursery):
    async def interrupt():
        await trio.sleep(1)
        await bob.call(CancelLockWait(handles[1].ino, lock(SHARED).owner))

    await alice.call(SetLock(handles[0], lock(EXCLUSIVE)))
    with refused(errno.EAGAIN):
        await bob.call(SetLock(handles[1], lock(SHARED), wait=1))
    nursery.start_soon(interrupt)
    with refused(errno.EINTR):
        await bob.call(SetLock(handles[1], lock(SHARED), wait=60))


async def test_the_wait_that_would_deadlock_is_refused(alice, bob, handles):
    await alice.call(SetLock(handles[0], lock(EXCLUSIVE, 0, 1)))
    await bob.call(SetLock(handles[1], lock(EXCLUSIVE, 1, 2)))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(alice.call, SetLock(handles[0], lock(EXCLUSIVE, 1, 2), wait=60))
        await trio.sleep(1)
        with refused(errno.EDEADLK):
            await bob.call(SetLock(handles[1], lock(EXCLUSIVE, 0, 1), wait=60))
        await bob.call(SetLock(handles[1], lock(NONE)))


async def test_two_who_upgrade_a_shared_flock_both_get_it_in_turn(alice, bob, handles):
    async def upgrade(user, handle):
        await user.call(SetLock(handle, lock(EXCLUSIVE, flock=True), wait=2))
        order.append(user)
        await user.call(SetLock(handle, lock(NONE, flock=True)))

    order, pairs = [], list(zip((alice, bob), handles, strict=True))
    for user, handle in pairs:
        await user.call(SetLock(handle, lock(SHARED, flock=True)))
    async with trio.open_nursery() as nursery:
        for pair in pairs:
            nursery.start_soon(upgrade, *pair)
    assert set(order) == {alice, bob}


async def test_a_reader_may_take_an_exclusive_flock_until_it_closes(alice, bob, handles):
    reader = await alice.open("f")
    await alice.call(Close(handles[0]))
    with refused(errno.EBADF):
        await alice.call(SetLock(reader.handle, lock(EXCLUSIVE)))
    await alice.call(SetLock(reader.handle, lock(EXCLUSIVE, flock=True)))
    assert await bob.call(FindConflict(handles[1], lock(SHARED, flock=True)))
    await alice.close(reader)
    assert not await bob.call(FindConflict(handles[1], lock(SHARED, flock=True)))


def test_a_request_looks_only_at_the_locks_near_it(monkeypatch):
    table, looks, excludes = FileLocks(), [], SessionLock.excludes
    monkeypatch.setattr(SessionLock, "excludes", lambda *pair: looks.append(1) or excludes(*pair))
    for number in range(2000):
        claim = SessionLock(
            b"a", lock((SHARED, EXCLUSIVE)[number % 2], 9 * number, 9 * number + 8, number)
        )
        assert not any(table.conflicts(claim))
        table.change(*table.change_for(claim))
    assert table.count == 2000 and len(looks) <= 2000


async def test_a_lock_writes_as_little_among_many_as_alone(master, alice, handles):
    written = []
    master.term.store.on_commit = lambda _, log: written.append(len(pack(log)))
    for number in range(200):
        await alice.call(SetLock(handles[0], lock(EXCLUSIVE, 2 * number, 2 * number + 1)))
    assert master.count("locks") == 200 and max(written[100:]) < 2 * written[1]
    await alice.call(SetLock(handles[0], lock(NONE)))
    assert master.count("locks") == 0


async def test_a_release_serves_every_waiter_that_it_frees(alice, bob, handles):
    async def take(kind, start, owner):
        await bob.call(SetLock(handles[1], lock(kind, start, start + 1, owner), wait=60))
        served.append(owner)

    served = []
    await alice.call(SetLock(handles[0], lock(EXCLUSIVE)))
    async with trio.open_nursery() as nursery:
        for owner, wish in enumerate([(EXCLUSIVE, 0), (EXCLUSIVE, 0), (SHARED, 1), (SHARED, 1)]):
            nursery.start_soon(take, *wish, owner)
            await trio.sleep(1)
        await alice.call(SetLock(handles[0], lock(NONE)))
        await trio.sleep(1)
        assert sorted(served) == [0, 2, 3]
        await bob.call(SetLock(handles[1], lock(NONE, owner=0)))


@on_both_stores
async def test_the_locks_of_the_first_schema_still_hold(database):
    claims = [SessionLock(b"earlier", lock(EXCLUSIVE, start, start + 1)) for start in (1, 3)]
    first = {part: text.split("-- version 2")[0] for part, text in installed_schemas().items()}
    with contextlib.closing(open_database(database)) as old:
        migrate(old, first)
        old.execute("BEGIN")
        old.execute("INSERT INTO sessions VALUES (?, 'admin host 0', 0)", (b"earlier",))
        old.execute("INSERT INTO locks VALUES (5, ?)", (pack(claims),))  # the first file
        old.commit()
    async with open_master(database) as master:
        visitor = await master.visit()
        handle = (await visitor.create("f")).handle
        for _, held in claims:
            found = await visitor.call(FindConflict(handle, lock(SHARED, held.start, held.end)))
            assert (found.start, found.end) == (held.start, held.end)
        assert master.count("locks") == 2
