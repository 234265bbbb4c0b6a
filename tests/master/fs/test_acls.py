"""ACLs and root's attributes at the master, where no kernel checks first."""

import contextlib
import errno
import os
import random
import stat
import struct
from pathlib import Path

import pytest

from sectorfs.auth.acls import MAX_ACL_ENTRIES
from sectorfs.master.fs.trash.folders import day_name
from sectorfs.protocol import namespace
from sectorfs.protocol.changes import LeaseFolders
from sectorfs.protocol.sessions import Caller
from sectorfs.protocol.trees import ListEntries
from sectorfs.wire.identity import Role
from tests.support.acls import (
    ACCESS,
    CAPABILITY,
    DEFAULT,
    NET_RAW,
    PEOPLE,
    acl,
    acting_as,
    folder_on_ext4,
    random_acl,
)
from tests.support.master import ROOT, on_both_stores, refused
from tests.support.outcomes import local_outcome, remote_outcome
from tests.support.trash import stay_within_a_day

MODES = [0o777, 0o777, 0o2775, 0o1777, 0o6775, 0o750, 0o705, 0o666, 0o640]
CAROL = Caller(1003, 1003)
FOR_CAROL = acl("u::rwx,u:1003:rwx,g::,m::rwx,o::")
NOT_FOR_CAROL = acl("u::rwx,u:1003:,g::rwx,m::rwx,o::rwx")


@pytest.fixture
async def carol(master, root):
    return await master.visit(CAROL, Role.HOST)


async def setfacl(user, path, value, name=ACCESS):
    await user.set_xattr(path, name.encode(), value)


async def xattrs(user, path):
    ino = (await user.stat(path)).ino
    names = await user.ask(namespace.ListXattrs, ino)
    return {name.decode(): await user.ask(namespace.GetXattr, ino, name) for name in names}


async def reads(user, path):
    try:
        await user.close(await user.open(path))
    except OSError as error:
        assert error.errno in (errno.EACCES, errno.ENOENT)
        return False
    return True


def operations(chance, user, path, other, umask):
    """Pairs of what to do to ext4 and to the master."""
    mode, value = chance.choice(MODES), random_acl(chance)
    name, gid = chance.choice([ACCESS, ACCESS, DEFAULT]), chance.choice([1001, 2000, 2001])
    flags = chance.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR])
    plain = mode & 0o1777  # kernels differ on a new setgid file that the umask makes unrunnable

    async def create():
        await user.close(await user.create(path, plain, exclusive=True, umask=umask))

    async def open_file():
        await user.close(await user.open(path, read=flags != os.O_WRONLY, write=bool(flags)))

    yield lambda: os.close(os.open(path, os.O_CREAT | os.O_EXCL, plain)), create
    yield lambda: os.mkdir(path, mode), lambda: user.make(path, stat.S_IFDIR | mode, umask=umask)
    yield lambda: os.mkfifo(path, plain), lambda: user.make(path, stat.S_IFIFO | plain, umask=umask)
    yield from [
        (lambda: os.setxattr(path, name, value), lambda: setfacl(user, path, value, name))
    ] * 4
    yield lambda: os.removexattr(path, name), lambda: setfacl(user, path, None, name)
    yield lambda: os.chmod(path, mode), lambda: user.change(path, mode=mode)
    yield lambda: os.chown(path, -1, gid), lambda: user.change(path, gid=gid)
    yield lambda: os.unlink(path), lambda: user.remove(path)
    yield lambda: os.rename(path, other), lambda: user.rename(path, other)
    yield lambda: os.utime(path), lambda: user.change(path, times_are_now=True)
    yield lambda: os.listdir(path), lambda: user.names(path)
    if os.path.isfile(path):
        yield from [(lambda: os.close(os.open(path, flags)), open_file)] * 6
        yield lambda: os.truncate(path, 1), lambda: user.change(path, size=1)
        yield (
            lambda: os.setxattr(path, CAPABILITY, NET_RAW),
            lambda: user.set_xattr(path, CAPABILITY.encode(), NET_RAW),
        )


@pytest.mark.needs_root
@pytest.mark.parametrize("seed", range(int(os.environ.get("SECTOR_SEEDS", 2))))
async def test_every_decision_mode_and_acl_is_that_of_ext4(master, root, seed):
    def any_path():
        known = chance.choice(["top", *sorted(map(str, Path("top").rglob("*")))])
        is_new = known == "top" or (os.path.isdir(known) and chance.random() < 0.5)
        return f"{known}/{chance.choice('abc')}" if is_new else known

    chance, outcomes = random.Random(seed), set()
    users = [await master.visit(caller) for caller in (ROOT, *PEOPLE)]
    with folder_on_ext4() as ext4, contextlib.chdir(ext4):
        with acting_as(ROOT):
            os.mkdir("top", 0o777)
        await root.mkdir("top", 0o777)
        for step in range(int(os.environ.get("STEPS", "600"))):
            user, path, other = chance.choice(users), any_path(), any_path()
            umask = chance.choice([0, 0, 0o022, 0o077])
            choices = list(operations(chance, user, path, other, umask))
            local, remote = choices[number := chance.randrange(len(choices))]
            with acting_as(user.caller, umask):
                expected = local_outcome(local)
            found = await remote_outcome(remote)
            assert found == expected, (step, number, user.caller, path, other)
            outcomes.add(found)
            if os.path.exists(path):
                ours, theirs = await root.stat(path), os.stat(path)
                assert (ours.mode, ours.gid) == (theirs.st_mode, theirs.st_gid), (step, number)
                kept = {name: os.getxattr(path, name) for name in os.listxattr(path)}
                kept.pop("security.selinux", None)
                assert await xattrs(root, path) == kept, (step, number)
    assert {"success", "EACCES", "EPERM"} <= outcomes


def with_users(count):
    return acl(",".join(["u::rwx", *(f"u:{uid}:r" for uid in range(count)), "g::,m::r,o::"]))


async def test_a_malformed_or_oversized_acl_is_refused(alice):
    await alice.mkdir("d")
    malformed = [
        FOR_CAROL[:-1],
        FOR_CAROL[:-8],
        FOR_CAROL[:6] + b"\x08" + FOR_CAROL[7:],
        FOR_CAROL[:4] + b"\x40" + FOR_CAROL[5:],
        acl("u::r,u:7:r,g::r,o::r"),
        acl("g::r,u::r,o::r"),
        acl("u::r,u:7:r,u:7:w,g::r,m::r,o::r"),
        acl("u::r,u:-1:r,g::r,m::r,o::r"),
    ]
    refusals = [(value, errno.EINVAL) for value in malformed]
    refusals += (b"\1" + FOR_CAROL[1:], errno.EOPNOTSUPP), (with_users(253), errno.E2BIG)
    for name in (ACCESS, DEFAULT):
        for value, code in refusals:
            with refused(code, "ACL"):
                await setfacl(alice, "d", value, name)
    assert await xattrs(alice, "d") == {}
    await alice.symlink("d", "link")
    with refused(errno.EOPNOTSUPP, "symlink"):
        await setfacl(alice, "link", FOR_CAROL)


async def test_the_largest_acls_do_not_overflow_a_listing_or_a_lease(master, alice):
    top = await alice.mkdir("d")
    await setfacl(alice, "d", with_users(MAX_ACL_ENTRIES - 4), DEFAULT)
    for number in range(600):
        await alice.ask(namespace.MakeNode, top.ino, b"%d" % number, stat.S_IFDIR | 0o777)
    first = await alice.ask(namespace.ListFolder, top.ino)
    rest = await alice.ask(namespace.ListFolder, top.ino, first.entries[-1].cookie)
    assert (first.more, rest.more, len(first.entries + rest.entries)) == (True, False, 600)
    assert (await alice.ask(LeaseFolders, top.ino, 16384, write_through=True)).lacks_room


@on_both_stores
async def test_acls_and_capabilities_outlast_a_restart(master, root):
    await root.mkdir("d")
    await setfacl(root, "d", FOR_CAROL, DEFAULT)
    await root.write("d/f", mode=0o777)
    await root.set_xattr("d/f", CAPABILITY.encode(), NET_RAW)
    await master.restart()
    root = await master.visit()
    assert await xattrs(root, "d/f") == {ACCESS: FOR_CAROL, CAPABILITY: NET_RAW}
    assert (await xattrs(root, "d"), await xattrs(root, "/")) == ({DEFAULT: FOR_CAROL}, {})


async def test_a_listing_for_a_job_tells_what_the_acl_lets_its_user_read(alice, carol):
    top = await alice.mkdir("d")
    for name, value in (("yes", FOR_CAROL), ("no", NOT_FOR_CAROL)):
        await alice.write(f"d/{name}")
        await setfacl(alice, f"d/{name}", value)
    listed = await carol.ask(ListEntries, [top.ino])
    assert {each.name: each.is_readable for each in listed.entries} == {b"yes": True, b"no": False}


async def test_an_acl_does_not_open_a_file_in_the_spool(root, alice, carol):
    await setfacl(root, ".jobs", FOR_CAROL, DEFAULT)
    await alice.write(".jobs/notes", mode=0o666)
    assert not await reads(carol, ".jobs/notes")
    await setfacl(alice, ".jobs/notes", FOR_CAROL)
    assert not await reads(carol, ".jobs/notes")


async def test_the_trash_admits_only_those_whom_the_acls_did_and_still_do(
    master, alice, bob, carol
):
    stay_within_a_day()
    trash = f".trash/{day_name(master.term.tree.now()).decode()}"
    await alice.mkdir("d", 0o700)
    await alice.change("d", gid=2000)
    await alice.write("d/before")
    await alice.remove("d/before")
    await setfacl(alice, "d", FOR_CAROL)
    for name in ("shared", "denied", "restored"):
        await alice.write(f"d/{name}")
        await setfacl(alice, f"d/{name}", NOT_FOR_CAROL if name == "denied" else FOR_CAROL)
        await alice.remove(f"d/{name}")
    assert await reads(alice, f"{trash}/d.~1~/before") and await reads(carol, f"{trash}/d/shared")
    for user, path in ((carol, "d.~1~/before"), (carol, "d/denied"), (bob, "d/denied")):
        assert not await reads(user, f"{trash}/{path}")
    await carol.rename(f"{trash}/d/restored", "d/restored")
    assert await xattrs(alice, "d/restored") == {ACCESS: FOR_CAROL}
    await setfacl(alice, "d", acl("u::rwx,u:1002:rwx,g::,m::rwx,o::"))  # the mode is the same
    assert not await reads(carol, f"{trash}/d/shared")
    assert not await reads(bob, f"{trash}/d/denied")
    with refused(errno.EROFS):
        await setfacl(await master.visit(), ".trash", NOT_FOR_CAROL)


async def test_a_read_only_folder_is_refused_first_for_what_it_would_replace(root, alice, bob):
    await root.mkdir("shared", 0o1777)
    await alice.mkdir("d", 0o555)
    await alice.write("shared/file")
    await alice.mkdir("shared/full")
    await alice.write("shared/full/file")
    await bob.mkdir("shared/bobs")
    for name, code in (("file", errno.ENOTDIR), ("bobs", errno.EPERM), ("full", errno.EACCES)):
        with refused(code):
            await alice.rename("d", f"shared/{name}")


async def test_a_folder_comes_back_from_the_trash_with_its_acls(master, alice):
    stay_within_a_day()
    await alice.mkdir("d", 0o777)
    await alice.write("d/f")
    await alice.remove("d/f")
    wanted = {ACCESS: NOT_FOR_CAROL, DEFAULT: FOR_CAROL}
    for name, value in wanted.items():
        await setfacl(alice, "d", value, name)
    await alice.remove("d", folder=True)
    await alice.rename(f".trash/{day_name(master.term.tree.now()).decode()}/d", "d")
    assert (await xattrs(alice, "d"), await alice.names("d")) == (wanted, ["f"])


async def test_a_snapshot_keeps_its_acls_and_is_no_way_around_one(alice, bob, carol):
    for path in ("top", "top/guard", "top/guard/inner"):
        await alice.mkdir(path)
    await alice.write("top/guard/inner/f")
    await setfacl(alice, "top/guard", NOT_FOR_CAROL)
    await alice.mkdir("top/.snapshots/s")
    assert await reads(bob, "top/guard/inner/.snapshots/s/f")
    await setfacl(alice, "top/guard", None)
    assert await xattrs(alice, "top/.snapshots/s/guard") == {ACCESS: NOT_FOR_CAROL}
    assert await reads(carol, "top/guard/inner/f")
    for path in ("top/.snapshots/s/guard/inner/f", "top/guard/inner/.snapshots/s/f"):
        assert not await reads(carol, path)
    with refused(errno.EROFS):
        await setfacl(alice, "top/.snapshots/s/guard", None)
    await alice.change("top", gid=2000)
    await setfacl(alice, "top", acl("u::rwx,u:1003:rx,g::x,m::rx,o::"))
    assert await carol.names("top/.snapshots") == ["s"]
    with refused(errno.EACCES):
        await bob.names("top/.snapshots")


async def test_a_squashed_root_is_not_root_for_attributes(master, root):
    squashed = await master.visit(ROOT, Role.HOST)
    await squashed.write("f")
    for name, value in (("trusted.a", b"1"), ("security.a", b"1"), (CAPABILITY, NET_RAW)):
        await root.set_xattr("f", name.encode(), value)
        with refused(errno.EPERM, "only root"):
            await squashed.set_xattr("f", name.encode(), value)
    assert (await xattrs(squashed, "f")).keys() == {"security.a", CAPABILITY}


async def test_a_capability_is_checked_and_goes_with_any_commit(root, alice, carol):
    name = CAPABILITY.encode()
    opened = await alice.create("f")
    for value in (b"", NET_RAW[:-1], b"\0" * 20):
        with refused(errno.EINVAL, "setcap"):
            await root.set_xattr("f", name, value)
    for_namespace = b"\1\0\0\3" + NET_RAW[4:]
    with refused(errno.EPERM):
        await alice.set_xattr("f", name, for_namespace + struct.pack("<I", 0))
    await alice.set_xattr("f", name, for_namespace + struct.pack("<I", alice.caller.uid))
    with refused(errno.EPERM):
        await carol.set_xattr("f", name, None)
    assert not (await alice.commit(opened, lease=opened.lease)).capability
    await alice.close(opened)
    with refused(errno.EOPNOTSUPP):
        await alice.call(await alice.file(namespace.ROOT_INO, b"g", xattrs={name: NET_RAW}))
