"""Running one mount, from its session with the master to its unmounting."""

import errno
import os
from pathlib import Path

import pyfuse3
import trio

from sectorfs.base import metrics
from sectorfs.base.config import ClientConfig
from sectorfs.base.service import notify_ready
from sectorfs.base.tasks import open_background
from sectorfs.client.files.files import Files, open_files
from sectorfs.errors import SectorError, quoted
from sectorfs.mount.cache.coherence import Caches
from sectorfs.mount.kernel import _hooks, point
from sectorfs.mount.kernel.listening import listen_eagerly
from sectorfs.mount.metrics import of_mount
from sectorfs.mount.ops.contents import Contents
from sectorfs.mount.ops.extras import Extras
from sectorfs.mount.ops.folders import Folders
from sectorfs.mount.ops.handlers import gather
from sectorfs.mount.ops.lockers import Lockers
from sectorfs.mount.ops.namespace import Namespace
from sectorfs.mount.ops.stand_ins import StandIns
from sectorfs.mount.ops.xattrs import Xattrs
from sectorfs.mount.options import kernel_options
from sectorfs.mount.virtual.views import Views
from sectorfs.protocol.sessions import Invalidate
from sectorfs.wire.rpc import Connection, Routes

IDLE_HANDLERS = 8  # each new one would fault in a buffer of its own
MAX_HANDLERS = 256
STOP_SECONDS = 10.0


async def run_mount(
    config: ClientConfig, folder: Path, options: list[str], patience: float
) -> None:
    """Returns when `folder` is unmounted. If cancelled, first commits and unmounts."""
    stop = trio.Event()
    caches: Caches | None = None

    async def invalidate(notice: Invalidate, _: Connection) -> None:
        if caches:
            await caches.invalidate(notice)

    async def stop_when_cancelled() -> None:
        try:
            await trio.sleep_forever()
        finally:
            stop.set()

    routes = Routes()
    routes.add(Invalidate, invalidate)
    point.prepare(folder, clear=False)
    async with open_background() as watchers:
        watchers.start_soon(stop_when_cancelled)
        with trio.CancelScope() as scope:
            async with (
                open_files(
                    config, routes=routes, caches=True, patience=patience, mount_point=bytes(folder)
                ) as files,
                open_background() as nursery,
            ):
                await trio.to_thread.run_sync(lambda: point.prepare(folder, clear=True))
                scope.shield = True
                caches = Caches(files, nursery)
                account = files.client.welcome.account is not None
                chosen = kernel_options(options, root=os.geteuid() == 0, account=account)
                lockers = Lockers(files, caches)
                operations = _assemble(files, caches, lockers, nursery, sync="sync" in chosen)
                with metrics.reporting(lambda: of_mount(files)):
                    await _serve(operations, folder, chosen, files, caches, lockers, stop)


def _assemble(
    files: Files, caches: Caches, lockers: Lockers, nursery: trio.Nursery, *, sync: bool
) -> pyfuse3.Operations:
    views = Views(files)
    contents = Contents(files, caches, views, lockers, nursery, sync=sync)
    extras = Extras(files, caches, contents, nursery)
    _hooks.attach(extras.submit, extras.interrupt)
    stand_ins = StandIns(files.client, caches)
    return gather(
        stand_ins,
        contents,
        Namespace(files, caches, views, contents, stand_ins, lockers),
        Folders(files, caches, views),
        Xattrs(files, caches, lockers),
    )


async def _serve(
    operations: pyfuse3.Operations,
    folder: Path,
    options: set[str],
    files: Files,
    caches: Caches,
    lockers: Lockers,
    stop: trio.Event,
) -> None:
    initialised = trio.Event()
    operations.init = initialised.set  # type: ignore[method-assign]

    async def announce() -> None:
        await initialised.wait()
        nursery.start_soon(caches.notices.run)
        point.widen_read_ahead(str(device))
        notify_ready()

    async def answer_kernel() -> None:
        listen_eagerly()
        await pyfuse3.main(IDLE_HANDLERS, MAX_HANDLERS)
        stop.set()

    _attach(operations, folder, options)
    device = point.device_at(folder)
    lockers.device = str(device)
    caches.start()
    try:
        async with open_background() as nursery:
            nursery.start_soon(answer_kernel)
            nursery.start_soon(announce)
            await stop.wait()
            with trio.move_on_after(STOP_SECONDS):
                await files.settle()
    finally:
        caches.detach()
        # After a lazy unmount, the folder may hold another mount by now.
        pyfuse3.close(unmount=point.device_at(folder) == device)


def _attach(operations: pyfuse3.Operations, folder: Path, options: set[str]) -> None:
    names = {f"fsname={point.SUBTYPE}", f"subtype={point.SUBTYPE}"}
    try:
        pyfuse3.init(operations, str(folder), options | names)
    except RuntimeError:  # libfuse has printed the reason
        raise SectorError(errno.EIO, f"cannot mount on {quoted(str(folder))}") from None
    if not _hooks.is_attached():
        pyfuse3.close()
        raise SectorError(
            errno.ENOSYS,
            "the lock extension could not attach to pyfuse3, so locks would hold on this host "
            "alone: reinstall pyfuse3 and sector-sphere from source, against the same libfuse",
        )
