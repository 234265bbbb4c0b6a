"""A task's output on its way out: gathered in the outbox, and pushed whenever that is full.

Where it is cut depends on the output alone, never on timing, so every attempt makes equal extents.
"""

import bisect
import itertools
from array import array
from collections.abc import Sequence

from sectorfs.base.linux import address_of
from sphered.records.shape import OutputShape
from sphered.records.tables import MAX_HEADER
from sphered.records.text import TAIL
from sphered.runner.task_io import MAX_CHUNKS, WINDOW, Chunk, Lane, TaskIO
from sphered.runner.views import ViewTracker


class Outbox:
    """Collects output in the shared buffer, and pushes it when the buffer is full."""

    def __init__(self, io: TaskIO) -> None:
        self._io = io
        self._buffer = io.outbox
        self._chunks: list[Chunk] = []
        self._used = 0
        self._reserved = range(0)  # up to the end of the last reservation that may be in use
        self._trackers: list[tuple[ViewTracker, int]] = []  # the reservations, each with its end
        self._written: list[tuple[int, int]] = []  # reserved ranges that await the push, in order

    def reserve(self, length: int) -> memoryview:
        """Returns memory to build output in. It is not reused while the UDF has a view of it."""
        room = len(self._buffer) - WINDOW
        if not 0 < length <= room:
            return memoryview(bytearray(length))
        if self._used + -self._used % 64 + length > room or len(self._trackers) == MAX_CHUNKS:
            self._trackers = [(tracker, end) for tracker, end in self._trackers if tracker.is_held]
            self._reserved = range(self._trackers[-1][1] if self._trackers else 0)
            self.flush()
        start = self._used + -self._used % 64
        if start + length > room:
            return memoryview(bytearray(length))
        self._used = start + length
        self._reserved = range(self._used)
        tracker, view = ViewTracker.of(self._buffer[start : self._used])
        self._trackers.append((tracker, self._used))
        return view

    def add(self, lane: Lane, number: int, data: memoryview) -> None:
        if data and self._reserved and not data.readonly:
            offset = address_of(data) - address_of(self._buffer)
            if offset in self._reserved:
                self._require_unwritten(offset, offset + len(data))
                self._note(Chunk(lane, number, offset, len(data)))
                return
        while data:
            if self._used == len(self._buffer):
                self.flush()
            offset, length = self._used, min(len(data), len(self._buffer) - self._used)
            self._buffer[offset : offset + length] = data[:length]
            self._used += length
            data = data[length:]
            self._note(Chunk(lane, number, offset, length))

    def flush(self) -> None:
        if self._chunks:
            self._io.push(self._chunks)
        self._chunks = []
        self._written.clear()
        self._used = self._reserved.stop

    def _require_unwritten(self, start: int, end: int) -> None:
        """Refuses a second write of the same reserved memory, and records this one.

        Such memory is not copied, so filling it again would change what was written before.
        """
        at = bisect.bisect_left(self._written, (end,))
        if at and self._written[at - 1][1] > start:
            raise ValueError(
                "this memory from `reserve` has been written already: "
                "reserve again for each write, or write bytes(buffer)"
            )
        self._written.insert(at, (start, end))

    def _note(self, chunk: Chunk) -> None:
        last = self._chunks[-1] if self._chunks else None
        follows = (chunk.lane, chunk.number, chunk.offset)
        if last and (last.lane, last.number, last.offset + last.length) == follows:
            self._chunks[-1] = Chunk(*follows[:2], last.offset, last.length + chunk.length)
            return
        self._chunks.append(chunk)
        if len(self._chunks) == MAX_CHUNKS:
            self.flush()


class RecordWriter:
    """Takes each bucket's records, and notes what they look like."""

    def __init__(self, io: TaskIO) -> None:
        self.outbox = Outbox(io)
        self.head = bytearray()  # of the output
        self.tail = b""
        self._records = 0
        self._sizes: set[int] = set()
        self._text = True
        self._multiline = False
        self._unframed = False
        self._ends_line: dict[int, bool] = {}  # for each bucket with unframed bytes

    @property
    def shape(self) -> OutputShape:
        size = min(self._sizes) if len(self._sizes) == 1 else 0
        text = self._text and all(self._ends_line.values())
        return OutputShape(self._records, size, text, self._multiline, self._unframed)

    def reserve(self, length: int) -> memoryview:
        return self.outbox.reserve(length)

    def records(self, bucket: int, records: list[bytes]) -> None:
        text = self._text and all(map(bytes.endswith, records, itertools.repeat(b"\n")))
        self.framed(bucket, b"".join(records), array("q", map(len, records)), text)

    def framed(self, bucket: int, data: bytes, lengths: Sequence[int], text: bool) -> None:
        self._records += len(lengths)
        if len(self._sizes) < 2:
            self._sizes.update(lengths)
        self._text &= text
        self._multiline |= self._text and data.count(b"\n") > len(lengths)
        self._add(bucket, memoryview(data))
        self.outbox.add(Lane.LENGTHS, bucket, memoryview(array("q", lengths)).cast("B"))

    def bulk(self, bucket: int, data: memoryview) -> None:
        if data:
            self._unframed = True
            self._ends_line[bucket] = data[-1] == ord("\n")
            self._add(bucket, data)

    def _add(self, bucket: int, data: memoryview) -> None:
        if bucket == 0:
            if len(self.head) < MAX_HEADER:
                self.head += data[: MAX_HEADER - len(self.head)]
            self.tail = (self.tail + data[-TAIL:])[-TAIL:]
        self.outbox.add(Lane.DATA, bucket, data)
