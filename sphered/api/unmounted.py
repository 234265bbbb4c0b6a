"""`.jobs` through the client, for where there is no mount."""

import contextlib
import errno
import os
import stat
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
import trio

from sectorfs.base.config import ClientConfig
from sectorfs.client.blocking import shared_client
from sectorfs.client.paths import NameInFolder, Paths, local_umask
from sectorfs.errors import SectorError
from sectorfs.protocol.namespace import (
    JOBS_INO,
    Attr,
)
from sphered.api.spool_folder import FileStat, SpoolFolder
from sphered.model.retries import JOB_RETRIES

Result = TypeVar("Result")

READ_TRIES = 10  # result files are replaced while a job runs


class UnmountedSpool(SpoolFolder):
    """Reaches `.jobs` with the user's credentials, through a client in this process."""

    def __init__(self, config: ClientConfig) -> None:
        super().__init__(config.mount)
        self._client = shared_client(config)
        self._paths = Paths(self._client.paths.client, self._client.paths.caller, retry=JOB_RETRIES)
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
            return await self._paths.read(ino, what=f"reading {self.shown(name)}")

        for _ in range(READ_TRIES - 1):
            try:
                return self._run(read)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return self._run(read)

    def xattrs(self, name: str) -> dict[bytes, bytes]:
        async def fetch() -> dict[bytes, bytes]:
            return await self._paths.xattrs((await self._stat(name)).ino)

        return self._run(fetch)

    def rename(self, name: str, new_name: str, *, replace: bool = True) -> None:
        async def rename() -> None:
            old, new = await self._entry(name), await self._entry(new_name)
            # A long-lived process may have changed its umask, which a job's output follows.
            caller = msgspec.structs.replace(self._paths.caller, umask=local_umask())
            await Paths(self._paths.client, caller).rename(old, new, replace=replace)

        self._run(rename)

    def remove(self, name: str) -> bool:
        async def remove() -> None:
            await self._paths.remove(await self._entry(name))

        with contextlib.suppress(FileNotFoundError):
            self._run(remove)
            return True
        return False

    def make_private_folder(self, name: str) -> None:
        self._run(lambda: self._paths.make_folder(NameInFolder(JOBS_INO, os.fsencode(name)), 0o700))

    def remove_folder(self, name: str) -> None:
        async def remove() -> None:
            folder = (await self._stat(name)).ino
            for file in await self._files_in(folder):
                await self._paths.remove(NameInFolder(folder, os.fsencode(file)))
            await self._paths.remove(await self._entry(name), folder=True)

        with contextlib.suppress(OSError):
            self._run(remove)

    def _create(self, name: str, content: bytes, xattrs: dict[bytes, bytes]) -> None:
        async def create() -> None:
            folder, last = await self._entry(name)
            what = f"writing to {self.shown('')}"
            made = await self._paths.write(folder, last, content, mode=0o600, what=what)
            for key, value in xattrs.items():
                await self._paths.set_xattr(made.ino, key, value)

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

    async def _entry(self, name: str) -> NameInFolder:
        folder, last = os.path.split(name)
        parent = (await self._stat(folder)).ino if folder else JOBS_INO
        return NameInFolder(parent, os.fsencode(last))

    async def _files_in(self, folder: int) -> list[str]:
        entries = self._paths.entries(folder)
        return [os.fsdecode(each.name) async for each in entries if stat.S_ISREG(each.attr.mode)]
