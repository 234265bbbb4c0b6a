import errno
import math
import stat
from contextlib import asynccontextmanager, suppress
from unittest import mock

import pytest
import trio
from msgspec.structs import replace

from sectorfs.errors import SectorError
from sectorfs.master.sessions import dispatcher
from sectorfs.protocol.files import Close, Create, GetLayout, Open
from sectorfs.protocol.namespace import ROOT_INO, GetAttr, Lookup, MakeNode, Remove, SetAttr
from sectorfs.protocol.security import Account
from sectorfs.protocol.sessions import (
    CACHE_SECONDS,
    Announce,
    Invalidate,
    OpenSession,
    Reassert,
    WatchServices,
)
from sectorfs.wire.identity import Role
from tests.support.master import ALICE, SESSION_TIMEOUT, on_both_stores, refused


@on_both_stores
async def test_a_mutation_applies_once_through_races_and_restarts(master, alice):
    async def send():
        replies.append(await alice.call(request))

    replies = []
    request = alice.numbered(MakeNode(ALICE, ROOT_INO, b"d", stat.S_IFDIR))
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(send)
    await master.restart()
    await alice.connect()
    await send()
    assert replies == [await alice.stat("d")] * 4


async def test_two_copies_that_both_wait_for_a_lease_apply_once(alice, bob):
    opened = await alice.create("f", 0o666)
    request = bob.numbered(SetAttr(bob.caller, opened.attr.ino, size=5))
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(bob.call, request)
    assert (await bob.stat("f")).version == opened.attr.version + 1


async def test_a_create_whose_reply_was_lost_still_gives_a_working_handle(master, alice):
    request = alice.numbered(Create(ALICE, ROOT_INO, b"f", 0o644, exclusive=True))
    await alice.call(request)
    await master.restart()
    await alice.connect(handles=[])
    opened = await alice.call(request)
    assert (await alice.commit(opened, lease=opened.lease)).size == 10


async def test_settled_replies_are_forgotten_and_late_copies_refused(master, alice):
    others = master.count("replies")
    for number in range(1, 20):
        request = MakeNode(ALICE, ROOT_INO, b"%d" % number, 0, serial=number, settled=number)
        await alice.call(request)
    assert master.count("replies") == others + 1
    with refused(errno.EALREADY):
        await alice.call(replace(request, name=b"late", serial=5, settled=5))


@asynccontextmanager
async def stalled_disk(master):
    async def wait_for_the_disk():
        await working.wait()
        await synced()

    working, synced = trio.Event(), master.term.store.synced
    stalled = {"synced": wait_for_the_disk, "_commit_is_quick": lambda *_: False}
    with mock.patch.multiple(master.term.store, **stalled):
        await trio.sleep(0.01)
        yield
    working.set()


async def test_no_answer_tells_of_what_is_not_yet_durable(master, alice, bob):
    async def look():
        await trio.sleep(0.1)
        with refused(errno.EEXIST):
            await bob.ask(MakeNode, ROOT_INO, b"d", 0)
        answered.append(trio.current_time())

    async def ask(user, *request):
        await user.ask(*request)
        answered.append(trio.current_time())

    answered = []
    async with trio.open_nursery() as nursery, stalled_disk(master):
        nursery.start_soon(ask, alice, MakeNode, ROOT_INO, b"d", 0)
        nursery.start_soon(look)
        await trio.sleep(1)
        nursery.start_soon(ask, bob, Lookup, ROOT_INO, b"d")
        await trio.sleep(1)
        assert answered == []
    assert len(answered) == 3


async def test_a_lookup_waits_only_for_the_changes_that_it_could_show(master, alice, bob):
    async def look(path):
        with suppress(SectorError):
            await bob.stat(path)
        answered.add(path)

    for path in ("/quiet", "/quiet/same", "/quiet/changed", "/busy", "/busy/gone"):
        await alice.mkdir(path)
    answered, changed, gone = (
        set(),
        await alice.stat("/quiet/changed"),
        await alice.place("/busy/gone"),
    )
    async with trio.open_nursery() as nursery, stalled_disk(master):
        nursery.start_soon(alice.call, SetAttr(ALICE, changed.ino, mode=0o700))
        nursery.start_soon(alice.ask, Remove, *gone, True)
        await trio.sleep(0.1)
        for path in ("/quiet/same", "/quiet/none", "/quiet/changed", "/busy/gone"):
            nursery.start_soon(look, path)
        await trio.sleep(1)
        assert answered == {"/quiet/same", "/quiet/none"}
    assert len(answered) == 4


@pytest.mark.parametrize(("long_seconds", "most_ahead"), [(math.inf, 200), (-1, 20)])
async def test_a_request_overtakes_the_backlog_of_another_session(
    master, alice, bob, monkeypatch, long_seconds, most_ahead
):
    monkeypatch.setattr(dispatcher, "LONG_HANDLER_SECONDS", long_seconds)
    before = master.term.tree.count
    async with trio.open_nursery() as nursery:
        for number in range(300):
            nursery.start_soon(alice.ask, MakeNode, ROOT_INO, b"%d" % number, 0)
        while master.term.tree.count == before:
            await trio.lowlevel.checkpoint()
        assert len(await bob.names("/")) < most_ahead


async def test_a_session_resumes_only_in_time_and_for_its_own_host(master, alice):
    with refused(errno.ENOLINK):
        await master.dial(Role.HOST, "other").call(OpenSession(alice.session))
    alice.connection.close()
    await trio.sleep(SESSION_TIMEOUT - 1)
    await alice.connect()
    alice.connection.close()
    await trio.sleep(SESSION_TIMEOUT + 1)
    with refused(errno.ENOLINK):
        await alice.connect()


async def test_a_handle_is_good_only_as_signed_and_until_closed(alice, bob):
    await alice.write("f")
    handle = (await alice.open("f")).handle
    for user, forged in ((alice, replace(handle, writable=True)), (bob, handle)):
        with refused(errno.EACCES):
            await user.call(Reassert([forged]))
        with refused(errno.EBADF):
            await user.call(GetLayout(forged))
    await alice.call(Close(handle))
    with refused(errno.EBADF):
        await alice.call(GetLayout(handle))


async def test_removing_an_account_ends_its_session_and_frees_its_lease(master, root):
    master.set_policy(accounts=[Account("ana", 3000, 3000)])
    ana = await master.visit(role=Role.ACCOUNT, name="ana")
    assert (await ana.create("f")).attr.uid == 3000
    master.set_policy(accounts=[])
    await ana.connection.closed.wait()
    assert master.count("leases") == 0


async def test_an_spe_host_is_listed_while_connected_and_has_no_rights(master, root):
    spe = await master.visit(role=Role.SPE, name="spe-1")
    await spe.call(Announce(7503, "slave-1"))
    with refused(errno.EACCES):
        await spe.ask(GetAttr, ROOT_INO)
    with refused(errno.EACCES):
        await root.call(Announce(7503, "slave-1"))
    listed = await root.call(WatchServices())
    assert [(host.name, host.port) for host in listed.spe_hosts] == [("spe-1", 7503)]
    spe.connection.close()
    assert (await root.call(WatchServices(listed.version))).spe_hosts == []


async def seconds_for(work):
    began = trio.current_time()
    await work
    return trio.current_time() - began


@pytest.mark.parametrize(("answer_after", "waited"), [(0.25, 0.25), (3600, CACHE_SECONDS)])
async def test_a_change_waits_for_a_cache_to_be_told_or_to_run_out(
    master, alice, answer_after, waited
):
    mount = await master.visit(caches=True)
    mount.answer_after = answer_after
    with refused(errno.ENOENT):
        await mount.ask(Lookup, ROOT_INO, b"d")
    assert await seconds_for(alice.mkdir("d")) == pytest.approx(waited)
    assert mount.told == [Invalidate([ROOT_INO], [(ROOT_INO, b"d")])]


async def test_interest_runs_out_except_in_open_files(master, alice):
    mount = await master.visit(caches=True)
    await alice.write("seen")
    held = await alice.write("held")
    assert await mount.names("/") == [".jobs", "held", "seen"]
    await mount.open("held")
    await mount.change("held", mode=0o600)
    await trio.sleep(CACHE_SECONDS)
    await alice.remove("seen")
    await alice.change("held", size=0)
    assert mount.told == [Invalidate([held.ino])]


async def test_a_file_that_was_just_looked_up_opens_though_it_was_replaced(master, alice):
    mount = await master.visit(caches=True)
    await alice.write("f")
    await alice.write("new")
    old = await mount.ask(Lookup, ROOT_INO, b"f")
    await alice.rename("new", "f")
    assert len((await mount.ask(Open, old.ino)).layout.slices) == 1


async def test_a_new_master_lets_what_the_old_one_said_run_out(master, alice):
    mount = await master.visit(caches=True)
    await alice.write("f")
    opened = await mount.open("f")
    await master.restart()
    await alice.connect()
    assert await seconds_for(alice.change("f", size=0)) == pytest.approx(CACHE_SECONDS)
    await mount.connect([opened.handle])
    await trio.sleep(0.1)
    assert mount.told == [Invalidate([opened.attr.ino])]


async def test_changes_that_come_one_at_a_time_take_no_task(master, alice, monkeypatch):
    await alice.mkdir("/first")
    store = master.term.store
    monkeypatch.setattr(store, "synced", mock.Mock(side_effect=store.synced))
    for number in range(100, 110):
        before = store.committed
        request = MakeNode(ALICE, ROOT_INO, b"%d" % number, 0, serial=number, settled=number)
        await alice.call(request)
        assert (store.committed, store.uncommitted) == (before + 1, 0)
    assert not store.synced.called


async def test_a_slow_disk_is_synced_in_place_only_while_others_are_idle(
    master, alice, bob, monkeypatch
):
    async def takes_a_task(number):
        store._sync_seconds = 2.0
        store.synced.reset_mock()
        request = MakeNode(ALICE, ROOT_INO, b"%d" % number, 0, serial=number, settled=number)
        await alice.call(request)
        return store.synced.called

    await alice.mkdir("/first")
    store = master.term.store
    with monkeypatch.context() as patch:
        patch.setattr("sectorfs.master.meta.store.store.QUICK_SYNC_SECONDS", 1.0)
        patch.setattr(store, "synced", mock.AsyncMock(side_effect=store.commit))
        await trio.sleep(1)
        assert not await takes_a_task(100)
        await bob.stat("/first")
        assert await takes_a_task(101)


async def test_changes_that_come_together_share_a_commit(master, alice, monkeypatch):
    # On a busy machine any handler may seem long, and the next requests would then give way.
    monkeypatch.setattr("sectorfs.master.sessions.dispatcher.LONG_HANDLER_SECONDS", 60)
    await alice.mkdir("/first")
    before = master.term.store.committed
    async with trio.open_nursery() as nursery:
        for number in range(8):
            nursery.start_soon(alice.ask, MakeNode, ROOT_INO, b"%d" % number, 0)
    assert master.term.store.committed - before <= 2
