"""Making sure that the master decides every rename.

The kernel looks up a rename's two names one after the other. If both lead to one inode, it takes
them for hard links and reports success without asking us. They also do when another mount makes
the same rename between the two lookups, and then both mounts would have claimed the file.

A lookup does not say what it is for. So while a call may hold an inode by a name that it has lost,
a lookup of its new name gets a stand-in: the same attributes, with an inode number of its own. A
rename then reaches the master, which goes by the names. Any request about the stand-in gets ESTALE,
on which the kernel repeats the call and finds the real inode.
"""

import errno
import itertools
import math
from dataclasses import dataclass
from typing import NoReturn

import pyfuse3
import trio
from msgspec.structs import replace

from sectorfs.client.session.client import Client
from sectorfs.errors import SectorError
from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.cache.dentries import DentrySnapshot, has_links
from sectorfs.mount.cache.metadata import ExpiringMap, Name
from sectorfs.mount.kernel.callers import is_opening
from sectorfs.protocol.namespace import FIRST_VIRTUAL_INO, Attr, Lookup
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller

PLACEHOLDER_INOS = range(
    FIRST_VIRTUAL_INO // 2, FIRST_VIRTUAL_INO
)  # the master never gets this far
LINKS_CHECKED = 8  # the latest. A name that we hear has changed counts as the very latest
FALLING_ASLEEP_SECONDS = 1.0  # for a caller that has sent its request, on a busy host


@dataclass(slots=True)
class _Retry:
    """A call that the kernel repeats because it used a stand-in. So it is not a rename."""

    name: Name
    until: float
    found: int = 0  # the inode, once it has looked the name up again


class PlaceholderInodes:
    def __init__(self, client: Client, caches: MountCaches) -> None:
        self._client = client
        self._caches = caches
        self._numbers = iter(PLACEHOLDER_INOS)
        self._given: dict[int, tuple[Name, list[trio.Event]]] = {}  # until the kernel forgets them
        self._retries: ExpiringMap[int, _Retry | None] = ExpiringMap(CACHE_SECONDS)  # by thread

    async def choose(
        self, caller: Caller, thread: int, name: Name, attr: Attr, arrived: DentrySnapshot
    ) -> Attr | None:
        """The stand-in for a lookup that has found `attr`, if it needs one."""
        if self._is_retry(thread, name, attr.ino):
            return None
        suspect_aliases = self._caches.dentries.suspect_aliases(name, attr, arrived)
        lost = list(itertools.islice(suspect_aliases, LINKS_CHECKED))
        if lost and has_links(attr):
            lost = await self._lost_among(caller, lost, attr.ino)
            if not lost:
                self._caches.dentries.confirm(attr)
        if not lost:
            return None
        drops = [self._caches.drop_name(each, attr.ino) for each in lost]
        if await _is_opening(thread):
            return None
        number = next(self._numbers)
        self._given[number] = name, drops
        return replace(attr, ino=number)

    async def refuse(self, ino: int, thread: int) -> NoReturn:
        """Answers a request about a stand-in."""
        if ino in self._given:
            name, drops = self._given[ino]
            with trio.move_on_after(CACHE_SECONDS):
                for dropped in drops:
                    await dropped.wait()
            now = trio.current_time()
            self._retries.put(thread, _Retry(name, now + CACHE_SECONDS), now)
        raise pyfuse3.FUSEError(errno.ESTALE)

    def forget(self, ino: int) -> None:
        self._given.pop(ino, None)

    def _is_retry(self, thread: int, name: Name, ino: int) -> bool:
        """The kernel repeats a call only once, so a second stand-in would fail it."""
        if not (retry := self._retries.get(thread, None)) or trio.current_time() > retry.until:
            return False
        if name == retry.name and retry.found in (0, ino):
            retry.found = ino
            return True
        if retry.found:
            retry.until = -math.inf
        return False

    async def _lost_among(self, caller: Caller, names: list[Name], ino: int) -> list[Name]:
        lost = []

        async def check(name: Name) -> None:
            try:
                if (await self._client.call(Lookup(caller, *name))).ino != ino:
                    lost.append(name)
            except SectorError as error:
                if error.errno != errno.EACCES:  # then this caller cannot be renaming it
                    lost.append(name)

        async with trio.open_nursery() as nursery:
            for name in names:
                nursery.start_soon(check, name)
        return lost


async def _is_opening(thread: int) -> bool:
    """An open with O_PATH would keep its stand-in, since it asks nothing more. /proc tells of a
    caller's system call only if we may trace it, so it cannot be relied on to find renames."""
    with trio.move_on_after(FALLING_ASLEEP_SECONDS):
        while (answer := is_opening(thread)) is None:
            await trio.sleep(0.001)
        return answer
    return False
