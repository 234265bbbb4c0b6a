"""Listing clients, showing what they hold, and evicting them."""

import contextlib
import errno

import pytest
import trio

from sectorfs.master.meta.store.schema import installed_schemas, migrate
from sectorfs.protocol.bulk import BULK_HANDLES, OpenMany
from sectorfs.protocol.changes import ApplyBatch, LeaseFolders, LoggedSetAttr
from sectorfs.protocol.client_texts import describe_client
from sectorfs.protocol.clients import (
    HOLDERS_XATTR,
    ClientState,
    DescribeClient,
    EvictClient,
    ListClients,
)
from sectorfs.protocol.files import LOCK_END, Lock, LockKind, SetLock
from sectorfs.protocol.namespace import DURABILITY_XATTR, GetXattr
from sectorfs.protocol.sessions import CACHE_SECONDS, ClientProcess, OpenSession, client_id
from sectorfs.wire.identity import Role
from tests.support.master import (
    ALICE,
    BOB,
    ROOT,
    SESSION_TIMEOUT,
    on_both_stores,
    open_database,
    open_master,
    refused,
)

FLOCK = Lock(LockKind.EXCLUSIVE, 1, 0, LOCK_END, 42, True)


def id_of(visitor):
    return client_id(visitor.session)


async def holders(visitor, path):
    value = await visitor.ask(GetXattr, (await visitor.stat(path)).ino, HOLDERS_XATTR)
    return value.decode().splitlines()


async def text_of(reader, visitor):
    return describe_client(await reader.ask(DescribeClient, id_of(visitor)))


async def paths_shown(reader, visitor):
    details = await reader.ask(DescribeClient, id_of(visitor))
    return {each.path for each in (*details.locks, *details.leases, *details.files)}


async def start_session(master, role, process, mount_point=b""):
    connection = master.dial(role, "host")
    opening = OpenSession(mount_point=mount_point, process=process)
    return connection, client_id((await connection.call(opening)).session)


async def test_a_client_shows_its_locks_leases_and_open_files(root, alice, bob):
    opened = await alice.create("f", read=True)
    await alice.call(SetLock(opened.handle, Lock(LockKind.SHARED, 1, 10, 20, 7, False)))
    await bob.open("f")
    text = await text_of(root, alice)
    assert "lock: shared fcntl lock of bytes 10-19, pid 7: /f\n" in text
    assert "lease: file: /f\n" in text
    assert "open: writing, uid 1001: /f\n" in text
    assert [line.split()[0] for line in await holders(root, "f")] == [id_of(alice), id_of(bob)]
    await alice.close(opened)
    assert [line.split()[0] for line in await holders(root, "f")] == [id_of(bob)]
    with refused(errno.ENODATA):
        await holders(root, "/")
    with refused(errno.ENOENT, "no client has the ID"):
        await root.ask(DescribeClient, "nonsense")


async def test_a_silent_clients_bulk_handles_are_marked_as_doubtful(root, alice):
    await alice.ask(OpenMany, [(await root.write("f")).ino], BULK_HANDLES.start)
    [line] = await holders(root, "f")
    assert line.endswith("(not answering): open for reading or prefetch, uid 1001")


async def test_a_user_sees_only_the_paths_that_find_would_show(master, root, alice, bob):
    for folder, mode in (("closed", 0o700), ("unlisted", 0o711), ("public", 0o755)):
        await alice.mkdir(folder, mode)
        await alice.mkdir(f"{folder}/sub")
        await alice.call(SetLock((await alice.create(f"{folder}/sub/f")).handle, FLOCK))
    await alice.create("public/private", 0o600)
    await alice.create("public/removed")
    await alice.remove("public/removed")
    await alice.ask(LeaseFolders, (await alice.stat("closed/sub")).ino, 100, True)
    assert await paths_shown(bob, alice) == {b"/public/sub/f"}
    assert "not_shown: 11\n" in await text_of(bob, alice)
    everything = await paths_shown(root, alice)
    assert len(everything) == 6 and {b"/closed/sub", b"/unlisted/sub/f"} < everything
    assert await paths_shown(alice, alice) == everything
    for outsider in (await master.visit(BOB, Role.ADMIN), await master.visit(ROOT, Role.HOST)):
        assert await paths_shown(outsider, alice) == {b"/public/sub/f"}
    await alice.link("closed/sub/f", "public/link")
    assert await paths_shown(bob, alice) == {b"/public/sub/f", b"/public/link"}
    with refused(errno.EACCES):
        await holders(bob, "public/private")


async def test_files_in_snapshots_have_paths_and_obey_their_folders(root, alice, bob):
    for folder, mode in (("closed", 0o700), ("public", 0o755)):
        await alice.mkdir(folder, mode)
        await alice.write(f"{folder}/f")
        await alice.mkdir(f"{folder}/.snapshots/s")
        await alice.open(f"{folder}/.snapshots/s/f")
    assert await paths_shown(bob, alice) == {b"/public/.snapshots/s/f"}
    assert b"/closed/.snapshots/s/f" in await paths_shown(alice, alice)


async def test_names_cannot_fake_a_line_and_a_mount_point_is_private(master, root, alice, bob):
    await alice.create("a\nlock: b")
    assert "open: writing, uid 1001: '/a\\nlock: b'\n" in await text_of(root, alice)
    process = ClientProcess("node\nstate: x" + "y" * 999, "alice", ALICE.uid)
    _, id = await start_session(master, Role.HOST, process, b"/home/alice/secret")
    for reader, is_shown in ((root, True), (alice, True), (bob, False)):
        text = describe_client(await reader.ask(DescribeClient, id))
        assert ("secret" in text) is is_shown
        assert text.count("\nstate:") == 1 and len(text) < 500


async def test_only_whoever_holds_the_admins_credentials_may_evict(master, root, alice, bob):
    for caller, role in ((BOB, Role.HOST), (ROOT, Role.HOST), (BOB, Role.ADMIN)):
        with refused(errno.EPERM, "only an admin"):
            await (await master.visit(caller, role)).ask(EvictClient, id_of(alice))
    await alice.stat("/")
    connection, _ = await start_session(master, Role.ADMIN, ClientProcess(uid=BOB.uid))
    await connection.call(EvictClient(BOB, id_of(alice)))
    assert id_of(alice) not in [client.id for client in await bob.ask(ListClients)]


@on_both_stores
async def test_eviction_frees_locks_and_leases_at_once_and_for_good(master, root, alice, caplog):
    opened = await alice.create("f")
    await alice.call(SetLock(opened.handle, FLOCK))
    folder = (await alice.mkdir("d")).ino
    await alice.set_xattr("d", DURABILITY_XATTR, b"fsync")
    assert (await alice.ask(LeaseFolders, folder, 100, True)).write_back
    mine, began = await root.open("f", write=True), trio.current_time()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(root.call, SetLock(mine.handle, FLOCK, 60))
        nursery.start_soon(root.names, "d")
        await trio.sleep(0.1)
        assert len(nursery.child_tasks) == 2
        assert "lease: folder: /d\n" in await text_of(root, alice)
        for _ in ("once", "as a retry"):
            await root.ask(EvictClient, id_of(alice))
    await root.commit(mine)
    assert trio.current_time() - began < 0.2
    assert caplog.text.count(f"evicted the client {id_of(alice)}") == 1
    assert "with 1 lock and 2 leases" in caplog.text
    for late in (SetLock(opened.handle, FLOCK), ApplyBatch([LoggedSetAttr(1, folder, 0)], [])):
        with refused(errno.EHOSTUNREACH):
            await alice.call(late)
    await master.restart()
    with refused(errno.ESHUTDOWN, "an admin has evicted this client"):
        await alice.connect([opened.handle])


async def test_a_change_waits_until_an_evicted_clients_cache_has_expired(master, root):
    await root.write("f")
    mount = await master.visit(ALICE, Role.HOST, caches=True)
    await mount.stat("f")
    cached = trio.current_time()
    await root.ask(EvictClient, id_of(mount))
    await root.change("f", mode=0o600)
    assert trio.current_time() == pytest.approx(cached + CACHE_SECONDS)


@on_both_stores
async def test_a_dead_client_is_known_and_can_be_evicted_after_a_restart(master, root, alice, bob):
    process = ClientProcess("node7", "root", 0, "mount", 99, "1.2")
    _, dead = await start_session(master, Role.HOST, process, b"/sector")
    await alice.call(SetLock((await alice.create("f")).handle, FLOCK))
    read = await bob.open("f")
    before = await root.ask(ListClients)
    await master.restart()
    await root.connect()

    async def come_back():
        await trio.sleep(1)
        await bob.connect([read.handle])

    master.nursery.start_soon(come_back)
    locker, reader = await holders(root, "f")
    assert locker == f"{id_of(alice)} 127.0.0.1 (away): exclusive flock, pid 42"
    assert reader.startswith(id_of(bob))
    after = await root.ask(ListClients)
    assert [(c.id, c.process, c.started) for c in after] == [
        (c.id, c.process, c.started) for c in before
    ]
    [client] = [each for each in after if each.id == dead]
    assert (client.state, client.mount_point) == (ClientState.AWAY, b"/sector")
    assert 0 < client.seconds_left < SESSION_TIMEOUT
    await root.ask(EvictClient, id_of(alice))
    await bob.call(SetLock(read.handle, FLOCK))


@on_both_stores
async def test_a_session_of_the_first_schema_is_listed(database):
    first = {part: text.split("-- version 2")[0] for part, text in installed_schemas().items()}
    with contextlib.closing(open_database(database)) as old:
        migrate(old, first)
        old.execute("BEGIN")
        old.execute("INSERT INTO sessions VALUES (?, 'host node1 0', 1)", (b"earlier",))
        old.commit()
    async with open_master(database) as master:
        root = await master.visit()
        text = describe_client(await root.ask(DescribeClient, client_id(b"earlier")))
        assert "certificate: host node1\n" in text and "version: unknown\n" in text
        await root.ask(EvictClient, client_id(b"earlier"))
        assert master.count("sessions") == 1
