"""The change log of a client in this process, against a real master."""

import contextlib
import errno
import fcntl
import functools
import math
import os
import socket

import pytest
import trio
import trio.testing
from msgspec.structs import replace

from sectorfs.base.config import ClientConfig
from sectorfs.base.tasks import open_background
from sectorfs.client.changes import open_files as logged_open_files
from sectorfs.client.changes.tree import LoggedTree
from sectorfs.client.files.files import open_files
from sectorfs.client.paths import local_caller
from sectorfs.dataplane import link
from sectorfs.errors import SectorError
from sectorfs.protocol.cluster import ListSlaves
from sectorfs.protocol.files import LOCK_END, Create, Lock, LockKind, Open
from sectorfs.protocol.namespace import DURABILITY_XATTR, MakeNode, SetXattr
from sectorfs.wire.channel import BulkChannel

ME = local_caller()


@pytest.fixture
async def files(cluster):
    async with open_files(ClientConfig.load(cluster.client_config)) as opened:
        yield opened


async def test_the_log_opens_no_more_files_than_the_master_has_handles_for(
    files, folder, monkeypatch
):
    monkeypatch.setattr(logged_open_files, "MOST_OPEN", 3)
    async with open_background() as nursery:
        tree = LoggedTree(files, nursery)
        top = (await files.client.call(MakeNode(ME, folder.stat().st_ino, b"top", 0o40755))).ino
        await files.client.call(SetXattr(ME, top, DURABILITY_XATTR, b"fsync"))
        closed = await tree.create(Create(ME, top, b"closed", 0o644))
        await closed.close()
        held = [await tree.create(Create(ME, top, name, 0o644)) for name in (b"a", b"b", b"c")]
        assert not files.client.session.handles
        assert await tree.open(Open(ME, closed.ino)) is None

        # An ordinary open must not take a handle that the log's files are going to need.
        held.append(await files.open(Open(ME, closed.ino)))
        assert len(files.client.session.handles) == 4
        assert await tree.create(Create(ME, top, b"d", 0o644)) is None
        for file in held:
            await file.close()
        await tree.close()
    assert sorted(os.listdir(folder / "top")) == ["a", "b", "c", "closed"]


async def test_a_folders_unsent_changes_still_show_after_its_lease_is_given_up(files, folder):
    async with open_background() as nursery:
        tree = LoggedTree(files, nursery)
        at_master = await files.client.call(MakeNode(ME, folder.stat().st_ino, b"top", 0o40755))
        await files.client.call(SetXattr(ME, at_master.ino, DURABILITY_XATTR, b"fsync"))
        await tree.make_node(MakeNode(ME, at_master.ino, b"inner", 0o40755))
        tree._leases.end_all()
        assert tree.attr(at_master.ino) is None
        assert tree.current(at_master).nlink == 3
        await tree.close()
        assert tree.current(at_master) == at_master


async def test_a_closed_files_lock_is_released_though_the_log_outlasts_the_deadline(files, folder):
    (path := folder / "locked").touch()
    file = await files.open(Open(ME, path.stat().st_ino, write=True))
    await file.lock(Lock(LockKind.EXCLUSIVE, 1, 0, LOCK_END, 1, True))
    async with open_background() as nursery:
        tree, may_send = LoggedTree(files, nursery), trio.Event()
        top = (await files.client.call(MakeNode(ME, folder.stat().st_ino, b"top", 0o40755))).ino
        await files.client.call(SetXattr(ME, top, DURABILITY_XATTR, b"fsync"))
        tree._log._wait_for_turn = lambda batch: may_send.wait()
        await tree.make_node(MakeNode(ME, top, b"unsent", 0o40755))
        usual = files.client.config
        files.client.config = replace(usual, deadline=0.05)
        nursery.start_soon(functools.partial(file.close, patient=True))
        for _ in range(2):  # so the close has waited for longer than the deadline
            with pytest.raises(SectorError, match="still unsent"):
                await files.commit_all()
        assert not file.closed.is_set()
        files.client.config = usual
        may_send.set()
        await file.closed.wait()
        await tree.close()
    with path.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


async def test_an_open_that_waits_while_the_log_is_lost_does_not_build_on_it(files, folder):
    async def open_to_append():
        with pytest.raises(SectorError, match="unsent changes were lost"):
            await files.open(Open(ME, file.ino, write=True))

    async with open_background() as nursery:
        tree = LoggedTree(files, nursery)
        top = (await files.client.call(MakeNode(ME, folder.stat().st_ino, b"top", 0o40755))).ino
        await files.client.call(SetXattr(ME, top, DURABILITY_XATTR, b"fsync"))
        file = await tree.create(Create(ME, top, b"log", 0o644))
        await tree.sync(top)
        tree._log._wait_for_turn = lambda batch: trio.sleep_forever()
        await file.write(0, b"first")
        await file.close()
        async with trio.open_nursery() as opening:
            opening.start_soon(open_to_append)
            await trio.testing.wait_all_tasks_blocked()
            del tree._log._wait_for_turn
            tree._log.lose(SectorError(errno.EIO, "no slave takes it"))
        await tree.close()


@pytest.mark.parametrize(("dead_slaves", "size"), [(2, 100), (3, 500_000)])
async def test_dead_connections_to_live_slaves_do_not_stall_the_log(
    files, folder, monkeypatch, dead_slaves, size
):
    monkeypatch.setattr(link, "STALL_SECONDS", math.inf)  # so only a second upload can get through
    links, content = files.client.extents.links, os.urandom(size)
    with contextlib.ExitStack() as far_ends:
        for slave in (await files.client.call(ListSlaves()))[:dead_slaves]:
            for _ in range(link.CHANNELS_PER_SLAVE):
                near, far = socket.socketpair()
                far_ends.enter_context(far)
                links.keep_idle(links.to(slave.info), BulkChannel(near, "a dead connection"))
        async with open_background() as nursery:
            tree = LoggedTree(files, nursery)
            top = (await files.client.call(MakeNode(ME, folder.stat().st_ino, b"top", 0o40755))).ino
            await files.client.call(SetXattr(ME, top, DURABILITY_XATTR, b"fsync"))
            file = await tree.create(Create(ME, top, b"file", 0o644))
            await file.write(0, content)
            assert file.writes_back
            await file.close()
            await tree.make_node(MakeNode(ME, top, b"later", 0o40755))
            await tree.sync(top)
            await tree.close()
    assert (folder / "top/file").read_bytes() == content
    assert (folder / "top/later").is_dir()
