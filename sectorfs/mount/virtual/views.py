"""The `.replicas` and `.cluster` trees, which exist only in the mount and are never cached.

A view stands for one of their files or folders. Each asks the master as the caller, so it shows
no more than that user may see.
"""

import errno
import stat
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec

from sectorfs.auth.acls import searchable_by_readers
from sectorfs.client.files.files import Files
from sectorfs.errors import SectorError
from sectorfs.mount.virtual.clients import ClientsFolder
from sectorfs.mount.virtual.status import StatusFile
from sectorfs.mount.virtual.topology import TopologyView
from sectorfs.mount.virtual.users import UsersFolder
from sectorfs.mount.virtual.view import OpenView, View, ViewEntry
from sectorfs.protocol.cluster import Health, ListReplicas, ListSlaves, ListTroubled
from sectorfs.protocol.files import Open
from sectorfs.protocol.namespace import (
    FIRST_VIRTUAL_INO,
    MAX_NAME,
    ROOT_INO,
    Attr,
    GetAttr,
    GetXattr,
    ListFolder,
    Lookup,
    Resolve,
)
from sectorfs.protocol.services import STATUS_FILE
from sectorfs.protocol.sessions import Caller


def is_virtual(ino: int) -> bool:
    return ino >= FIRST_VIRTUAL_INO


def require_real(*inos: int) -> None:
    """Refuses a change to a virtual inode."""
    if max(inos) >= FIRST_VIRTUAL_INO:
        raise SectorError(errno.EROFS)


@dataclass(frozen=True)
class ReplicasFolder(View):
    """In `.replicas`: a real folder, or a real file shown as the folder of its replicas."""

    real: int
    parent: int = 0  # with the name, tells hard links apart: a folder can have only one name
    name: bytes = b""

    async def attr(self, files: Files, caller: Caller) -> Attr:
        return self._attr_from(await files.client.call(GetAttr(caller, self.real)))

    async def pages(self, files: Files, caller: Caller) -> AsyncIterator[list[ViewEntry]]:
        real = await files.client.call(GetAttr(caller, self.real))
        if stat.S_ISREG(real.mode):
            replicas = await files.client.call(ListReplicas(caller, self.real))
            copies = {each.slave.name: ReplicaFile(self.real, each.slave.id) for each in replicas}
            yield [
                ViewEntry(name.encode(), copy, copy.attr_from(real))
                for name, copy in copies.items()
            ]
            return
        after = 0
        while True:
            listing = await files.client.call(ListFolder(caller, self.real, after))
            mirrors = (self._entry_for(entry.name, entry.attr) for entry in listing.entries)
            yield [mirror for mirror in mirrors if mirror]
            if not listing.more:
                return
            after = listing.entries[-1].cookie

    async def child(self, files: Files, caller: Caller, name: bytes) -> ViewEntry:
        if stat.S_ISREG((await files.client.call(GetAttr(caller, self.real))).mode):
            return await super().child(files, caller, name)
        if mirror := self._entry_for(
            name, await files.client.call(Lookup(caller, self.real, name))
        ):
            return mirror
        raise SectorError(errno.ENOENT)

    def _entry_for(self, name: bytes, real: Attr) -> ViewEntry | None:
        if not (stat.S_ISREG(real.mode) or stat.S_ISDIR(real.mode)):
            return None
        mirror = ReplicasFolder(real.ino, self.real, name)
        return ViewEntry(name, mirror, mirror._attr_from(real))

    def _attr_from(self, real: Attr) -> Attr:
        readers = real.mode & 0o444
        searchers = real.mode & 0o111 if stat.S_ISDIR(real.mode) else readers >> 2
        mode = stat.S_IFDIR | readers | searchers
        acl = real.acl if stat.S_ISDIR(real.mode) else searchable_by_readers(real.acl)
        return msgspec.structs.replace(
            real,
            ino=self.ino,
            mode=mode,
            nlink=1,
            size=0,
            allocated=0,
            acl=acl,
            default_acl=b"",
            capability=b"",
        )


@dataclass(frozen=True)
class ReplicaFile(View):
    """In `.replicas`: what one slave holds of a real file."""

    real: int
    slave: int

    async def attr(self, files: Files, caller: Caller) -> Attr:
        return self.attr_from(await files.client.call(GetAttr(caller, self.real)))

    async def open(self, files: Files, caller: Caller) -> OpenView:
        file = await files.open(Open(caller, self.real))
        return OpenView(lambda position, size: file.read_copy(self.slave, position, size), file)

    def attr_from(self, real: Attr) -> Attr:
        mode = stat.S_IFREG | real.mode & 0o444
        return msgspec.structs.replace(real, ino=self.ino, mode=mode, nlink=1, capability=b"")


@dataclass(frozen=True)
class ClusterFolder(View):
    """The top of `.cluster`."""

    async def pages(self, files: Files, caller: Caller) -> AsyncIterator[list[ViewEntry]]:
        yield [await self.child(files, caller, name.encode()) for name in self._views()]

    async def child(self, files: Files, caller: Caller, name: bytes) -> ViewEntry:
        views = self._views() | {STATUS_FILE: StatusFile()}
        if not (view := views.get(name.decode(errors="replace"))):
            raise SectorError(errno.ENOENT)
        return ViewEntry(name, view, await view.attr(files, caller))

    def _views(self) -> dict[str, View]:
        views: dict[str, View] = {"slaves": SlavesFolder(), "clients": ClientsFolder()}
        views["users"] = UsersFolder()
        views["topology"] = TopologyView()
        for health in (Health.UNDER_REPLICATED, Health.LOST):
            views[health] = TroubleFolder(health)
        return views


@dataclass(frozen=True)
class SlavesFolder(View):
    """`.cluster/slaves`, which has a file for each slave."""

    async def pages(self, files: Files, caller: Caller) -> AsyncIterator[list[ViewEntry]]:
        page = []
        for slave in await files.client.call(ListSlaves()):
            view = SlaveFile(slave.info.name)
            page.append(
                ViewEntry(view.name.encode(), view, view.attr_for(slave.describe().encode()))
            )
        yield page


@dataclass(frozen=True)
class SlaveFile(View):
    """A text that describes one slave."""

    name: str

    async def attr(self, files: Files, caller: Caller) -> Attr:
        return self.attr_for(await self._text(files))

    async def open(self, files: Files, caller: Caller) -> OpenView:
        return OpenView.of_text(await self._text(files))

    def attr_for(self, text: bytes) -> Attr:
        return self.plain_attr(stat.S_IFREG | 0o444, len(text))

    async def _text(self, files: Files) -> bytes:
        for slave in await files.client.call(ListSlaves()):
            if slave.info.name == self.name:
                return slave.describe().encode()
        raise SectorError(errno.ESTALE)


@dataclass(frozen=True)
class TroubleFolder(View):
    """A symlink to each file in one state of health, named for its path with "/" as "%2F"."""

    health: Health

    async def pages(self, files: Files, caller: Caller) -> AsyncIterator[list[ViewEntry]]:
        listed: set[int] = set()
        cursor = b""
        while True:
            found = await files.client.call(ListTroubled(caller, self.health, cursor))
            paths = {file.ino: file.path for file in found.files if file.ino not in listed}
            listed.update(paths)
            yield [self._link(ino, path) for ino, path in paths.items()]
            if not (cursor := found.cursor):
                return

    async def child(self, files: Files, caller: Caller, name: bytes) -> ViewEntry:
        if name.startswith(b"%%"):
            return await super().child(files, caller, name)
        path = name.replace(b"%2F", b"/").replace(b"%25", b"%")
        real = await files.client.call(Resolve(caller, path, follow=False))
        link = self._link(real.ino, path)
        if link.name == name and stat.S_ISREG(real.mode):
            health = await files.client.call(GetXattr(caller, real.ino, b"user.sector.health"))
            if health.decode().strip() == self.health:
                return link
        raise SectorError(errno.ENOENT)

    def _link(self, ino: int, path: bytes) -> ViewEntry:
        name = path.replace(b"%", b"%25").replace(b"/", b"%2F")
        if len(name) > MAX_NAME:
            number = b"%%%%%d-" % ino
            name = number + name[len(number) - MAX_NAME :]
        link = Symlink(b"../../" + path)
        return ViewEntry(name, link, link.link_attr())


@dataclass(frozen=True)
class Symlink(View):
    """In a `TroubleFolder`: the link to one file."""

    target: bytes

    async def attr(self, files: Files, caller: Caller) -> Attr:
        return self.link_attr()

    def link_attr(self) -> Attr:
        return self.plain_attr(stat.S_IFLNK | 0o777, len(self.target))


TREES = {b".replicas": ReplicasFolder(ROOT_INO), b".cluster": ClusterFolder()}


class VirtualInodes:
    """The views that the kernel knows, by inode number. Each is kept until the kernel forgets
    it."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._known: dict[int, View] = {}
        self._lookups: Counter[int] = Counter()

    async def lookup(self, caller: Caller, parent: int, name: bytes) -> Attr:
        if parent == ROOT_INO:
            child = ViewEntry(name, TREES[name], await TREES[name].attr(self._files, caller))
        else:
            child = await self._known[parent].child(self._files, caller, name)
        self.remember(child)
        return child.attr

    def remember(self, child: ViewEntry) -> None:
        self._known[child.attr.ino] = child.view
        self._lookups[child.attr.ino] += 1

    def forget(self, ino: int, count: int) -> None:
        self._lookups[ino] -= count
        if self._lookups[ino] <= 0:
            del self._lookups[ino], self._known[ino]

    async def attr(self, caller: Caller, ino: int) -> Attr:
        return await self._known[ino].attr(self._files, caller)

    def pages(self, caller: Caller, ino: int) -> AsyncIterator[list[ViewEntry]]:
        return self._known[ino].pages(self._files, caller)

    async def open(self, caller: Caller, ino: int) -> OpenView:
        return await self._known[ino].open(self._files, caller)

    async def remove(self, caller: Caller, parent: int, name: bytes) -> None:
        await self._known[parent].remove(self._files, caller, name)

    def target(self, ino: int) -> bytes:
        view = self._known[ino]
        if not isinstance(view, Symlink):
            raise SectorError(errno.EINVAL)
        return view.target
