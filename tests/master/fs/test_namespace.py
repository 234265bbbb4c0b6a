import errno
import os
import stat

import pytest

from sectorfs.protocol.files import GetLayout, GetLayouts, Open
from sectorfs.protocol.namespace import (
    ROOT_INO,
    WORK_INO,
    GetAttr,
    GetXattr,
    ListFolder,
    ListXattrs,
    Lookup,
    MakeNode,
    Resolve,
    SetAttr,
    SetXattr,
)
from sectorfs.protocol.security import Account
from sectorfs.wire.identity import Role
from tests.support.master import ALICE, BOB, ROOT, on_both_stores, open_master, refused


async def test_the_root_folder_belongs_to_its_configured_owner(database, autojump_clock):
    async with open_master(database, root_owner="1001:2000") as master:
        attr = await (await master.visit()).stat("/")
    assert (attr.uid, attr.gid, attr.mode, attr.nlink) == (1001, 2000, stat.S_IFDIR | 0o755, 3)


async def test_times_follow_the_changes_that_posix_names(alice):
    async def moved_by(change):
        before = [await alice.ask(GetAttr, ino) for ino in inos]
        await change
        after = [await alice.ask(GetAttr, ino) for ino in inos]
        return [
            "m" * (new.mtime > old.mtime) + "c" * (new.ctime > old.ctime)
            for old, new in zip(before, after, strict=True)
        ]

    inos = [(await made).ino for made in (alice.mkdir("a"), alice.mkdir("b"), alice.write("a/f"))]
    assert await moved_by(alice.link("a/f", "b/g")) == ["", "mc", "c"]
    assert await moved_by(alice.rename("a/f", "b/g")) == ["", "", ""]
    assert await moved_by(alice.rename("a/f", "b/f")) == ["mc", "mc", "c"]
    assert await moved_by(alice.remove("b/g")) == ["", "mc", "c"]
    assert await moved_by(alice.change("b/f", mode=0o600)) == ["", "", "c"]
    assert await moved_by(alice.change("b/f", size=1)) == ["", "", "mc"]
    assert await moved_by(alice.set_xattr("b/f", b"user.a", b"")) == ["", "", "c"]
    assert (await alice.change("b/f", mtime=(1 << 64) - 1)).mtime == (1 << 63) - 1


@on_both_stores
async def test_a_listing_shows_each_lasting_entry_once_whatever_happens_meanwhile(alice):
    folder = await alice.mkdir("d")
    names = [b"\xff\n%d" % number for number in range(9)]
    for name in names:
        await alice.ask(MakeNode, folder.ino, name, 0o644)
    seen, after, more = [], 0, True
    while more:
        listing = await alice.ask(ListFolder, folder.ino, after, 2)
        seen += [entry.name for entry in listing.entries]
        after, more = listing.entries[-1].cookie, listing.more
        await alice.mkdir(f"d/new-{after}")
    assert sorted(seen) == names


@pytest.mark.parametrize(
    ("name", "code"),
    [
        (b"", errno.EINVAL),
        (b"..", errno.EINVAL),
        (b"a/b", errno.EINVAL),
        (b"a\0", errno.EINVAL),
        (b"x" * 256, errno.ENAMETOOLONG),
        (b".replicas", errno.EPERM),
        (b".jobs", errno.EEXIST),
    ],
)
async def test_a_name_that_cannot_be_is_refused(root, name, code):
    with refused(code):
        await root.ask(MakeNode, ROOT_INO, name, 0o644)


async def test_the_spool_stays_and_only_root_makes_devices(root, alice):
    with refused(errno.EBUSY):
        await root.rename(".jobs", "jobs")
    with refused(errno.EBUSY):
        await root.remove(".jobs", folder=True)
    with refused(errno.EPERM):
        await alice.make("null", stat.S_IFCHR | 0o666, rdev=259)
    assert (await root.make("null", stat.S_IFCHR | 0o666, rdev=259)).rdev == 259


async def test_paths_follow_symlinks_but_never_out_of_sector(root, alice, bob):
    await root.mkdir("shared", 0o1777)
    file = await alice.write("shared/f")
    targets = {"near": "shared/../shared/f", "far": "/mnt/s/near", "out": "/etc", "up": "../x"}
    for name, target in {**targets, "loop": "loop", "shared/planted": "f"}.items():
        await alice.symlink(target, name)
    assert await bob.ask(Resolve, b"far", mount_points=(b"/mnt/s/",)) == file
    assert await alice.stat("shared/planted", follow=True) == file
    refusals = {"out": errno.EXDEV, "up": errno.EXDEV, "loop": errno.ELOOP, "near/": errno.ENOTDIR}
    for path, code in {**refusals, "shared/planted": errno.EACCES}.items():
        with refused(code):
            await bob.stat(path, follow=True)


async def test_a_guessed_inode_does_not_get_past_a_closed_folder(master, alice, bob):
    await alice.mkdir("home")
    inner = await alice.mkdir("home/inner", 0o777)
    file = await alice.write("home/inner/f", mode=0o666)
    earlier = await bob.open("home/inner/f")
    await alice.change("home", mode=0o700)
    squashed_mount = await master.visit(ROOT, Role.HOST, caches=True)
    for user in (await master.visit(BOB, Role.HOST), squashed_mount):
        for request in [
            (GetAttr, file.ino),
            (Open, file.ino),
            (GetLayouts, [file.ino]),
            (SetXattr, file.ino, b"user.a", b""),
            (Lookup, inner.ino, b"f"),
            (Resolve, b"f", True, inner.ino),
            (ListFolder, inner.ino),
            (MakeNode, inner.ino, b"g", 0o644),
        ]:
            with refused(errno.EACCES):
                await user.ask(*request)
    assert (await bob.call(GetLayout(earlier.handle))).attr == await bob.ask(GetAttr, file.ino)
    await alice.link("home/inner/f", "public")
    assert (await squashed_mount.ask(GetAttr, file.ino)).nlink == 2


async def test_a_handle_keeps_the_rights_that_it_was_opened_with(alice):
    opened = await alice.create("object", 0o444)
    await alice.commit(opened)
    assert (await alice.ask(SetAttr, opened.attr.ino, opened.handle, size=4)).size == 4
    with refused(errno.EACCES):
        await alice.change("object", size=0)


async def test_only_a_trusted_kernel_runs_what_it_may_not_read(master, alice, bob):
    await alice.write("program", mode=0o711)
    mount = await master.visit(BOB, Role.HOST, caches=True)
    assert (await mount.open("program", execute=True)).handle.readable
    with refused(errno.EACCES):
        await bob.open("program", execute=True)


async def test_an_account_is_kept_to_its_folders(master, root):
    await root.mkdir("mine", 0o777)
    await root.mkdir("other", 0o777)
    file = await root.write("other/f", mode=0o666)
    master.set_policy(accounts=[Account("ana", 3000, 3000, read=(), write=("/mine",))])
    ana = await master.visit(role=Role.ACCOUNT, name="ana")
    await ana.write("mine/f")
    with refused(errno.EACCES):
        await ana.ask(GetAttr, file.ino)
    with refused(errno.EACCES):
        await ana.mkdir("new")


async def test_only_sphered_changes_the_state_of_jobs(master, alice):
    sphered = await master.visit(ALICE, Role.SPHERED)
    state = await sphered.call(await sphered.file(WORK_INO, b"state", scratch=True))
    for request in [(MakeNode, WORK_INO, b"x", 0), (Open, state.ino, True, True)]:
        with refused(errno.EACCES, "only sphered"):
            await alice.ask(*request)
    with refused(errno.EINVAL):
        await alice.call(await alice.file(ROOT_INO, b"f", scratch=True))


@on_both_stores
async def test_xattrs_keep_their_flags_and_limits(alice):
    ino = (await alice.write("f")).ino
    await alice.set_xattr("f", b"user.a", b"\0", os.XATTR_CREATE)
    for name, value, flags, code in [
        (b"user.a", b"", os.XATTR_CREATE, errno.EEXIST),
        (b"user.b", b"", os.XATTR_REPLACE, errno.ENODATA),
        (b"user.b", bytes(65537), 0, errno.E2BIG),
        (b"user." + b"x" * 251, b"", 0, errno.ERANGE),
        (b"system.nfs4_acl", b"", 0, errno.EOPNOTSUPP),
        (b"trusted.a", b"", 0, errno.EPERM),
        (b"user.sector.health", b"lost", 0, errno.EPERM),
    ]:
        with refused(code):
            await alice.set_xattr("f", name, value, flags)
    assert (await alice.ask(GetXattr, ino, b"user.a"), (await alice.stat("f")).has_xattrs) == (
        b"\0",
        True,
    )
    await alice.set_xattr("f", b"user.a", None)
    assert not (await alice.stat("f")).has_xattrs
    with refused(errno.ENOSPC):
        for number in range(17):
            await alice.set_xattr("f", b"user.%d" % number, bytes(65536))
    assert len(await alice.ask(ListXattrs, ino)) == 15


async def test_only_the_owner_sets_replication_and_it_is_inherited_and_unlisted(alice, bob):
    folder = await alice.mkdir("d", 0o777)
    with refused(errno.EPERM):
        await bob.set_xattr("d", b"user.sector.replication", b"1")
    await alice.set_xattr("d", b"user.sector.replication", b"2")
    file = await bob.make("d/f", 0o644)
    assert await bob.ask(GetXattr, file.ino, b"user.sector.replication") == b"2"
    assert await bob.ask(ListXattrs, folder.ino) == []
