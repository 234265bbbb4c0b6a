"""The inode flags that `lsattr` shows and `chattr` sets."""

import errno

from sectorfs.client.changes.tree import LoggedTree
from sectorfs.client.files.files import Files
from sectorfs.errors import SectorError
from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.ops.lock_guard import LockGuard
from sectorfs.mount.virtual.views import is_virtual, require_real
from sectorfs.protocol.namespace import PROTECTED, SetAttr
from sectorfs.protocol.sessions import Caller


class FlagOps:
    """Reads and sets the flags. The kernel does not act on them, so the master does."""

    def __init__(
        self, files: Files, changes: LoggedTree, caches: MountCaches, lock_guard: LockGuard
    ) -> None:
        self._files = files
        self._changes = changes
        self._caches = caches
        self._lock_guard = lock_guard

    async def get(self, caller: Caller, ino: int) -> int:
        if is_virtual(ino):
            return 0
        return (await self._caches.attr(caller, ino)).attr.flags & PROTECTED

    async def set(self, caller: Caller, ino: int, flags: int, pid: int) -> None:
        require_real(ino)
        if flags & ~PROTECTED:
            raise SectorError(errno.EOPNOTSUPP)
        await self._lock_guard.check_change(pid)
        await self._changes.commit(ino, whole=False)
        try:
            await self._files.set_attr(SetAttr(caller, ino, flags=flags))
        finally:
            self._caches.attr_changed(ino)
