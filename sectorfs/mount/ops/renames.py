"""The handlers that take a name away: unlink, rmdir and rename."""

import errno

import trio
from msgspec.structs import replace
from pyfuse3 import RequestContext

from sectorfs.client.changes.tree import LoggedTree
from sectorfs.errors import SectorError
from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.cache.metadata import Name
from sectorfs.mount.kernel.callers import caller_of, writer_of
from sectorfs.mount.ops.copiers import refuse_copier
from sectorfs.mount.ops.handlers import handler
from sectorfs.mount.ops.lock_guard import LockGuard
from sectorfs.mount.virtual.views import VirtualInodes, is_virtual, require_real
from sectorfs.protocol.namespace import JOBS_INO, RENAME_EXCHANGE, Remove, Rename


class RenameOps:
    """After the reply, the kernel makes the same change to its cached names, which may be out of
    date. So these handlers also record what the kernel then holds."""

    def __init__(
        self, changes: LoggedTree, caches: MountCaches, views: VirtualInodes, lock_guard: LockGuard
    ) -> None:
        self._changes = changes
        self._views = views
        self._metadata = caches.metadata
        self._dentries = caches.dentries
        self._check_change = lock_guard.check_change

    @handler
    async def unlink(self, parent: int, name: bytes, context: RequestContext) -> None:
        if is_virtual(parent):
            await self._views.remove(caller_of(context), parent, name)
            return
        await self._check_change(context.pid)
        await self._remove(Remove(caller_of(context), parent, name))

    @handler
    async def rmdir(self, parent: int, name: bytes, context: RequestContext) -> None:
        await self._check_change(context.pid)
        refuse_copier(parent, name, context.pid)
        await self._remove(Remove(caller_of(context), parent, name, folder=True))

    @handler
    async def rename(
        self,
        parent: int,
        name: bytes,
        new_parent: int,
        new_name: bytes,
        flags: int,
        context: RequestContext,
    ) -> None:
        await self._check_change(context.pid)
        caller = writer_of(context) if JOBS_INO in (parent, new_parent) else caller_of(context)
        await self._rename(Rename(caller, parent, name, new_parent, new_name, flags))

    async def _remove(self, request: Remove) -> None:
        require_real(request.parent)
        name = (request.parent, request.name)
        ino = self._metadata.ino_of(name)
        try:
            await self._changes.remove(replace(request, cached=ino) if request.folder else request)
        finally:
            self._metadata.moved_here([name], [ino], trio.current_time())
        self._follow(ino, name, None)

    async def _rename(self, request: Rename) -> None:
        require_real(request.parent, request.new_parent)
        old, new = (request.parent, request.name), (request.new_parent, request.new_name)
        inos = [self._metadata.ino_of(old), self._metadata.ino_of(new)]
        exchange = request.flags == RENAME_EXCHANGE
        cached = self._cached_as(old), self._cached_as(new) if exchange else 0
        request = request if request.flags else replace(request, replaced=inos[1])
        # As on ext4, a crash must not leave an empty file in the place of a whole one.
        await self._changes.commit(inos[0], whole=bool(inos[1]))
        try:
            await self._changes.rename(replace(request, cached=cached))
        except SectorError as error:
            if error.errno != errno.ESTALE or not any(cached):
                raise
            # An entry keeps its time-out when it moves, so the new name would lead to the wrong
            # file. The kernel cannot drop it now, since this call has the folder's lock.
            await trio.sleep_until(max(map(self._metadata.cached_until, (old, new))))
            await self._changes.rename(request)
        finally:
            self._metadata.moved_here([old, new], inos, trio.current_time())
        self._follow(inos[0], old, new)
        self._follow(inos[1], new, old if exchange else None)

    def _cached_as(self, name: Name) -> int:
        """Returns the inode that the kernel takes the name for without asking, or 0."""
        is_cached = self._metadata.cached_until(name) > trio.current_time()
        return self._metadata.ino_of(name) if is_cached else 0

    def _follow(self, ino: int, name: Name, new_name: Name | None) -> None:
        """Records that the kernel moves the inode's name, or removes it if there is no new one."""
        self._dentries.moved(ino, name, new_name)
        if new_name:
            self._metadata.renamed_to(new_name, ino, trio.current_time())
