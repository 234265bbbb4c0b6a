"""`.jobs` through the client, for where there is no mount."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
import trio

from sectorfs.base.config import ClientConfig
from sectorfs.client.blocking import shared_client
from sectorfs.client.paths import local_umask
from sectorfs.errors import SectorError
from sectorfs.protocol.namespace import (
    JOBS_INO,
    RENAME_NOREPLACE,
    Attr,
    GetXattr,
    ListXattrs,
    MakeNode,
    Remove,
    Rename,
    SetXattr,
)
from sphered.api.spool_folder import FileStat, SpoolFolder
from sphered.jobs.patience import outlast

Result = TypeVar("Result")

READ_TRIES = 10  # result files are replaced while a job runs


class UnmountedSpool(SpoolFolder):
    def __init__(self, config: ClientConfig) -> None:
        super().__init__(config.mount)
        self._client = shared_client(config)
        self._paths = self._client.paths
        self._call = self._paths.client.call
        self._caller = self._paths.caller
        # Ctrl-C ends the wait for a call and not the call, and the next must not overtake that.
        self._turn = trio.Lock()

    def files(self) -> list[str]:
        return self._run(lambda: self._files_in(JOBS_INO))

    def stat(self, name: str) -> FileStat | None:
        with contextlib.suppress(FileNotFoundError):
            found = self._run(lambda: self._stat(name))
            return FileStat(found.uid, found.ino, found.mtime)
        return None

    def read(self, name: str) -> bytes:
        async def read() -> bytes:
            ino = (await self._stat(name)).ino
            return await outlast(f"reading {self.shown(name)}", lambda: self._paths.read(ino))

        for _ in range(READ_TRIES - 1):
            try:
                return self._run(read)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return self._run(read)

    def xattrs(self, name: str) -> dict[bytes, bytes]:
        async def fetch() -> dict[bytes, bytes]:
            ino = (await self._stat(name)).ino
            keys = await self._call(ListXattrs(self._caller, ino))
            return {key: await self._call(GetXattr(self._caller, ino, key)) for key in keys}

        return self._run(fetch)

    def rename(self, name: str, new_name: str, *, replace: bool = True) -> None:
        async def rename() -> None:
            old, new = await self._entry(name), await self._entry(new_name)
            # A long-lived process may have changed its umask, which a job's output follows.
            caller = msgspec.structs.replace(self._caller, umask=local_umask())
            await self._call(Rename(caller, *old, *new, 0 if replace else RENAME_NOREPLACE))

        self._run(rename)

    def remove(self, name: str) -> bool:
        async def remove() -> None:
            await self._call(Remove(self._caller, *await self._entry(name)))

        with contextlib.suppress(FileNotFoundError):
            self._run(remove)
            return True
        return False

    def make_private_folder(self, name: str) -> None:
        request = MakeNode(self._caller, JOBS_INO, os.fsencode(name), stat.S_IFDIR | 0o700)
        self._run(lambda: self._call(request))

    def remove_folder(self, name: str) -> None:
        async def remove() -> None:
            folder = (await self._stat(name)).ino
            for file in await self._files_in(folder):
                await self._call(Remove(self._caller, folder, os.fsencode(file)))
            await self._call(Remove(self._caller, *await self._entry(name), folder=True))

        with contextlib.suppress(OSError):
            self._run(remove)

    def _create(self, name: str, content: bytes, xattrs: dict[bytes, bytes]) -> None:
        async def create() -> None:
            folder, last = await self._entry(name)
            write = functools.partial(self._paths.write, folder, last, content, mode=0o600)
            made = await outlast(f"writing to {self.shown('')}", write)
            for key, value in xattrs.items():
                await self._call(SetXattr(self._caller, made.ino, key, value))

        self._run(create)

    def _run(self, work: Callable[[], Awaitable[Result]]) -> Result:
        async def in_turn() -> Result:
            async with self._turn:
                return await work()

        try:
            return self._client.run(in_turn)
        except SectorError as error:
            raise OSError(error.errno, str(error)) from None

    async def _stat(self, name: str) -> Attr:
        return await self._paths.stat(name, follow=False, start=JOBS_INO)

    async def _entry(self, name: str) -> tuple[int, bytes]:
        folder, last = os.path.split(name)
        return (await self._stat(folder)).ino if folder else JOBS_INO, os.fsencode(last)

    async def _files_in(self, folder: int) -> list[str]:
        entries = self._paths.entries(folder)
        return [os.fsdecode(each.name) async for each in entries if stat.S_ISREG(each.attr.mode)]
