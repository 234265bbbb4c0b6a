"""A task's inputs as chunks, records, one buffer or a file. Nothing is read until it is wanted."""

import functools
import itertools
import operator
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from sectorfs.errors import quoted
from sphered.protocol import Input, Source
from sphered.records import splitting
from sphered.records.boundaries import Cut, Span, find_span
from sphered.records.compression import decompressed
from sphered.records.formats import BadRecords, Format, Kind
from sphered.records.keys import sorted_by_key
from sphered.records.stored import LARGEST_READ, TAIL, is_open_line, lines_of
from sphered.records.tables import Table, read_table, table_starting
from sphered.spe.runner.objects import Objects, mapped
from sphered.spe.runner.port import WINDOW, Port

MOST_SORT_MEMORY = 256 << 20


class Reading:
    """What the inputs of one task share."""

    def __init__(self, port: Port, objects: Objects, scratch: Path, memory: int) -> None:
        self.port = port
        self.objects = objects
        self.scratch = scratch
        self.sort_memory = min(memory // 4 or MOST_SORT_MEMORY, MOST_SORT_MEMORY)
        self.window_lock = threading.RLock()
        self._taken = WINDOW

    def has_room(self, length: int) -> bool:
        return self._taken + length <= len(self.port.inbox)

    def allot(self, length: int) -> int | None:
        """An offset in the inbox, if there is room."""
        with self.window_lock:
            offset = self._taken
            if not self.has_room(length):
                return None
            self._taken += length + -length % 64
            return offset


class StoredSource:
    def __init__(self, reading: Reading, source: Source) -> None:
        self.name = source.name
        self.size = source.size
        self._id = source.id
        self._reading = reading

    def windows(self, start: int, end: int) -> Iterator[memoryview]:
        """Each holds only until the next read of any input."""
        for position in range(start, end, WINDOW):
            length = min(WINDOW, end - position)
            self._reading.port.fetch(self._id, position, position + length, 0)
            yield self._reading.port.inbox[:length]

    def read(self, start: int, end: int) -> bytes:
        with self._reading.window_lock:
            return b"".join(map(bytes, self.windows(start, end)))


class Content:
    """One input. Text ends with a newline, and CSV starts with its header."""

    def __init__(self, reading: Reading, given: Input, *, is_main: bool = False) -> None:
        self.reading = reading
        self.given = given
        self.format = Format.parse(given.records)
        self.stored = StoredSource(reading, given.source)
        self.is_compressed = not given.is_bucket and self.format.decompresses(given.source.name)
        self._is_main = is_main

    @functools.cached_property
    def identity(self) -> tuple[object, ...]:
        """Never equal for different content."""
        given, source = self.given, self.given.source
        key = source.key or (os.urandom(16) if source.size else b"")
        return key, given.start, given.end, given.records, given.header, self.is_compressed

    @property
    def base_name(self) -> str:
        name = os.path.basename(os.fsdecode(self.stored.name))
        return (name.rpartition(".")[0] if self.is_compressed else name) or "input"

    @functools.cached_property
    def span(self) -> Span | None:
        given, size = self.given, self.stored.size
        if self.is_compressed:
            return Span(0, size)
        if given.is_bucket and self.format.kind is Kind.CSV:
            return Span(0, size, table_starting(given.header))
        index = StoredSource(self.reading, given.index) if given.index else None
        if self.format.kind is Kind.INDEX and index is None:
            raise BadRecords(f"{quoted(self.stored.name)} has no index: run `sphere index` on it")
        start = Cut(given.start, given.state)
        end = Cut(size if given.end is None else given.end, given.end_state)
        return find_span(self.format, self.stored, start, end, index)

    @property
    def extent(self) -> Span:
        return self.span or Span(0, 0)

    @functools.cached_property
    def table(self) -> Table | None:
        if self.is_compressed and self.format.kind is Kind.CSV:
            return read_table(self.stored.name, decompressed(self.stored))[0]
        return self.extent.table

    @property
    def header(self) -> bytes:
        return self.table.header if self.table else b""

    def chunks(self) -> Iterator[bytes]:
        if "buffer" not in self.__dict__ and not self._is_kept:
            return self._read_chunks()
        data = self.buffer
        return (bytes(data[at : at + LARGEST_READ]) for at in range(0, len(data), LARGEST_READ))

    def records(self) -> Iterator[bytes]:
        count, span = self.format.count, self.extent
        if self.table:
            return self.table.rows(lines_of(self.chunks()))
        if self.format.kind is Kind.LINES and count > 1:
            return splitting.line_groups(self.chunks(), count)
        if self.format.kind is Kind.LINES:
            return lines_of(self.chunks())
        lengths: Iterable[int] = [span.end - span.start]
        if span.offsets is not None:
            lengths = map(operator.sub, itertools.islice(span.offsets, 1, None), span.offsets)
        elif self.format.kind is Kind.FIXED:
            lengths = itertools.repeat(count, (span.end - span.start) // count)
        elif self.given.is_bucket and not self.stored.size:
            lengths = []
        return splitting.by_lengths(self.chunks(), lengths)

    def rows(self) -> Iterator[bytes]:
        return itertools.islice(self.records(), bool(self.header), None)

    def rows_by_key(self) -> Iterator[bytes]:
        return sorted_by_key(self.rows(), self.reading.sort_memory, self.reading.scratch)

    @functools.cached_property
    def buffer(self) -> memoryview:
        if self._is_kept:
            return self.reading.objects.buffer(self.identity, self._read_chunks)
        span, header, inbox = self.extent, self.header, self.reading.port.inbox
        offset = self.reading.allot(self._length + 1) if self._is_verbatim else None
        if offset is None:
            with tempfile.TemporaryFile(dir=self.reading.scratch) as file:
                self.copy_to(file)
                file.flush()
                return mapped(file.fileno())
        inbox[offset : offset + len(header)] = header
        if span.start < span.end:
            self.reading.port.fetch(
                self.given.source.id, span.start, span.end, offset + len(header)
            )
        end = offset + self._length
        if self.format.is_text and self._length and inbox[end - 1] != ord("\n"):
            inbox[end] = ord("\n")
            end += 1
        return inbox[offset:end].toreadonly()

    def copy_to(self, file: IO[bytes]) -> None:
        if self._is_kept or not self._is_verbatim:
            file.writelines(self.chunks())
            return
        if self._is_main and self.reading.has_room(self._length + 1):
            file.write(self.buffer)  # in one fetch
            return
        file.write(self.header)
        with self.reading.window_lock:
            window = memoryview(b"\n")
            for window in self.stored.windows(self.extent.start, self.extent.end):
                file.write(window)
            if self.format.is_text and window[-1] != ord("\n"):
                file.write(b"\n")

    def save_in(self, folder: Path) -> Path:
        with (folder / self.base_name).open("xb") as file:
            self.copy_to(file)
        return folder / self.base_name

    @property
    def _length(self) -> int:
        """Of a verbatim input, before any newline is added."""
        return len(self.header) + self.extent.end - self.extent.start

    @property
    def _is_kept(self) -> bool:
        source = self.given.source
        return source.keep and bool(source.key) and source.size > 0

    @property
    def _is_verbatim(self) -> bool:
        """Its bytes can go from the store to the program with nobody looking at them."""
        return not self.is_compressed and not (self.format.is_text and self.format.count > 1)

    def _read_chunks(self) -> Iterator[bytes]:
        chunks = self._decompress() if self.is_compressed else self._read_span()
        if self.format.is_text:
            chunks = splitting.with_last_newline(chunks)
            if self.format.count > 1:
                chunks = splitting.in_whole_groups(self.stored.name, chunks, self.format.count)
        return chunks

    def _decompress(self) -> Iterator[bytes]:
        chunks = decompressed(self.stored)
        if self.format.kind is Kind.CSV:
            table, beyond = read_table(self.stored.name, chunks)
            yield table.header + beyond
        yield from chunks

    def _read_span(self) -> Iterator[bytes]:
        yield self.header
        start, end = self.extent.start, self.extent.end
        for position in range(start, end, WINDOW):
            if self._is_main:
                self.reading.port.report((position - start) / (end - start))
            yield self.stored.read(position, min(position + WINDOW, end))


class Held(Content):
    """Records that are in memory already: a combiner's input, or none at all."""

    def __init__(self, reading: Reading, records: list[bytes]) -> None:
        super().__init__(reading, Input(Source(-1, b"", sum(map(len, records)))))
        self._records = records

    def records(self) -> Iterator[bytes]:
        return iter(self._records)

    @functools.cached_property
    def buffer(self) -> memoryview:
        return memoryview(b"".join(self._records))

    def copy_to(self, file: IO[bytes]) -> None:
        file.writelines(self._records)


class Joined(Content):
    """The inputs of `records = "all"`, one after another. Each is a record."""

    def __init__(self, reading: Reading, prefix: bytes, parts: list[Content]) -> None:
        size = sum(part.stored.size for part in parts)
        super().__init__(reading, Input(Source(-1, prefix, size)))
        self.parts = parts

    @functools.cached_property
    def identity(self) -> tuple[object, ...]:
        return tuple(part.identity for part in self.parts)

    def chunks(self) -> Iterator[bytes]:
        tail = b""
        for part in self.parts:
            if is_open_line(tail):
                yield b"\n"
            tail = b""
            for chunk in part.chunks():
                tail = chunk[-TAIL:] or tail
                yield chunk

    def records(self) -> Iterator[bytes]:
        return itertools.chain.from_iterable(part.records() for part in self.parts)

    def save_in(self, folder: Path) -> Path:
        for part in self.parts:
            below = os.path.dirname(part.stored.name.removeprefix(self.stored.name))
            place = folder / os.fsdecode(below.lstrip(b"/"))
            place.mkdir(parents=True, exist_ok=True)
            part.save_in(place)
        return folder

    @property
    def _is_verbatim(self) -> bool:
        return False
