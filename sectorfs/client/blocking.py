"""The async client for programs that are not async: it runs in a thread of its own."""

import atexit
import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

import trio

from sectorfs.base.clock import MonotonicClock
from sectorfs.base.config import ClientConfig
from sectorfs.client.files.file import File
from sectorfs.client.files.files import Files, open_files
from sectorfs.client.paths import Paths
from sectorfs.errors import SectorError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class BlockingClient:
    """Runs a client's coroutines for any thread. After a fork, get another from `shared_client`."""

    def __init__(self, config: ClientConfig) -> None:
        self._opened: concurrent.futures.Future[Files] = concurrent.futures.Future()
        self._closing = trio.Event()
        self._pid = os.getpid()
        self._thread = threading.Thread(
            target=lambda: trio.run(self._serve, config, clock=MonotonicClock()), daemon=True
        )
        self._thread.start()
        self.files = self._opened.result()
        self.paths = Paths(self.files.client)
        atexit.register(self._close)

    def run(
        self,
        function: Callable[Arguments, Awaitable[Result]],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Result:
        if self._pid != os.getpid():
            raise RuntimeError("this was opened before a fork: open it again in this process")
        work = functools.partial(function, *arguments, **options)
        return trio.from_thread.run(work, trio_token=self._token)

    def close_soon(self, file: File) -> None:
        async def close() -> None:
            with contextlib.suppress(SectorError):
                await file.close()

        if self._pid == os.getpid() and not self._closing.is_set():
            self._token.run_sync_soon(trio.lowlevel.spawn_system_task, close)

    async def _serve(self, config: ClientConfig) -> None:
        self._token = trio.lowlevel.current_trio_token()
        try:
            async with open_files(config) as files:
                self._opened.set_result(files)
                await self._closing.wait()
        except Exception as error:
            if self._opened.done():
                raise
            self._opened.set_exception(error)

    def _close(self) -> None:
        if self._pid == os.getpid() and self._thread.is_alive():
            self._token.run_sync_soon(self._closing.set)
            self._thread.join()


_clients: dict[tuple[int, str], BlockingClient] = {}
_opening: dict[tuple[int, str], threading.Lock] = {}


def shared_client(config: ClientConfig) -> BlockingClient:
    """This process's client for a cluster, which is opened at the first call."""
    key = os.getpid(), repr(config)
    with _opening.setdefault(key, threading.Lock()):
        if key not in _clients:
            _clients[key] = BlockingClient(config)
        return _clients[key]
