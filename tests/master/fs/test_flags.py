"""chattr's immutable and append-only flags bind every client, root included."""

import errno
import stat

import pytest

from sectorfs.protocol.changes import LeaseFolders
from sectorfs.protocol.files import Commit, RecallLease, ReleaseLease, TakeLease
from sectorfs.protocol.namespace import APPEND_ONLY, IMMUTABLE, RENAME_EXCHANGE
from tests.support.master import refused
from tests.support.slaves import until

either_flag = pytest.mark.parametrize("flag", [IMMUTABLE, APPEND_ONLY], ids=["i", "a"])


@either_flag
async def test_a_protected_file_keeps_its_name_content_and_attributes(master, root, flag):
    before = await root.write("f")
    await root.write("other")
    await root.change("f", flags=flag)
    await master.restart()
    await root.connect()
    replacement = await root.file(*await root.place("f"), replace=True)
    for change in (
        lambda: root.remove("f"),
        lambda: root.rename("f", "g"),
        lambda: root.rename("other", "f"),
        lambda: root.rename("other", "f", RENAME_EXCHANGE),
        lambda: root.call(replacement),
        lambda: root.link("f", "g"),
        lambda: root.open("f", write=True),
        lambda: root.open("f", write=True, append=True, truncate=True),
        lambda: root.create("f"),
        lambda: root.change("f", size=0),
        lambda: root.change("f", mode=0o600),
        lambda: root.change("f", uid=5),
        lambda: root.change("f", mtime=5),
        lambda: root.change("f", acl=b""),
        lambda: root.set_xattr("f", b"user.a", b"1"),
        lambda: root.set_xattr("f", b"user.sector.replication", b"1"),
    ):
        with refused(errno.EPERM, match="chattr -"):
            await change()
    assert (await root.open("f")).attr.version == before.version
    await root.change("f", flags=0)
    await root.remove("f")


async def test_an_append_only_file_only_grows_even_through_an_earlier_handle(root):
    await root.write("f")
    earlier = await root.open("f", write=True)
    await root.change("f", flags=APPEND_ONLY)
    assert (await root.commit(await root.open("f", write=True, append=True), 10)).size == 20
    assert (await root.change("f", mtime=5, times_are_now=True)).mtime > 5
    lease = await root.call(TakeLease(earlier.handle))
    with refused(errno.EPERM):
        await root.commit(earlier, 19, lease=lease)
    with refused(errno.EPERM):
        await root.call(Commit(earlier.handle, lease.fence, [], [], 0, 1, [(0, 5)]))
    await root.change("f", flags=IMMUTABLE)
    for change in (
        lambda: root.commit(earlier, 20, lease=lease),
        lambda: root.call(TakeLease(earlier.handle)),
        lambda: root.open("f", write=True, append=True),
        lambda: root.change("f", times_are_now=True),
    ):
        with refused(errno.EPERM):
            await change()


@either_flag
async def test_a_protected_folder_keeps_its_names(root, flag):
    await root.mkdir("d")
    await root.write("d/f")
    await root.change("d", flags=flag)
    await root.write("d/f")
    await root.mkdir("d/.snapshots/s")
    for change in (root.remove("d/f"), root.rename("d/f", "d/g"), root.rename("d", "e")):
        with refused(errno.EPERM):
            await change
    if flag == APPEND_ONLY:
        await root.write("d/new")
    else:
        for change in (root.write("d/new"), root.mkdir("d/new"), root.create("d/", unnamed=True)):
            with refused(errno.EPERM):
                await change


async def test_only_root_changes_the_flags_and_only_where_they_can_hold(root, alice):
    await alice.write("f")
    await alice.change("f", flags=0)
    with refused(errno.EPERM, match="only root"):
        await alice.change("f", flags=IMMUTABLE)
    await root.change("f", flags=APPEND_ONLY)
    with refused(errno.EPERM, match="only root"):
        await alice.change("f", flags=0)
    await root.make("pipe", stat.S_IFIFO)
    for path, flags in (("f", 0x40), ("pipe", IMMUTABLE)):
        with refused(errno.EOPNOTSUPP):
            await root.change(path, flags=flags)
    await root.write("gone")
    await root.remove("gone")
    await root.write(".jobs/.kept")
    (day,) = await root.names(".trash")
    for path in (f".trash/{day}/gone", ".trash", ".jobs", ".jobs/.kept"):
        with refused(errno.EPERM):
            await root.change(path, flags=IMMUTABLE)


async def test_writes_that_were_buffered_are_committed_before_a_flag_is_set(master, root, alice):
    opened = await alice.create("f")
    master.nursery.start_soon(lambda: root.change("f", flags=IMMUTABLE))
    await until(lambda: any(isinstance(each, RecallLease) for each in alice.told))
    await alice.commit(opened, lease=opened.lease)
    await alice.call(ReleaseLease(opened.attr.ino, opened.lease.fence))
    await until(lambda: master.term.tree.get(opened.attr.ino).flags)
    assert (await alice.stat("f")).size == 10


@pytest.mark.parametrize("path", ["d", "d/f"])
async def test_no_folder_is_leased_while_its_holder_would_miss_a_flag(root, alice, path):
    folder = await alice.mkdir("d")
    await alice.write("d/f")
    await root.change(path, flags=APPEND_ONLY)
    assert not (await alice.ask(LeaseFolders, folder.ino, 100, True)).folders
    await root.change(path, flags=0)
    assert (await alice.ask(LeaseFolders, folder.ino, 100, True)).folders
