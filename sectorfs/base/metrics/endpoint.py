"""The port that Prometheus scrapes."""

import contextlib
import logging
import socket
from pathlib import Path
from typing import NoReturn

import trio

from sectorfs.base.addresses import join_address, listen
from sectorfs.base.config import ANY_LOCAL_PORT
from sectorfs.errors import SectorError

log = logging.getLogger(__name__)

SCRAPERS = 4  # at once; others wait in the kernel's queue
SCRAPE_SECONDS = 20.0


async def serve_metrics(address: str, credentials: Path) -> None:
    try:
        listener = await listen(address)
    except SectorError as error:  # no reason to keep users from their data
        log.warning("%s; check the key 'metrics'", error)
        listener = await listen(ANY_LOCAL_PORT)
    log.info("metrics at http://%s/metrics", join_address(*listener.socket.getsockname()[:2]))

    accepting = trio.Lock()

    async def answer_each() -> NoReturn:
        while True:
            try:
                async with accepting:
                    stream = await listener.accept()
                await _answer(stream, credentials)
            except OSError as error:
                log.debug("a scrape failed: %s", error)
                await trio.sleep(0.1)

    async with listener, trio.open_nursery() as nursery:
        for _ in range(SCRAPERS):
            nursery.start_soon(answer_each)


async def _answer(stream: trio.SocketStream, credentials: Path) -> None:
    loop = trio.lowlevel.current_trio_token()

    def answer() -> None:
        from sectorfs.base.metrics import (
            exposition,  # slow to import, so the first scrape pays for it
        )

        with connection:
            exposition.answer(connection, credentials, loop)

    async with stream:
        connection = socket.fromfd(stream.socket.fileno(), stream.socket.family, socket.SOCK_STREAM)
        connection.settimeout(SCRAPE_SECONDS)
        try:
            with trio.move_on_after(SCRAPE_SECONDS):
                await trio.to_thread.run_sync(answer, abandon_on_cancel=True)
        except OSError:
            raise
        except Exception:
            log.exception("a scrape met a bug")
        finally:
            with contextlib.suppress(OSError):  # which frees the thread from a slow client
                stream.socket.shutdown(socket.SHUT_RDWR)
