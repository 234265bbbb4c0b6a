"""Between a slave and whoever reads or writes its bytes.

A bulk connection carries one exchange at a time: a request, any bytes that it announces, and
the answer. A refusal leaves the connection ready for the next request.
"""

from sectorfs.protocol.extents import Grant, Layout, Receipt, Ticket
from sectorfs.wire.messages import Message, Request, Row

MAX_RANGES = 1024  # in one request
MAX_REQUEST = 256 << 10
MAX_BLOB = 4 << 20


class Probe(Request[None], frozen=True):
    """Tells a slave that is slow from one that is frozen or cut off."""


class Range(Row, frozen=True):
    """Bytes of one extent, with the ticket to read them."""

    extent: bytes
    offset: int
    length: int
    ticket: Ticket | None


class Read(Request[int], frozen=True):
    """Each range is answered in turn, by replies that each announce so many verified bytes.

    An error ends its range only. EBADMSG means that this copy is damaged.
    """

    ranges: list[Range]


class Shared(Message, frozen=True):
    """Comes with a read-only descriptor to a file that starts with the extent's bytes.

    The reader must verify them. It reports damage by sending Read for the same bytes, so that the
    slave sees it for itself.
    """

    length: int
    sums: bytes


class Share(Request[Shared | None], frozen=True):
    """Asks for a descriptor to the extent's file, over the Unix socket.

    The answer is None unless the ticket covers all that the file holds.
    """

    extent: bytes
    ticket: Ticket


class Written(Message, frozen=True):
    """A slave's proof that it has stored an extent."""

    checksum: int
    receipt: Receipt


class Write(Request[Written], frozen=True):
    """`length` bytes follow, unless they are to be taken from a descriptor or another slave."""

    extent: bytes
    length: int
    grant: Grant
    sync: bool = True
    cache: bool = True  # False spares the page cache, if it is synced
    source: list[tuple[int, int]] = []  # offsets and lengths behind the descriptor that comes along
    relay: int = 0  # a slave near this one that has the extent, so that it crosses a long link once


class BuildExtent(Request[Written], frozen=True):
    """From the master, on the slave's control connection: sync a layout's bytes as an extent."""

    extent: bytes
    layout: Layout


class PutBlob(Request[None], frozen=True):
    """`length` bytes follow. Blobs hold the backup of the metadata, and are for masters only."""

    name: str
    length: int


class GetBlob(Request[int], frozen=True):
    """As many bytes follow as the reply says."""

    name: str


class ListBlobs(Request[list[str]], frozen=True):
    pass


class DeleteBlobs(Request[None], frozen=True):
    names: list[str]
