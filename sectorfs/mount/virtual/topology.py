"""`.cluster/topology`."""

import stat
from dataclasses import dataclass

from sectorfs.client.files.files import Files
from sectorfs.mount.virtual.view import OpenView, View
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.sessions import Caller
from sectorfs.protocol.topology import GetTopology


@dataclass(frozen=True)
class TopologyView(View):
    """The topology in force, in the form of the topology file."""

    async def attr(self, files: Files, caller: Caller) -> Attr:
        return self.plain_attr(stat.S_IFREG | 0o444, len(await _text(files)))

    async def open(self, files: Files, caller: Caller) -> OpenView:
        return OpenView.of_text(await _text(files))


async def _text(files: Files) -> bytes:
    return (await files.client.call(GetTopology())).as_file().encode()
