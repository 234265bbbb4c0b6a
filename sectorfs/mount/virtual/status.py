"""`.cluster/.status`, through which `sector status` works for a user without credentials."""

import stat
from dataclasses import dataclass

from sectorfs.client.files.files import Files
from sectorfs.client.session.status import fetch_status
from sectorfs.errors import SectorError
from sectorfs.mount.virtual.view import OpenView, View
from sectorfs.protocol.namespace import Attr
from sectorfs.protocol.services import MountedStatus
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.framing import pack

ANSWER_SECONDS = 5.0  # less than the command waits for the mount


@dataclass(frozen=True)
class StatusFile(View):
    """A failure is part of its content, since an errno could not say what is wrong."""

    async def attr(self, files: Files, caller: Caller) -> Attr:
        return self.plain_attr(stat.S_IFREG | 0o444)

    async def open(self, files: Files, caller: Caller) -> OpenView:
        masters = list(files.client.config.masters)
        try:
            status = MountedStatus(masters, await fetch_status(files.client, ANSWER_SECONDS))
        except SectorError as error:
            status = MountedStatus(masters, None, str(error))
        return OpenView.of_text(pack(status))
