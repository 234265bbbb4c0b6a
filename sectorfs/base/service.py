"""What every daemon shares: its command line, notices to systemd, metrics and clean stop."""

import errno
import faulthandler
import gc
import logging
import os
import re
import resource
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn, Protocol, cast

import trio

from sectorfs.base.clock import MonotonicClock, read_clock_directly
from sectorfs.base.config import AnyConfig, BadConfig
from sectorfs.base.logs import start_logging
from sectorfs.base.metrics.endpoint import serve_metrics
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError

log = logging.getLogger(__name__)


class Monitored(Protocol):
    """The keys of a config that the metrics endpoint needs."""

    @property
    def metrics(self) -> str: ...
    @property
    def credentials(self) -> Path: ...


def notify(state: str) -> None:
    """Tells whoever started us (systemd or `sector up`), by sd_notify's protocol."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        try:
            channel.sendto(state.encode(errors="replace"), re.sub("^@", "\0", address))
        except OSError as error:
            log.debug("nobody is waiting for %s: %s", state, error)


def notify_ready() -> None:
    log.info("ready")
    notify("READY=1")


def notify_blocked(why: str) -> None:
    """Reports that the service cannot work until an admin acts.

    The service stays up to say why, since a restart would not help.
    """
    notify(f"READY=1\nERRNO={errno.EIO}\nSTATUS={' '.join(why.split())}")


def run_daemon(main: Callable[[], Awaitable[None]], config: Monitored | None = None) -> None:
    """Runs `main` until it returns, or until SIGTERM or SIGINT cancels it.

    The exit status tells a service manager whether a restart could help: it is 1 for a refusal,
    70 for a bug and 78 for a bad config.
    """

    async def run() -> None:
        async with open_background() as nursery:
            with trio.CancelScope() as scope:
                nursery.start_soon(_stop_on_signal, scope)
                nursery.start_soon(_feed_watchdog)
                if config and config.metrics:
                    nursery.start_soon(serve_metrics, config.metrics, config.credentials)
                await main()

    faulthandler.enable()  # the watchdog's SIGABRT then logs where each thread was stuck
    gc.freeze()  # what the imports made is never garbage
    gc.set_threshold(10_000)  # requests make many objects, but few cycles
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        start_logging()
        read_clock_directly()
        trio.run(run, clock=MonotonicClock())
    except SectorError as failure:
        _fail(failure)
    except Exception:
        log.exception("stopped by a bug")
        sys.exit(os.EX_SOFTWARE)


def run_service(config_type: type[AnyConfig], main: Callable[[AnyConfig], Awaitable[None]]) -> None:
    """The whole of a service's `__main__`: its one argument is its config file."""
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or sys.argv[2:] not in ([], ["--check"]):
        sys.exit("give the service's config file, then --check if it should only be read")
    try:
        start_logging()
        config = config_type.load(Path(sys.argv[1]))
    except BadConfig as failure:
        _fail(failure)
    if not sys.argv[2:]:
        run_daemon(lambda: main(config), cast(Monitored, config))


def _fail(failure: SectorError) -> NoReturn:
    log.error("%s", failure)
    notify(f"STATUS={' '.join(str(failure).split())}")
    sys.exit(os.EX_CONFIG if isinstance(failure, BadConfig) else 1)


async def _stop_on_signal(scope: trio.CancelScope) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async for _ in signals:
            notify("STOPPING=1")
            scope.cancel()


async def _feed_watchdog() -> None:
    """Runs in the event loop, so that systemd restarts a daemon whose loop is stuck."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID") in (None, str(os.getpid()))
    while ours and microseconds.isdecimal() and int(microseconds):
        notify("WATCHDOG=1")
        await trio.sleep(min(int(microseconds) / 4e6, 5))
