"""Making sure that the master decides every rename.

What the kernel does: it looks up a rename's two names one after the other. If both lead to one
inode, it takes them for hard links and reports success without asking the mount. But they also lead
to one inode when another mount makes the same rename between the two lookups. Both programs would
then believe that they had claimed the file, which breaks maildirs and work queues.

The rule is that while a call may hold an inode by a name that it has lost (see `cache.dentries`), a
lookup of its new name does not get that inode. It gets a *placeholder*: the same attributes, under
an inode number of its own. A rename then reaches the master, which goes by the names.

A lookup does not say what it is for, so other calls get placeholders too. Any request about one is
refused with ESTALE, on which the kernel repeats the whole call and finds the real inode.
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
from sectorfs.mount.cache.protocol import FALLING_ASLEEP_SECONDS, POLL_SECONDS
from sectorfs.mount.kernel.callers import is_opening
from sectorfs.protocol.namespace import FIRST_VIRTUAL_INO, Attr, Lookup
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller

# The master's own numbers never get this far.
PLACEHOLDER_INOS = range(FIRST_VIRTUAL_INO // 2, FIRST_VIRTUAL_INO)
# How many of an inode's newest held names are checked. One known to have changed counts as newest.
LINKS_CHECKED = 8


@dataclass(slots=True)
class _RepeatedCall:
    """A call that the kernel repeats because it used a placeholder. So it is not a rename."""

    name: Name
    until: float
    found: int = 0  # the inode, once it has looked the name up again


class PlaceholderInodes:
    """Gives placeholders to lookups, and refuses the requests that use them."""

    def __init__(self, client: Client, caches: MountCaches) -> None:
        self._client = client
        self._caches = caches
        self._numbers = iter(PLACEHOLDER_INOS)
        # Each one's name, and the drops of the lost names, until the kernel forgets it.
        self._given: dict[int, tuple[Name, list[trio.Event]]] = {}
        self._retries: ExpiringMap[int, _RepeatedCall | None] = ExpiringMap(
            CACHE_SECONDS
        )  # by thread

    async def choose(
        self, caller: Caller, thread: int, name: Name, attr: Attr, arrived: DentrySnapshot
    ) -> Attr | None:
        """Returns a placeholder for a lookup that has found `attr`, or None if it needs none."""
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
        """Fails a request about a placeholder, once the kernel has dropped the lost names."""
        if ino in self._given:
            name, drops = self._given[ino]
            with trio.move_on_after(CACHE_SECONDS):
                for dropped in drops:
                    await dropped.wait()
            now = trio.current_time()
            self._retries.put(thread, _RepeatedCall(name, now + CACHE_SECONDS), now)
        raise pyfuse3.FUSEError(errno.ESTALE)

    def forget(self, ino: int) -> None:
        self._given.pop(ino, None)

    def _is_retry(self, thread: int, name: Name, ino: int) -> bool:
        """The kernel repeats a call only once, so a second placeholder would fail it."""
        if not (retry := self._retries.get(thread, None)) or trio.current_time() > retry.until:
            return False
        if name == retry.name and retry.found in (0, ino):
            retry.found = ino
            return True
        if retry.found:
            retry.until = -math.inf
        return False

    async def _lost_among(self, caller: Caller, names: list[Name], ino: int) -> list[Name]:
        """Asks the master which of these hard links no longer lead to the inode."""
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
    """An open gets no placeholder, because with O_PATH it would ask nothing more and keep it. /proc
    shows a caller's system call only if the mount may trace it, so it cannot be relied on to find
    the renames instead."""
    with trio.move_on_after(FALLING_ASLEEP_SECONDS):
        while (answer := is_opening(thread)) is None:
            await trio.sleep(POLL_SECONDS)
        return answer
    return False
