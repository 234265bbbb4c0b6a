"""What is kept of a finished attempt: its extents as one file, and a note of what lies where."""

import bisect
import itertools
from array import array
from collections.abc import Iterable

from sectorfs.errors import ProtocolError
from sectorfs.protocol.extents import Slice
from sectorfs.wire.messages import Message
from sphered.jobs.streams import Span, WorkFile
from sphered.model.protocol import Result
from sphered.records.shape import OutputShape


class SegmentResult(Message, frozen=True):
    """What a committed attempt wrote. It is stored as the note of the file with its bytes.

    Each table holds three arrays of 64-bit numbers: sorted keys, and for each key the start and the
    length of a range in that file.
    """

    size: int = 0
    data: bytes = b""  # a table by bucket
    lengths: bytes = b""  # likewise
    side_data: bytes = b""  # a table by place in `side_files`
    side_files: list[tuple[bytes, int]] = []  # name and mode
    checksum: int = 0
    shape: OutputShape = OutputShape()
    header: bytes = b""
    open_line: bool = False
    value: bytes = b""
    failure: str = ""
    skipped: bool = False
    bytes_read: int = 0
    bytes_local: int = 0
    bytes_written: int = 0

    @classmethod
    def of(cls, result: Result) -> "SegmentResult":
        starts = [0, *itertools.accumulate(extent.length for extent in result.extents)]
        start_of = {extent.id: at for extent, at in zip(result.extents, starts, strict=False)}

        def table(keyed: Iterable[tuple[int, list[Slice]]]) -> bytes:
            try:
                rows = [
                    (key, start_of[each.extent] + each.offset, each.length)
                    for key, slices in keyed
                    for each in slices
                ]
            except KeyError:
                raise ProtocolError("an SPE host named an extent that it did not write") from None
            return array("q", itertools.chain(*zip(*rows, strict=True))).tobytes()

        return cls(
            starts[-1],
            table((piece.bucket, piece.slices) for piece in result.pieces),
            table((piece.bucket, piece.lengths) for piece in result.pieces),
            table(enumerate(file.slices for file in result.files)),
            [(file.name, file.mode) for file in result.files],
            result.checksum,
            result.shape,
            result.header,
            result.open_line,
            result.value,
            skipped=result.skipped,
            bytes_read=result.bytes_read,
            bytes_local=result.bytes_local,
            bytes_written=result.bytes_written,
        )

    @property
    def fingerprint(self) -> tuple[int, bool, bytes]:
        """Equal for two attempts if what follows from one holds for the other."""
        return self.checksum, bool(self.failure), self.header


def look_up(table: bytes, key: int, file: WorkFile) -> list[Span]:
    numbers = memoryview(table).cast("q")
    rows = len(numbers) // 3
    first = bisect.bisect_left(numbers, key, 0, rows)
    last = bisect.bisect_right(numbers, key, first, rows)
    return [Span(file, numbers[rows + at], numbers[2 * rows + at]) for at in range(first, last)]


def sizes_by_key(tables: Iterable[bytes], keys: int) -> list[int]:
    sizes = [0] * keys
    for table in tables:
        numbers = memoryview(table).cast("q")
        rows = len(numbers) // 3
        for key, length in zip(numbers[:rows], numbers[2 * rows :], strict=True):
            sizes[key] += length
    return sizes
