"""Whatever values a program puts in a request, it gets an answer, and the tables stay sound."""

import contextlib
import stat

import msgspec
import trio
from msgspec.structs import replace

from sectorfs.errors import SectorError
from sectorfs.protocol import bulk, extents, files, jobs, leased_folders, namespace
from sectorfs.protocol.namespace import JOBS_INO, ROOT_INO, WORK_INO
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
    [spare] = await user.ask(leased_folders.OpenSpares, folder, 1)
    for request in [
        leased_folders.OpenSpares(ROOT, folder, 1),
        leased_folders.NameSpare(spare.handle, files.PendingName(ROOT, folder, b"made", 0o644, 1)),
        leased_folders.CloseAndRelease([], [folder]),
        leased_folders.MakeFolder(ROOT, folder, b"folder", 0o755),
        namespace.ListFolders(ROOT, ROOT_INO, [folder], 100),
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
        bulk.OpenMany(ROOT, [ino], bulk.BULK_HANDLES.start),
        files.Commit(handle, opened.lease.fence, file.extents, file.slices, 10, 1, [(0, 1)]),
        files.Commit(
            handle, opened.lease.fence, [], [], 10, 1, [], files.BufferedAttrs(1, 1, 0o44)
        ),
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
