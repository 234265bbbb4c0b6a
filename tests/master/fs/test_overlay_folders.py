"""The cases in which the master takes a trusted kernel's word against a folder's mode."""

import errno
import stat

import pytest

from sectorfs.protocol.namespace import MakeNode
from sectorfs.wire.identity import Role
from tests.support.master import BOB, refused


async def test_a_trusted_kernel_is_let_into_the_work_folder_of_an_overlay(master, alice):
    work = await alice.mkdir("work", 0)
    mount = await master.visit(BOB, Role.HOST, caches=True)
    assert (await mount.ask(MakeNode, work.ino, b"f", stat.S_IFREG)).uid == BOB.uid


async def test_it_is_let_into_what_its_caller_owns_if_that_has_no_rights_at_all(master, root):
    mount = await master.visit(BOB, Role.HOST, caches=True)
    await mount.mkdir("copy", 0)
    await mount.set_xattr("copy", b"user.overlay.origin", b"")
    await mount.change("copy", mode=0o500)
    with refused(errno.EACCES):
        await mount.set_xattr("copy", b"user.overlay.origin", b"")


@pytest.mark.parametrize(
    ("name", "mode", "is_roots", "is_mount"),
    [
        ("other", 0, False, True),
        ("work", 0o700, False, True),
        ("work", 0, True, True),  # the host's root is squashed
        ("work", 0, False, False),
    ],
)
async def test_nobody_is_let_in_otherwise(master, root, alice, name, mode, is_roots, is_mount):
    folder = await (root if is_roots else alice).mkdir(name, mode)
    client = await master.visit(BOB, Role.HOST, caches=is_mount)
    with refused(errno.EACCES):
        await client.ask(MakeNode, folder.ino, b"f", stat.S_IFREG)
