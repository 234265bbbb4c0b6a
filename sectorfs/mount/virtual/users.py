"""`.cluster/users`, which has a file for each uid. Only an admin sees others' files there."""

import errno
import re
import stat
from collections.abc import AsyncIterator
from dataclasses import dataclass

from sectorfs.client.files.files import Files
from sectorfs.errors import SectorError
from sectorfs.mount.virtual.view import OpenView, View, ViewEntry
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.quotas import ListUsage, UserUsage
from sectorfs.protocol.sessions import Caller


@dataclass(frozen=True)
class UsersFolder(View):
    """It lists the uids that have files, a quota or an account. Any other is found by name."""

    async def pages(self, files: Files, caller: Caller) -> AsyncIterator[list[ViewEntry]]:
        yield [_entry_for(usage) for usage in await files.client.call(ListUsage(caller))]

    async def child(self, files: Files, caller: Caller, name: bytes) -> ViewEntry:
        if not re.fullmatch(rb"0|[1-9][0-9]{0,9}", name):
            raise SectorError(errno.ENOENT)
        return _entry_for(await UserFile(int(name)).usage(files, caller))


@dataclass(frozen=True)
class UserFile(View):
    """A text with one user's usage and quota."""

    uid: int

    async def attr(self, files: Files, caller: Caller) -> Attr:
        return _entry_for(await self.usage(files, caller)).attr

    async def open(self, files: Files, caller: Caller) -> OpenView:
        return OpenView.of_text((await self.usage(files, caller)).describe().encode())

    async def usage(self, files: Files, caller: Caller) -> UserUsage:
        (usage,) = await files.client.call(ListUsage(caller, self.uid))
        return usage


def _entry_for(usage: UserUsage) -> ViewEntry:
    view, size = UserFile(usage.uid), len(usage.describe().encode())
    return ViewEntry(b"%d" % usage.uid, view, view.plain_attr(stat.S_IFREG | 0o444, size))
