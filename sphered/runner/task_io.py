"""What the segment runner asks of whoever runs it: an SPE host's worker, or `sphere try`."""

import enum
import errno
from typing import Protocol

from sectorfs.errors import SectorError
from sectorfs.wire.messages import Message, Row
from sphered.records.shape import OutputShape

WINDOW = 8 << 20  # of the inbox, for bytes in passing; of the outbox, kept free of reservations
BUFFER_SIZE = (129 << 20) + WINDOW  # so that the largest default segment fits
MAX_CHUNKS = 1 << 16  # in one push


class Failed(SectorError):
    """The program's own failure, in words for its user."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.ECANCELED, message)


class Lane(enum.IntEnum):
    DATA = 0  # numbered by bucket
    LENGTHS = 1  # likewise
    FILE = 2  # numbered by its place in TaskOutcome.files


class Chunk(Row, frozen=True):
    """Bytes of the outbox that come next in one lane."""

    lane: Lane
    number: int
    offset: int
    length: int


class TaskOutcome(Message, frozen=True, tag=True):
    """A Result, less what only the one who moved the bytes can know."""

    failure: str = ""
    files: list[tuple[bytes, int]] = []  # name and mode
    shape: OutputShape = OutputShape()
    header: bytes = b""
    open_line: bool = False
    value: bytes = b""
    skipped: bool = False
    holds_buffers: bool = False  # the UDF has kept a view of the inbox or the outbox
    saw_place: bool = True
    cpu_seconds: float = 0.0
    peak_memory: int = 0


class TaskIO(Protocol):
    """A task's only way to the outside world.

    Input arrives in the `inbox` buffer and output leaves from the `outbox` buffer. An SPE host
    shares both with its sandbox, so no bytes pass through a socket.
    """

    inbox: memoryview
    outbox: memoryview

    def fetch(self, source: int, start: int, end: int, offset: int) -> None:
        """Puts bytes of a source at `offset` in the inbox."""

    def push(self, chunks: list[Chunk]) -> None:
        """Stores these parts of the outbox, which may then be written over."""

    def recall(self, name: bytes, lasting: bool) -> int | None:
        """A new descriptor of an in-memory object. One that is not `lasting` ends with its job."""

    def note_use(self, name: bytes, lasting: bool) -> None:
        """Tells of another use of an object that the process has, so that it is not evicted."""

    def keep(self, name: bytes, lasting: bool, descriptor: int) -> bool:
        """Offers a sealed memory file as an in-memory object. False if there is no room."""

    def call(self, body: bytes) -> bytes:
        """A driver's request to sphered."""

    def report(self, progress: float) -> None: ...
