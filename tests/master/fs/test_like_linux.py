"""Seeded operations by several users, on the master and on a local folder, must end alike."""

import contextlib
import ctypes
import os
import random
import stat
import tempfile
from pathlib import Path

import pytest

from sectorfs.protocol.sessions import Caller
from tests.support.acls import acting_as
from tests.support.master import ALICE, BOB, ROOT
from tests.support.outcomes import local_outcome, remote_outcome

USERS = [ROOT, ALICE, ALICE, BOB, Caller(1003, 1003)]
MODES = [0o777, 0o777, 0o1777, 0o2777, 0o2775, 0o755, 0o6777, 0o4755, 0o770, 0o666, 0o700, 0o311]
LINKS_ARE_PROTECTED = Path("/proc/sys/fs/protected_hardlinks").read_text() == "1\n"


def rename(path, new, flags):
    here = -100  # AT_FDCWD
    if ctypes.CDLL(None, use_errno=True).renameat2(here, path.encode(), here, new.encode(), flags):
        raise OSError(ctypes.get_errno(), "rename")


async def create(user, path, mode):
    await user.close(await user.create(path, mode, exclusive=True))


async def open_and_close(user, path, write):
    await user.close(await user.open(path, read=not write, write=write))


def operations(rng, user, path, other, is_file):
    """Pairs of what to do to the local folder and to the master."""
    mode, flags, write = (
        rng.choice(MODES),
        rng.choice([0, 0, 0, 1, 2, 4, 5]),
        rng.random() < 0.5,
    )
    uid, gid = rng.choice([None, None, 1001, 1002]), rng.choice([0, 1001, 2000])
    value = rng.choice([b"v", None])
    yield lambda: os.mkdir(path, mode), lambda: user.mkdir(path, mode)
    yield lambda: os.mkdir(other, 0o777), lambda: user.mkdir(other, 0o777)
    yield (
        lambda: os.close(os.open(path, os.O_CREAT | os.O_EXCL, mode)),
        lambda: create(user, path, mode),
    )
    yield lambda: os.mkfifo(other, mode), lambda: user.make(other, stat.S_IFIFO | mode)
    yield lambda: os.unlink(path), lambda: user.remove(path)
    yield lambda: os.rmdir(path), lambda: user.remove(path, folder=True)
    yield from [(lambda: rename(path, other, flags), lambda: user.rename(path, other, flags))] * 3
    yield lambda: os.chmod(path, mode), lambda: user.change(path, mode=mode)
    yield lambda: os.chown(path, uid or -1, gid), lambda: user.change(path, uid=uid, gid=gid)
    yield lambda: os.truncate(path, mode), lambda: user.change(path, size=mode)
    yield lambda: os.utime(path), lambda: user.change(path, times_are_now=True)
    yield lambda: os.utime(path, ns=(1, 2)), lambda: user.change(path, atime=1, mtime=2)
    yield lambda: os.listdir(path), lambda: user.names(path)
    yield (
        lambda: os.setxattr(path, "user.a", value) if value else os.removexattr(path, "user.a"),
        lambda: user.set_xattr(path, b"user.a", value),
    )
    if LINKS_ARE_PROTECTED or user.caller == ROOT:
        yield lambda: os.link(path, other), lambda: user.link(path, other)
    if is_file:
        access = os.O_WRONLY if write else os.O_RDONLY
        yield lambda: os.close(os.open(path, access)), lambda: open_and_close(user, path, write)


def local_tree():
    return sorted(str(path) for path in Path("top").rglob("*"))


@pytest.mark.needs_root
@pytest.mark.parametrize(
    ("database", "seed"), [("sqlite", 1), ("sqlite", 2), ("postgres", 3)], indirect=["database"]
)
async def test_every_result_and_errno_is_the_kernels(master, root, seed):
    def any_path():
        known = rng.choice(["top", *local_tree()])
        return known if known != "top" and rng.random() < 0.6 else f"{known}/{rng.choice('abc')}"

    rng, outcomes = random.Random(seed), set()
    users = [await master.visit(caller) for caller in USERS]
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        os.chmod(home, 0o755)
        with acting_as(ROOT):
            os.mkdir("top", 0o777)
        await root.mkdir("top", 0o777)
        for step in range(int(os.environ.get("STEPS", "500"))):
            user, path, other = rng.choice(users), any_path(), any_path()
            choices = list(operations(rng, user, path, other, os.path.isfile(path)))
            local, remote = choices[number := rng.randrange(len(choices))]
            with acting_as(user.caller):
                expected = local_outcome(local)
            found = await remote_outcome(remote)
            assert found == expected, (step, number, user.caller, path, other)
            outcomes.add(found)
            for name in filter(os.path.lexists, (path, other)):
                ours, theirs = await root.stat(name), os.lstat(name)
                assert (ours.mode, ours.uid, ours.gid) == (theirs.st_mode, *theirs[4:6]), step
                if not stat.S_ISDIR(ours.mode):
                    assert (ours.nlink, ours.size) == (theirs.st_nlink, theirs.st_size)
        for folder in filter(os.path.isdir, ["top", *local_tree()]):
            assert await root.names(folder) == sorted(os.listdir(folder))
    assert {"success", "EACCES", "EPERM", "EEXIST", "ENOTDIR", "EISDIR"} <= outcomes
