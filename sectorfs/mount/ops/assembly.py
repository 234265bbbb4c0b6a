"""Building a mount's handlers. Nothing here mounts, so tests can call the handlers directly."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import pyfuse3
import trio

from sectorfs.client.changes.tree import LoggedTree
from sectorfs.client.files.files import Files
from sectorfs.mount.cache.coherence import MountCaches
from sectorfs.mount.cache.lookups import LookupPrefetcher
from sectorfs.mount.cache.readers import ReadPrefetcher
from sectorfs.mount.cache.walks import WalkPrefetcher
from sectorfs.mount.kernel.interface import Kernel
from sectorfs.mount.ops.files import FileOps
from sectorfs.mount.ops.flags import FlagOps
from sectorfs.mount.ops.folders import FolderOps
from sectorfs.mount.ops.hooked import HookedOps
from sectorfs.mount.ops.lock_guard import LockGuard
from sectorfs.mount.ops.namespace import NamespaceOps
from sectorfs.mount.ops.placeholders import PLACEHOLDER_INOS, PlaceholderInodes
from sectorfs.mount.ops.renames import RenameOps
from sectorfs.mount.ops.xattrs import XattrOps
from sectorfs.mount.virtual.views import VirtualInodes


class MountHandlers(NamedTuple):
    operations: pyfuse3.Operations  # for the requests that pyfuse3 passes on
    hooked: HookedOps  # for those that it does not
    caches: MountCaches  # for the master's `Invalidate`. Call its `start` once the kernel is there
    changes: LoggedTree  # call its `close` before the session ends


def build_handlers(
    files: Files, kernel: Kernel, nursery: trio.Nursery, *, sync: bool = False
) -> MountHandlers:
    """`sync` is the mount option of that name."""
    changes = LoggedTree(files, nursery, sync=sync)
    caches = MountCaches(files, changes, kernel, nursery)
    lock_guard = LockGuard(files, kernel, caches)
    views = VirtualInodes(files)
    placeholders = PlaceholderInodes(files.client, caches)
    walks = WalkPrefetcher(files.client)
    lookups = LookupPrefetcher(files.client, caches.metadata, walks)
    readers = ReadPrefetcher(files, caches, walks.listed)
    file_ops = FileOps(
        files, changes, kernel, caches, views, lock_guard, readers, nursery, sync=sync
    )
    operations = _gather(
        placeholders,
        file_ops,
        NamespaceOps(
            files, changes, kernel, caches, views, file_ops, placeholders, lock_guard, lookups
        ),
        RenameOps(changes, caches, views, lock_guard),
        FolderOps(changes, kernel, caches, views, walks, lookups),
        XattrOps(files, changes, kernel, caches, file_ops, lock_guard),
    )
    flags = FlagOps(files, changes, caches, lock_guard)
    hooked = HookedOps(files, kernel, caches, file_ops, flags, nursery)
    return MountHandlers(operations, hooked, caches, changes)


def _gather(placeholders: PlaceholderInodes, *parts: object) -> pyfuse3.Operations:
    """Makes one object of all the parts' methods that are marked with `@handler`."""
    operations = pyfuse3.Operations()
    operations.supports_dot_lookup = True  # by which the kernel resolves file handles
    for part in parts:
        for name, method in inspect.getmembers(part, lambda each: hasattr(each, "is_handler")):
            if "context" in inspect.signature(method).parameters and name != "statfs":
                method = _unless_placeholder(placeholders, method)
            setattr(operations, name, method)
    return operations


def _unless_placeholder(
    placeholders: PlaceholderInodes, method: Callable[..., Awaitable[Any]]
) -> Callable[..., Awaitable[Any]]:
    """Wraps a handler whose first argument is an inode, and whose last is the request's context."""

    def choose(ino: int, *arguments: Any) -> Awaitable[Any]:
        if ino in PLACEHOLDER_INOS:
            return placeholders.refuse(ino, arguments[-1].pid)
        return method(ino, *arguments)

    return choose
