"""The named blobs on a slave, where a master keeps the backup of its metadata.

A slave serves them whether or not it has a master, over TLS only, and to a master's certificate.
"""

from sectorfs.dataplane.extents import ExtentIO
from sectorfs.errors import ProtocolError
from sectorfs.protocol.data import MAX_BLOB, MAX_RANGES, DeleteBlobs, GetBlob, ListBlobs, PutBlob
from sectorfs.protocol.extents import SlaveInfo
from sectorfs.wire.channel import BulkChannel, Steps


class Blobs:
    """A client for the blobs of one slave."""

    def __init__(self, io: ExtentIO, host: str, port: int) -> None:
        self._links = io.links
        self._slave = SlaveInfo(0, "the slave", host, port, location="")

    async def put(self, name: str, content: bytes) -> None:
        """Makes or replaces a blob, whole or not at all, and returns once it is on disk."""
        request = PutBlob(name, len(content))
        link = self._links.to(self._slave)
        await link.run(lambda channel: channel.call(request, content), len(content), sends=True)

    async def get(self, name: str) -> bytes:
        """Raises ENOENT, or EBADMSG if the blob is damaged."""

        def exchange(channel: BulkChannel) -> Steps[bytes]:
            length = yield from channel.call(GetBlob(name))
            if not 0 <= length <= MAX_BLOB:
                raise ProtocolError(f"{channel.peer} announced a blob of {length} bytes")
            content = bytearray(length)
            yield from channel.receive_into(memoryview(content))
            return bytes(content)

        return await self._links.to(self._slave).run(exchange, MAX_BLOB)

    async def names(self) -> list[str]:
        return await self._links.to(self._slave).run(lambda channel: channel.call(ListBlobs()))

    async def delete(self, names: list[str]) -> None:
        if names:
            request = DeleteBlobs(names[:MAX_RANGES])
            await self._links.to(self._slave).run(lambda channel: channel.call(request))
            await self.delete(names[MAX_RANGES:])
