"""Where bytes are, and the proofs that let a client read, write and commit them.

A writer needs no round trip for each extent. Its grant lets it make extents whose ids start with
the grant's id; each slave signs a receipt for what it stored; a commit shows the receipts. When
a grant closes, whatever was written under it and never committed is deleted.
"""

import os

from sectorfs.protocol.sessions import Caller, Mutation
from sectorfs.wire.messages import Message, Request, Row

MAX_EXTENT = 64 << 20
MAX_REPLICATION = 32
EXTENT_ID_BYTES = 16
GRANT_ID_BYTES = 8
INDEX_SUFFIX = b".idx"  # FILE.idx is kept on the same slaves as FILE


class SlaveInfo(Message, frozen=True):
    """Who a slave is, and how to reach it."""

    id: int
    name: str
    host: str
    port: int
    location: str  # /site/rack
    socket: str = ""  # its Unix socket, for clients on the same host
    failure_domain: str = ""  # the same for all slaves of one host


class Ticket(Row, frozen=True):
    """The right to read bytes `start` to `end` of one extent, until `expires` (Unix seconds)."""

    start: int
    end: int
    expires: int
    signature: bytes


class Slice(Row, frozen=True):
    """`length` bytes at `offset` of an extent, standing at `position` in a file or segment."""

    position: int
    length: int
    extent: bytes
    offset: int
    slaves: tuple[int, ...] = ()  # that hold it, best first; those that are down come last
    ticket: Ticket | None = None  # None for a slice of a NewExtent in the same request

    @property
    def end(self) -> int:
        return self.position + self.length

    def within(self, start: int, end: int) -> "Slice":
        """The part between `start` and `end` of the file, which may be empty."""
        start, end = max(start, self.position), min(end, self.position + self.length)
        offset = self.offset + start - self.position
        return Slice(start, max(0, end - start), self.extent, offset, self.slaves, self.ticket)


class Layout(Message, frozen=True):
    """Enough to read bytes `start` to `end`. What no slice covers is a hole, and reads as zeros."""

    start: int
    end: int
    slices: list[Slice]  # in order, and within start and end
    slaves: list[SlaveInfo]


class Grant(Row, frozen=True):
    """The right to write new extents whose ids start with `id`."""

    id: bytes
    expires: int  # of this signature; the grant itself stays open until it is closed
    signature: bytes

    def new_extent_id(self) -> bytes:
        return self.id + os.urandom(EXTENT_ID_BYTES - GRANT_ID_BYTES)


class Placement(Message, frozen=True):
    """Write to the first `copies` slaves, and go down the list for each one that fails.

    No two copies may share a failure domain, if the list has enough domains with room.
    """

    slaves: list[SlaveInfo]
    copies: int
    # If the host of `Place.near` has several disks: each that may come first, with its room.
    near_disks: list[tuple[SlaveInfo, int]] = []


class Receipt(Row, frozen=True):
    """A slave's signed statement that it has stored an extent."""

    slave: int
    signature: bytes  # over the slave, and the extent's id, length, checksum and `synced`


class NewExtent(Message, frozen=True):
    """An extent that has been written to slaves, and that a commit makes known to the master."""

    id: bytes
    length: int
    checksum: int  # 64 bits, of the content alone
    synced: bool
    receipts: list[Receipt]


class OpenGrant(Mutation[Grant], frozen=True):
    job_owner: int | None = None  # from sphered: the uid whose jobs will write under it


class RenewGrant(Request[Grant], frozen=True):
    """A fresh signature. Raises Fenced if the grant is closed."""

    id: bytes


class CloseGrant(Mutation[None], frozen=True):
    id: bytes


class Place(Request[Placement], frozen=True):
    """Where to write new bytes of the file `ino`, or of a new file in the folder `ino`.

    Raises ENOSPC if too few slaves have room, and Unreachable if too few are up.
    """

    caller: Caller
    ino: int
    near: str = ""  # a slave whose host is to come first; by default, the nearest to this client
    replication: int = 0  # instead of what `ino` has or inherits
    name: bytes = b""  # of the new file in the folder, so that FILE.idx goes beside FILE
