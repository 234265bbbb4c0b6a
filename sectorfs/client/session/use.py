"""Answering the master when somebody asks what this client is doing."""

from collections.abc import Awaitable, Callable

from sectorfs.dataplane.extents import ExtentIO
from sectorfs.protocol.clients import MAX_HOLDINGS, FileUse, ReportUse, Traffic, UseReport
from sectorfs.wire.rpc import Connection


class UseReporter:
    """Answers ReportUse."""

    def __init__(self, extents: ExtentIO) -> None:
        self.requests = 0  # sent to the master
        # Lists the opens of one inode, or with 0 of all. The layer that knows them best sets it.
        self.list_open: Callable[[int], Awaitable[list[FileUse]]] | None = None
        self._extents = extents

    async def report(self, request: ReportUse, _: Connection) -> UseReport:
        files = await self.list_open(request.ino) if self.list_open else []
        traffic = Traffic(self.requests, self._extents.bytes_read, self._extents.bytes_written)
        return UseReport(traffic, files[:MAX_HOLDINGS], max(0, len(files) - MAX_HOLDINGS))
