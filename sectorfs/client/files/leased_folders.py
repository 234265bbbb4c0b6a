"""Creating files without a round trip, in folders that this client has just made.

The master leases a new folder to the client that made it. That client knows every name in the
folder, so it can answer a lookup of a missing name itself. It can also create a file from a spare,
and send the name later, with the file's first commit. Any request that could notice a missing name
sends the deferred names first, so no other part of the client needs to know about them.
"""

import errno
import stat
import time
from dataclasses import dataclass, field
from typing import Any

import trio
from msgspec.structs import replace

from sectorfs.client.files.spares import SparePool
from sectorfs.client.files.writer import FileWriter
from sectorfs.client.session.client import Client
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import INDEX_SUFFIX
from sectorfs.protocol.files import Commit, Create, Opened, PendingName
from sectorfs.protocol.leased_folders import CloseAndRelease, MakeFolder, NameSpare, OpenSpares
from sectorfs.protocol.namespace import MAX_NAME, Attr, Link, MakeNode, Rename, SetAttr, SetXattr
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller
from sectorfs.wire.messages import Request
from sectorfs.wire.rpc import Connection

CHECK_SECONDS = 0.25
IDLE_SECONDS = 3.0  # after which a lease goes back, so that nobody has to recall it
MOST_NAMES = 1 << 17  # of one folder
_NEED_NO_NAMES = (Commit, NameSpare, OpenSpares, CloseAndRelease)


@dataclass(slots=True)
class _FolderLease:
    caller: Caller
    spare_gid: int | None
    used: float
    names: set[bytes] = field(default_factory=set)  # every name ever made in it, even if removed


class LeasedFolders:
    """The folder leases that this client holds, and the new files whose names are deferred."""

    def __init__(self, client: Client, nursery: trio.Nursery) -> None:
        self._client = client
        self._nursery = nursery
        self._spares = SparePool(client)
        self._leases: dict[int, _FolderLease] = {}
        self._ended: set[int] = set()  # folders whose leases go back once their files have names
        self._recalled: dict[object, set[int]] = {}  # recalls that may overtake a MakeFolder
        self._unnamed: set[FileWriter] = set()
        self._refused: set[FileWriter] = set()  # open files whose names the master would not take
        self._naming = trio.Lock()
        self._expiring = False
        client.session.on_connected.append(self._end_all)

    async def make_folder(self, request: MakeFolder) -> Attr:
        connection = self._client.session.connection
        recalled = self._recalled[key := object()] = set()
        try:
            made = await self._client.call(request)
        finally:
            del self._recalled[key]
        if made.leased:
            ino = made.attr.ino
            self._leases[ino] = _FolderLease(request.caller, made.spare_gid, trio.current_time())
            if ino in recalled or connection is not self._client.session.connection:
                self._end(ino)
            self._client.before_request = self._before_request
            if not self._expiring:
                self._expiring = True
                self._nursery.start_soon(self._expire_in_background)
        return made.attr

    def is_absent(self, folder: int, name: bytes) -> bool:
        """Whether the name is certainly missing: we hold the lease, and the session still lives."""
        lease = self._leases.get(folder)
        if lease is None or name in lease.names or len(name) > MAX_NAME:
            return False
        welcome = self._client.session.welcome
        seconds = min(welcome.timeout / 2, CACHE_SECONDS) if welcome else 0.0
        return trio.current_time() < self._client.last_answered + seconds

    async def create(self, request: Create) -> tuple[Opened, PendingName] | None:
        """Makes the file from a spare, if it can. Call `defer_name` next, before any await."""
        if not self._can_use_spare(request):
            return None
        await self._spares.ensure(request.caller, request.parent)
        if not self._can_use_spare(request):
            return None
        gid = self._leases[request.parent].spare_gid
        self._note_name(request.parent, request.name)
        spare, now, mode = self._spares.take(request.caller), time.time_ns(), request.mode & 0o777
        assert spare.lease
        attr = replace(
            spare.attr, mode=stat.S_IFREG | mode, nlink=1, gid=gid, atime=now, mtime=now, ctime=now
        )
        opened = Opened(spare.handle, attr, spare.layout, replace(spare.lease, attr=attr))
        return opened, PendingName(request.caller, request.parent, request.name, mode, now)

    def defer_name(self, writer: FileWriter, name: NameSpare) -> None:
        writer.unnamed = name
        self._unnamed.add(writer)

    def closed(self, writer: FileWriter) -> None:
        if writer.unnamed:
            self._end(writer.unnamed.naming.parent)
            writer.unnamed = None
        self._unnamed.discard(writer)
        self._refused.discard(writer)

    def recall(self, ino: int) -> bool:
        """Starts to give a folder's lease back. Returns False if `ino` is no leased folder."""
        for recalled in self._recalled.values():
            recalled.add(ino)
        self._end(ino)
        if is_ours := ino in self._ended:
            self._nursery.start_soon(self._release_ended)
        return is_ours

    async def send_names(self) -> None:
        """Sends all deferred names. It raises nothing: a file's own flush reports a failure."""
        self._unnamed = {writer for writer in self._unnamed if writer.unnamed}
        if self._unnamed:
            async with self._naming, trio.open_nursery() as nursery:
                for writer in self._unnamed:
                    nursery.start_soon(self._send_name, writer)

    async def require_names(self, folder: int) -> None:
        for writer in self._unnamed | self._refused:
            if writer.unnamed and writer.unnamed.naming.parent == folder:
                try:
                    await writer.name()
                except SectorError as error:
                    raise SectorError(errno.EIO, f"a new file has no name: {error}") from error

    def _can_use_spare(self, request: Create) -> bool:
        if not self.is_absent(request.parent, request.name):
            return False
        lease = self._leases[request.parent]
        return (
            lease.spare_gid is not None
            and request.caller == lease.caller
            and request.write
            and not request.mode & (stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX)
            # A file and its index go to the same slaves, so the master must place the second.
            and not request.name.endswith(INDEX_SUFFIX)
            and request.name + INDEX_SUFFIX not in lease.names
        )

    async def _before_request(self, request: Request[Any]) -> None:
        if isinstance(request, _NEED_NO_NAMES):
            return
        match request:
            case Create() | MakeNode() | MakeFolder() | Link():
                self._note_name(request.parent, request.name)
            case Rename():
                self._note_name(request.new_parent, request.new_name)
            case SetAttr() | SetXattr():  # it may change who can add files, and how
                self._end(request.ino)
        self._client.releases.send_soon()
        await self.send_names()

    def _note_name(self, folder: int, name: bytes) -> None:
        if lease := self._leases.get(folder):
            lease.names.add(name)
            lease.used = trio.current_time()
            if len(lease.names) >= MOST_NAMES:
                self._end(folder)

    def _end(self, folder: int) -> None:
        if self._leases.pop(folder, None):
            self._ended.add(folder)

    async def _end_all(self, _: Connection) -> None:
        """No recall arrives while there is no connection."""
        for folder in list(self._leases):
            self._end(folder)

    async def _send_name(self, writer: FileWriter) -> None:
        if request := writer.unnamed:
            try:
                await writer.name()
            except SectorError as error:
                self._end(request.naming.parent)
                if error.errno not in (errno.EIO, errno.EBUSY) and writer in self._unnamed:
                    self._unnamed.remove(writer)
                    self._refused.add(writer)

    async def _release_ended(self) -> None:
        await self.send_names()
        waiting = {each.unnamed.naming.parent for each in self._unnamed if each.unnamed}
        free, self._ended = self._ended - waiting, self._ended & waiting
        if free:
            self._client.releases.add([], list(free))
            self._client.releases.send_soon()

    async def _expire_in_background(self) -> None:
        while self._leases or self._ended or self._spares:
            await trio.sleep(CHECK_SECONDS)
            self._spares.close_old()
            long_ago = trio.current_time() - IDLE_SECONDS
            for folder in [ino for ino, lease in self._leases.items() if lease.used < long_ago]:
                self._end(folder)
            await self._release_ended()
        self._expiring = False
