"""`.cluster/clients`, which has a file for each client. An admin's `rm` evicts it."""

import os
import stat
from collections.abc import AsyncIterator
from dataclasses import dataclass

from msgspec.structs import replace

from sectorfs.client.files.files import Files
from sectorfs.mount.virtual.view import OpenView, View, ViewEntry
from sectorfs.protocol.client_texts import describe_client
from sectorfs.protocol.clients import DescribeClient, EvictClient, ListClients
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import Caller


def _writable_by_mounter(attr: Attr) -> Attr:
    """The kernel and `rm` then let the mount's own user try. The master decides who may evict."""
    return replace(attr, mode=attr.mode | stat.S_IWUSR, uid=os.geteuid(), gid=os.getegid())


@dataclass(frozen=True)
class ClientsFolder(View):
    async def attr(self, files: Files, caller: Caller) -> Attr:
        return _writable_by_mounter(await super().attr(files, caller))

    async def pages(self, files: Files, caller: Caller) -> AsyncIterator[list[ViewEntry]]:
        views = [ClientFile(client.id) for client in await files.client.call(ListClients(caller))]
        yield [ViewEntry(view.id.encode(), view, await view.attr(files, caller)) for view in views]

    async def remove(self, files: Files, caller: Caller, name: bytes) -> None:
        await files.client.call(EvictClient(caller, name.decode(errors="replace")))


@dataclass(frozen=True)
class ClientFile(View):
    """A text that describes one client. Its size is 0, as in /proc, so `ls -l` asks no client."""

    id: str

    async def attr(self, files: Files, caller: Caller) -> Attr:
        return _writable_by_mounter(self.plain_attr(stat.S_IFREG | 0o444))

    async def open(self, files: Files, caller: Caller) -> OpenView:
        details = await files.client.call(DescribeClient(caller, self.id))
        return OpenView.of_text(describe_client(details).encode())
