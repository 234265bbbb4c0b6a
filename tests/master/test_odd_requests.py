"""Whatever values a program puts in a request, it gets an answer, and the tables stay sound."""

import contextlib
import stat

import msgspec
import trio
from msgspec.structs import replace

from sectorfs.errors import SectorError
from sectorfs.protocol import bulk, changes, extents, files, jobs, namespace, trees
from sectorfs.protocol.namespace import JOBS_INO, ROOT_INO, WORK_INO
from sectorfs.protocol.sessions import FIRST_LOGGED_HANDLE
from sectorfs.wire.identity import Role
from tests.support.master import ROOT, on_both_stores

ODD = {
    int: [-1, 0, ROOT_INO, JOBS_INO, WORK_INO, 4, 1 << 63, (1 << 64) - 1],
    bytes: [b"", b"..", b"\xff\0", b"x" * 5000],
    str: ["\0"],
    float: [float("nan"), -1.0],
}


def variants(value):
    """The value with one part of it changed."""
    if isinstance(value, msgspec.Struct):
        for field in value.__struct_fields__:
            if field not in ("serial", "settled", "handle"):
                yield from (replace(value, **{field: v}) for v in variants(getattr(value, field)))
    elif isinstance(value, list | tuple) and value:
        yield from (type(value)([first, *value[1:]]) for first in variants(value[0]))
    elif isinstance(value, bool):
        yield not value
    else:
        yield from ODD.get(type(value), ())


@on_both_stores
async def test_no_value_in_a_request_harms_the_master(master, root):
    user = await master.visit(role=Role.SPHERED)
    folder = (await user.mkdir("d")).ino
    opened = await user.create("f", read=True)
    handle, ino = opened.handle, opened.attr.ino
    await user.write(".jobs/job")
    await user.call(jobs.ClaimRun(1))
    file = await user.file(folder, b"made", replication=1, xattrs={b"user.a": b""})
    lock = files.Lock(files.LockKind.SHARED, 1, 0, 10, 1, False)
    for request in [
        changes.ReserveSpace(changes.SpaceWanted(ROOT, folder, 10)),
        files.CloseMany([replace(handle, number=handle.number + 1000)]),
        namespace.ListFolders(ROOT, ROOT_INO, [folder], 100),
        trees.ListEntries(ROOT, [folder], b"", (folder, b"a")),
        namespace.Lookup(ROOT, ROOT_INO, b"f"),
        namespace.Resolve(ROOT, b"d", mount_points=(b"/m",)),
        namespace.ListFolder(ROOT, folder),
        namespace.ReadLink(ROOT, ino),
        namespace.SetAttr(ROOT, ino, None, 0o644, 0, 0, 5, 1, 1),
        namespace.GetXattr(ROOT, ino, b"user.sector.health"),
        namespace.SetXattr(ROOT, ino, b"user.sector.sites", b"site-1"),
        extents.Place(ROOT, folder),
        extents.RenewGrant(b"12345678"),
        files.GetLayout(handle, 0, 5),
        files.GetLayouts(ROOT, [ino]),
        files.EmptyFiles(ROOT, [ino]),
        bulk.OpenMany(ROOT, [ino], bulk.BULK_HANDLES.start),
        files.Commit(handle, opened.lease.fence, file.extents, file.slices, 10, 1, [(0, 1)]),
        files.SetLock(handle, lock),
        files.Open(ROOT, ino),
        jobs.CheckOutput(1, ROOT_INO, b"d"),
        jobs.PublishOutput(1, WORK_INO, b"x", ROOT_INO, b"out"),
        file,
        files.Create(ROOT, folder, b"made", 0o644),
        namespace.MakeNode(ROOT, folder, b"made", stat.S_IFCHR),
        namespace.Link(ROOT, ino, folder, b"made"),
        namespace.Rename(ROOT, ROOT_INO, b"f", folder, b"made"),
        namespace.RemoveTree(ROOT, b"made"),
    ]:
        for odd in variants(request):
            try:
                await user.call(odd)
            except SectorError as error:
                assert "internal error" not in str(error), odd
            with contextlib.suppress(SectorError):
                await user.ask(namespace.Remove, folder, b"made")
    await trio.sleep(1)
    assert (await root.stat("d")).ino == folder


@on_both_stores
async def test_no_value_in_a_batch_harms_the_master(master, root):
    folder = (await root.mkdir("d")).ino
    ino = (await root.write("d/f")).ino
    await root.set_xattr("d", namespace.DURABILITY_XATTR, b"fsync")
    asking = changes.LeaseFolders(ROOT, folder, 100, True, True)
    fence = (await root.call(asking)).fence
    first, bundle = await root.call(changes.TakeInodeRange()), [await root.extent(10)]
    logged = [
        changes.LoggedWrite(1, ino, 0, 10, 0, 0),
        changes.LoggedSetAttr(1, ino, 0o644, 0, 0, 5, 1, 1),
        changes.LoggedOpen(ino, FIRST_LOGGED_HANDLE, True, True),
        changes.LoggedMake(1, folder, b"made", first, stat.S_IFLNK, b"target"),
        changes.LoggedLink(1, ino, folder, b"link"),
        changes.LoggedRename(1, folder, b"link", folder, b"moved", 0),
        changes.LoggedRemove(1, folder, b"moved", False),
        changes.LoggedRelease(folder, fence),
    ]
    for request in [*(changes.ApplyBatch([change], [bundle]) for change in logged), asking]:
        for odd in variants(request):
            try:
                await root.call(odd)
            except SectorError as error:
                assert "internal error" not in str(error), odd
    assert (await root.stat("d")).ino == folder
