"""The one way to write: take a grant, store extents under it, and commit them.

    with Upload(client) as upload:
        await upload.add(data, await client.call(Place(caller, folder)))
        await client.call(Assemble(..., len(data), upload.slices(), upload.extents))

To retry, run either `add` or the whole block under `dataplane.retry.retrying`.
"""

from collections.abc import Sequence

from sectorfs.client.session.client import Client
from sectorfs.client.session.grants import SharedGrant
from sectorfs.protocol.extents import MAX_EXTENT, NewExtent, Place, Placement, Slice
from sectorfs.protocol.slices import end_to_end


class Upload:
    """New extents on their way to a commit, with the grants that keep them until then.

    A `with` block must commit them. If it raises, the master deletes what was not committed.
    """

    def __init__(self, client: Client) -> None:
        self.extents: list[NewExtent] = []
        self._client = client
        self._grants: list[SharedGrant] = []

    def __enter__(self) -> "Upload":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(committed=error_type is None)

    def slices(self) -> list[Slice]:
        """The slices of a file that holds all that was added, in that order."""
        return end_to_end(self.extents)

    async def add(
        self, data: bytes | memoryview | Sequence[memoryview], placement: Placement
    ) -> NewExtent:
        """Stores `data` as one extent. After a failure, the next call uses a new grant."""
        grant = await self._client.grants.acquire()
        try:
            extent = await self._client.extents.write(data, placement, await grant.signed())
        except BaseException:
            grant.release(wasted=True)
            raise
        self._grants.append(grant)
        self.extents.append(extent)
        return extent

    async def add_all(self, data: bytes, place: Place, extent_size: int = MAX_EXTENT) -> None:
        """Stores data of any length, and asks the master where each extent is to go."""
        for start in range(0, len(data), extent_size):
            part = memoryview(data)[start : start + extent_size]
            await self.add(part, await self._client.call(place))

    def close(self, *, committed: bool) -> None:
        while self._grants:
            self._grants.pop().release(wasted=not committed)
