"""The tree as a standing job sees it: the master hears of each name before it is read."""

import os
import stat
from collections.abc import Awaitable, Callable, Iterable
from typing import NoReturn

from sectorfs.errors import Fenced, SectorError, quoted
from sectorfs.protocol.jobs import SpecRun
from sectorfs.protocol.namespace import ROOT_INO, Attr, Lookup, ReadLink
from sectorfs.protocol.pipelines import FindUnsettled, WatchedNames, WatchKind, WatchNames
from sphered.jobs.concurrency import Once
from sphered.jobs.digests import digest
from sphered.jobs.matching import JobPaths

MAX_SYMLINKS = 40  # in one path, as in Linux
PER_REQUEST = 8192


class WatchedPaths(JobPaths):
    """Has the master start another round when anything that was looked at changes."""

    def __init__(
        self, plain: JobPaths, run: SpecRun, postpone: Callable[[str], Awaitable[NoReturn]]
    ) -> None:
        """`postpone` ends the round with no result, for the reason that it is given."""
        super().__init__(plain.client, plain.caller, plain.mounts, run.spec)
        self._postpone = postpone
        self._plain = plain
        self._run = run.id
        self._told: set[WatchedNames] = set()
        self._steps: Once[tuple[Attr, bytes]] = Once()

    @property
    def unwatched(self) -> JobPaths:
        return self._plain

    async def will_read(self, names: Iterable[WatchedNames]) -> None:
        new = list(set(names) - self._told)
        for start in range(0, len(new), PER_REQUEST):
            await self.client.call(WatchNames(self._run, new[start : start + PER_REQUEST]))
        self._told.update(new)

    async def will_write(self, folder: int, name: bytes) -> None:
        await self.client.call(WatchNames(self._run, outputs=[(folder, name)]))

    async def unsettled(self, versions: Iterable[tuple[int, int]]) -> set[int]:
        files, found = list(versions), set()
        for start in range(0, len(files), PER_REQUEST):
            request = FindUnsettled(self._run, files[start : start + PER_REQUEST])
            found.update(await self.client.call(request))
        return found

    async def require_settled(self, files: Iterable[tuple[bytes, int, int]]) -> None:
        files = list(files)
        if unsettled := await self.unsettled((ino, version) for _, ino, version in files):
            name = next(name for name, ino, _ in files if ino in unsettled)
            await self._postpone(f"{quoted(name)} is being written")

    async def stat(self, path: bytes | str, *, follow: bool = True, start: int = ROOT_INO) -> Attr:
        if start == ROOT_INO:
            try:
                await self._watch_path(os.fsencode(path))
            except Fenced:
                raise
            except SectorError:
                pass  # the name that failed is watched, and the real lookup says what is wrong
        return await super().stat(path, follow=follow, start=start)

    async def _watch_path(self, path: bytes) -> None:
        """Watches every name that resolving the path passes, also behind symlinks."""
        ahead, folders, followed = path.split(b"/")[::-1], [ROOT_INO], 0
        while ahead and followed <= MAX_SYMLINKS:
            name = ahead.pop()
            if name == b"..":
                folders = folders[:-1] or folders
            elif name not in (b"", b"."):
                attr, target = await self._step(folders[-1], name)
                if not stat.S_ISLNK(attr.mode):
                    folders.append(attr.ino)
                    continue
                if target.startswith(b"/"):
                    mounts = (m for m in self.mounts if (target + b"/").startswith(m + b"/"))
                    if (mount := next(mounts, None)) is None:
                        return
                    folders, target = [ROOT_INO], target[len(mount) :]
                ahead += target.split(b"/")[::-1]
                followed += 1

    async def _step(self, folder: int, name: bytes) -> tuple[Attr, bytes]:
        """What a name leads to, and its target if that is a symlink."""

        async def look_up() -> tuple[Attr, bytes]:
            await self.will_read([WatchedNames(folder, WatchKind.NAME, name)])
            attr = await self.client.call(Lookup(self.caller, folder, name))
            if not stat.S_ISLNK(attr.mode):
                return attr, b""
            return attr, await self.client.call(ReadLink(self.caller, attr.ino))

        return await self._steps.get(digest(folder, name), look_up)
