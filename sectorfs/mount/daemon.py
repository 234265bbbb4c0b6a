"""Running one mount, from its session with the master to its unmounting."""

import os
from pathlib import Path

from sectorfs.mount.kernel.connection import FuseConnection

# isort: split
# The connection must be loaded before anything that imports pyfuse3: see `kernel.patches`.
import trio

from sectorfs.base import metrics
from sectorfs.base.config import ClientConfig
from sectorfs.base.metrics import Metric
from sectorfs.base.service import notify_ready
from sectorfs.base.tasks import open_background
from sectorfs.client.files.files import Files, open_files
from sectorfs.mount.kernel import point
from sectorfs.mount.ops.assembly import MountHandlers, build_handlers
from sectorfs.mount.options import kernel_options
from sectorfs.protocol.sessions import Invalidate
from sectorfs.wire.rpc import Connection, Routes

STOP_SECONDS = 10.0  # for committing what is still buffered


async def run_mount(
    config: ClientConfig, folder: Path, options: list[str], patience: float
) -> None:
    """Returns when `folder` is unmounted. If cancelled, first commits and unmounts."""
    kernel = FuseConnection(folder)
    stop = trio.Event()
    handlers: MountHandlers | None = None

    async def invalidate(notice: Invalidate, _: Connection) -> None:
        if handlers:
            await handlers.caches.invalidate(notice)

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
                scope.shield = True  # from here on, a cancellation only sets `stop`
                account = files.client.welcome.account is not None
                chosen = kernel_options(options, root=os.geteuid() == 0, account=account)
                handlers = build_handlers(files, kernel, nursery, sync="sync" in chosen)
                with metrics.reporting(lambda: _metrics_of(files)):
                    await _serve(kernel, handlers, chosen, files, stop)


async def _serve(
    kernel: FuseConnection,
    handlers: MountHandlers,
    options: set[str],
    files: Files,
    stop: trio.Event,
) -> None:
    kernel.mount(
        handlers.operations,
        handlers.hooked.submit,
        handlers.hooked.interrupt,
        handlers.caches.acls.attrs,
        options,
    )
    handlers.caches.start()
    try:
        async with open_background() as nursery:
            nursery.start_soon(kernel.serve, notify_ready, stop.set)
            await stop.wait()
            await handlers.changes.close()
            with trio.move_on_after(STOP_SECONDS):
                await files.settle()
    finally:
        handlers.caches.detach()
        kernel.close()


async def _metrics_of(files: Files) -> list[Metric]:
    """What a mount tells Prometheus, besides the counts of the kernel's requests."""
    session = files.client.session
    return [
        Metric.of_connection(session.connection is not None),
        Metric("open_files", "Files that it holds open at the master", len(session.handles)),
        Metric("buffered_bytes", "Memory for unsent writes and read-ahead", files.budget.used),
    ]
