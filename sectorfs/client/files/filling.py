"""Making files without asking, in folders that this client has just made: see protocol/filling.py.

Nothing else in the client need know of a file whose name is put off, because every other request
sends such names ahead of it.
"""

import errno
import stat
import time
from dataclasses import dataclass, field
from typing import Any

import trio
from msgspec.structs import replace

from sectorfs.client.files.spares import Spares
from sectorfs.client.files.writer import Writer
from sectorfs.client.session.client import Client
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import INDEX_SUFFIX
from sectorfs.protocol.files import Commit, Create, Naming, Opened
from sectorfs.protocol.filling import LetGo, MakeFolder, NameSpare, OpenSpares
from sectorfs.protocol.namespace import MAX_NAME, Attr, Link, MakeNode, Rename, SetAttr, SetXattr
from sectorfs.protocol.sessions import CACHE_SECONDS, Caller
from sectorfs.wire.messages import Request
from sectorfs.wire.rpc import Connection

TEND_SECONDS = 0.25
IDLE_SECONDS = 3.0  # after which a lease goes back, so that nobody has to recall it
MOST_NAMES = 1 << 17  # of one folder
_NEED_NO_NAMES = (Commit, NameSpare, OpenSpares, LetGo)


@dataclass(slots=True)
class _Lease:
    caller: Caller
    spare_gid: int | None
    used: float
    names: set[bytes] = field(default_factory=set)  # all that it may hold, removed ones too


class Filling:
    def __init__(self, client: Client, nursery: trio.Nursery) -> None:
        self._client = client
        self._nursery = nursery
        self._spares = Spares(client)
        self._leases: dict[int, _Lease] = {}
        self._ended: set[int] = set()  # folders whose leases go back once their files have names
        self._recalled: dict[object, set[int]] = {}  # since each MakeFolder under way was sent
        self._unnamed: set[Writer] = set()
        self._refused: set[Writer] = set()  # open files whose names the master would not take
        self._naming = trio.Lock()
        self._tending = False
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
            self._leases[ino] = _Lease(request.caller, made.spare_gid, trio.current_time())
            if ino in recalled or connection is not self._client.session.connection:
                self._end(ino)
            self._client.send_ahead = self._send_ahead
            if not self._tending:
                self._tending = True
                self._nursery.start_soon(self._tend)
        return made.attr

    def is_absent(self, folder: int, name: bytes) -> bool:
        """Whether that is certain: the lease is ours, and the session cannot have ended since."""
        lease = self._leases.get(folder)
        if lease is None or name in lease.names or len(name) > MAX_NAME:
            return False
        welcome = self._client.session.welcome
        seconds = min(welcome.timeout / 2, CACHE_SECONDS) if welcome else 0.0
        return trio.current_time() < self._client.last_answered + seconds

    async def create(self, request: Create) -> tuple[Opened, Naming] | None:
        """A spare, as it will be once it is named. Call `put_off` next, with no await."""
        if not self._suits_a_spare(request):
            return None
        await self._spares.ensure(request.caller, request.parent)
        if not self._suits_a_spare(request):
            return None
        gid = self._leases[request.parent].spare_gid
        self._note_name(request.parent, request.name)
        spare, now, mode = self._spares.take(request.caller), time.time_ns(), request.mode & 0o777
        assert spare.lease
        attr = replace(
            spare.attr, mode=stat.S_IFREG | mode, nlink=1, gid=gid, atime=now, mtime=now, ctime=now
        )
        opened = Opened(spare.handle, attr, spare.layout, replace(spare.lease, attr=attr))
        return opened, Naming(request.caller, request.parent, request.name, mode, now)

    def put_off(self, writer: Writer, name: NameSpare) -> None:
        writer.unnamed = name
        self._unnamed.add(writer)

    def closed(self, writer: Writer) -> None:
        if writer.unnamed:
            self._end(writer.unnamed.naming.parent)
            writer.unnamed = None
        self._unnamed.discard(writer)
        self._refused.discard(writer)

    def recall(self, ino: int) -> bool:
        """Whether it is a folder's lease."""
        for recalled in self._recalled.values():
            recalled.add(ino)
        self._end(ino)
        if is_ours := ino in self._ended:
            self._nursery.start_soon(self._give_back)
        return is_ours

    async def send_names(self) -> None:
        """A failure is left for each file's own flush to meet again, and to report."""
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

    def _suits_a_spare(self, request: Create) -> bool:
        if not self.is_absent(request.parent, request.name):
            return False
        lease = self._leases[request.parent]
        return (
            lease.spare_gid is not None
            and request.caller == lease.caller
            and request.write
            and not request.mode & (stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX)
            # A file and its index go to the same slaves, so the second needs the master's word.
            and not request.name.endswith(INDEX_SUFFIX)
            and request.name + INDEX_SUFFIX not in lease.names
        )

    async def _send_ahead(self, request: Request[Any]) -> None:
        if isinstance(request, _NEED_NO_NAMES):
            return
        match request:
            case Create() | MakeNode() | MakeFolder() | Link():
                self._note_name(request.parent, request.name)
            case Rename():
                self._note_name(request.new_parent, request.new_name)
            case SetAttr() | SetXattr():  # it may change who can add files, and how
                self._end(request.ino)
        self._client.leftovers.hurry()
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

    async def _send_name(self, writer: Writer) -> None:
        if request := writer.unnamed:
            try:
                await writer.name()
            except SectorError as error:
                self._end(request.naming.parent)
                if error.errno not in (errno.EIO, errno.EBUSY) and writer in self._unnamed:
                    self._unnamed.remove(writer)
                    self._refused.add(writer)

    async def _give_back(self) -> None:
        await self.send_names()
        waiting = {each.unnamed.naming.parent for each in self._unnamed if each.unnamed}
        free, self._ended = self._ended - waiting, self._ended & waiting
        if free:
            self._client.leftovers.add([], list(free))
            self._client.leftovers.hurry()

    async def _tend(self) -> None:
        while self._leases or self._ended or self._spares:
            await trio.sleep(TEND_SECONDS)
            self._spares.close_old()
            long_ago = trio.current_time() - IDLE_SECONDS
            for folder in [ino for ino, lease in self._leases.items() if lease.used < long_ago]:
                self._end(folder)
            await self._give_back()
        self._tending = False
