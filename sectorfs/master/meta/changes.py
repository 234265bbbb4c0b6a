"""Change records: what each transaction did, for the parts of the master that must follow it.

The code that makes a change emits a record, and does not know who listens. A part subscribes in
one of two ways:

| Method            | Its handler runs                    | It may                               |
|-------------------|-------------------------------------|--------------------------------------|
| `subscribe`       | at once, inside the transaction     | write, and raise to refuse the call  |
| `subscribe_after` | once, when the transaction succeeds | update what it keeps in memory       |

The second kind never sees a record of work that was rolled back. Like all code that tells the
outside about stored state, it awaits `Store.synced` before it does so.

The `Inode...` records follow single rows, so they come in the middle of an operation. The others
come when the operation has left the tables consistent.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import msgspec

from sectorfs.master.meta.inode import Inode
from sectorfs.protocol.security import Policy
from sectorfs.protocol.sessions import Caller


class Actor(msgspec.Struct, frozen=True, gc=False):
    """The effective user who made a change, and the mount that it came through."""

    caller: Caller
    mount_point: bytes


class Change(msgspec.Struct, frozen=True, gc=False):
    """The base of all change records."""


class InodeCreated(Change, frozen=True):
    inode: Inode


class InodeUpdated(Change, frozen=True):
    """Its mode, owner, times, size, link count or any other column has changed."""

    before: Inode
    after: Inode


class InodeErased(Change, frozen=True):
    """Its row is gone. This follows the loss of its last name, once nobody uses it."""

    inode: Inode


class VersionsKept(Change, frozen=True):
    """So many old versions were stored for snapshots. They have no `InodeCreated`."""

    count: int


class EntryAdded(Change, frozen=True):
    """A name has come to lead to an inode: by a create, a hard link or a rename."""

    folder: int
    name: bytes
    inode: Inode
    actor: Actor
    moved_from: int | None = None  # the folder that a rename took it from, which may be `folder`


class EntryRemoved(Change, frozen=True):
    """A name no longer leads to an inode. An operation emits these before its `EntryAdded`."""

    folder: int
    name: bytes
    inode: Inode  # as it is afterwards, so `nlink` is 0 if this was its last name
    actor: Actor | None  # None if the master removed it by itself
    moved_to: int | None = None  # the folder that a rename took it to


class UnnamedFileLinked(Change, frozen=True):
    """A file that was made with no name is about to get its first, perhaps in another folder."""

    ino: int


class FolderTrashed(Change, frozen=True):
    """A folder is about to be removed, and `copy` is the one in the trash that will restore it."""

    ino: int
    copy: int


class XattrChanged(Change, frozen=True):
    """An extended attribute was set or removed."""

    ino: int
    name: bytes
    column: str = ""  # the inode's column that holds it, for one of Sector's own


class WriteBegan(Change, frozen=True):
    """A file was opened for writing, or is about to be truncated."""

    inode: Inode
    actor: Actor
    empties: bool = False  # none of the old content will stay


class ContentChanged(Change, frozen=True):
    """A file was written to or truncated. Compaction, which keeps the bytes, does not emit it."""

    inode: Inode


class WriteEnded(Change, frozen=True):
    """A writable handle was closed or lost with its session, or a truncation is complete.

    The file may still have other writers.
    """

    ino: int
    lost_writes: bool = False  # some of what was written may not have been committed


class LeaseRevoked(Change, frozen=True):
    """A lease was taken from its holder, so whatever the holder had buffered is lost."""

    ino: int


class SlicesMoved(Change, frozen=True):
    """Some of the file's bytes now lie in other extents. Its content and inode are as before."""

    ino: int


class SlicesDropped(Change, frozen=True):
    """Each of these extents has lost a slice, perhaps its last."""

    extents: tuple[bytes, ...]


class ExtentThinned(Change, frozen=True):
    """A durable extent has lost a slice and still has others, so it may hold dead space."""

    extent: bytes


class SnapshotListChanged(Change, frozen=True):
    """A snapshot was taken or dropped."""

    folder: int  # the `.snapshots` of its own folder
    others: tuple[int, ...]  # any other `.snapshots` that clients may have cached
    name: bytes


class HandleReturning(Change, frozen=True):
    """A client is about to get a handle back, whose file may have been removed meanwhile."""

    ino: int


class SessionResumed(Change, frozen=True):
    """A client has reconnected, and has named all the handles that it still holds."""

    session: bytes


class SessionEnded(Change, frozen=True):
    """Whatever belongs to the session must end in this transaction."""

    session: bytes


class SecurityPolicyChanged(Change, frozen=True):
    """A new policy from the security server is in force."""

    policy: Policy


AnyChange = TypeVar("AnyChange", bound=Change)


class ChangeFeed:
    """Carries change records to their subscribers.

    The store owns it, and tells it where transactions end. Emit through `Store.emit`.
    """

    def __init__(self) -> None:
        self.pending: list[Change] = []  # of the transaction that is open
        self.handlers: dict[type[Change], list[Callable[[Any], object]]] = {}
        self._after: dict[type[Change], list[Callable[[list[Any]], object]]] = {}

    def subscribe(self, kind: type[AnyChange], handler: Callable[[AnyChange], object]) -> None:
        """Calls `handler` with each record of this kind, inside the transaction that emits it.

        Handlers run in the order in which they subscribed.
        """
        self.handlers.setdefault(kind, []).append(handler)

    @contextlib.contextmanager
    def subscribed(
        self, kinds: Collection[type[Change]], handler: Callable[[Any], object]
    ) -> Iterator[None]:
        """Like `subscribe`, until the block ends."""
        for kind in kinds:
            self.subscribe(kind, handler)
        try:
            yield
        finally:
            for kind in kinds:
                self.handlers[kind].remove(handler)

    def subscribe_after(
        self, kinds: Collection[type[Change]], handler: Callable[[list[Any]], object]
    ) -> None:
        """Calls `handler` once after each successful transaction that has records of these kinds.

        It gets those records in order, and must not raise.
        """
        for kind in kinds:
            self._after.setdefault(kind, []).append(handler)

    def publish(self) -> None:
        """The outermost transaction has succeeded."""
        batches: dict[Callable[[list[Any]], object], list[Change]] = {}
        for change in self.pending:
            for handler in self._after.get(type(change), ()):
                batches.setdefault(handler, []).append(change)
        self.pending = []
        for handler, changes in batches.items():
            handler(changes)
