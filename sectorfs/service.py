"""What every daemon shares: its command line, log, readiness notice and clean stop."""

import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

import trio

from sectorfs.config import AnyConfig
from sectorfs.errors import SectorError
from sectorfs.wire.tasks import open_background

log = logging.getLogger(__name__)


def notify(state: str) -> None:
    """Tells whoever started us (systemd or `sector up`), by sd_notify's protocol."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        try:
            channel.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
        except OSError as error:
            log.debug("nobody is waiting for %s: %s", state, error)


def notify_ready() -> None:
    log.info("ready")
    notify("READY=1")


def start_logging() -> None:
    logging.basicConfig(
        level=os.environ.get("SECTOR_LOG", "INFO").upper(),
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
    )


def run_daemon(main: Callable[[], Awaitable[None]]) -> None:
    """Runs `main` until it returns, or until SIGTERM or SIGINT cancels it."""

    async def stop_on_signal(scope: trio.CancelScope) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async for _ in signals:
                notify("STOPPING=1")
                scope.cancel()

    async def run() -> None:
        async with open_background() as nursery:
            with trio.CancelScope() as scope:
                nursery.start_soon(stop_on_signal, scope)
                await main()

    start_logging()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        trio.run(run)
    except* SectorError as refusals:
        failure: BaseException = refusals
        while isinstance(failure, BaseExceptionGroup):
            failure = failure.exceptions[0]
        log.error("%s", failure)
        raise SystemExit(1) from None


def run_service(config_type: type[AnyConfig], main: Callable[[AnyConfig], Awaitable[None]]) -> None:
    """The whole of a service's `__main__`: its one argument is its config file."""
    if len(sys.argv) != 2:
        sys.exit("give the service's config file as the only argument")
    run_daemon(lambda: main(config_type.load(Path(sys.argv[1]))))
