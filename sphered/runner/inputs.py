"""A task's inputs as chunks, records, one buffer or a file. Nothing is read until it is wanted."""

import csv
import functools
import itertools
import operator
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

from sectorfs.errors import quoted
from sphered.model.protocol import Input, InputSource
from sphered.records import splitting
from sphered.records.boundaries import Cut, RecordRange, find_span, table_of
from sphered.records.checks import checked
from sphered.records.formats import BadRecords, Format, FormatKind
from sphered.records.keys import KeyOf, key_in, key_of, sorted_by_key
from sphered.records.packing import COMPRESSIONS, SIGNATURE_BYTES, packing_of, without_suffix
from sphered.records.stored import LARGEST_READ, after, lines_of, whole_lines
from sphered.records.tables import Table
from sphered.records.text import (
    TAIL,
    clean_text,
    decoded,
    is_open_line,
    is_saved_text,
    is_whole_utf8,
    mark_length,
    western_as_utf8,
    why_not_plain,
)
from sphered.runner.objects import mapped
from sphered.runner.sources import InputContext, StoredSource
from sphered.runner.task_io import WINDOW


class Writable(Protocol):
    def write(self, data: bytes | memoryview, /) -> object: ...


class Content:
    """One input. Text ends with a newline, and CSV starts with its header."""

    def __init__(self, context: InputContext, given: Input, *, is_main: bool = False) -> None:
        self.context = context
        self.given = given
        self.format = Format.parse(given.records)
        self.stored = StoredSource(context, given.source)
        self._is_main = is_main
        self._counts_records = False
        self._has_recoded = False
        self.records_read: int | None = None  # once all of a text that is one piece has been read
        self._is_whole = self.starts_file and given.end in (None, given.source.size)

    @functools.cached_property
    def identity(self) -> tuple[object, ...]:
        """A key for this input, which is never equal for different content."""
        given, source = self.given, self.given.source
        key = source.key or (os.urandom(16) if source.size else b"")
        bounds = given.start, given.end, given.skip, given.end_skip
        return key, *bounds, given.records, given.header, repr(given.options)

    @functools.cached_property
    def is_converted(self) -> bool:
        """Whether it is a whole file that is unpacked or recoded on its way to the program."""
        given = self.given
        if given.is_bucket or not self._is_whole or not self._is_read_as_text:
            return False  # a file is cut only if sphered has seen that it is plain
        return bool(why_not_plain(self.stored.name, self.stored.head(), given.options))

    @property
    def name(self) -> bytes:
        return self.stored.name

    @property
    def starts_file(self) -> bool:
        return not (self.given.start or self.given.skip)

    @property
    def files(self) -> "list[Content] | None":
        """The inputs that it joins, if its records are "all"."""
        return None

    @property
    def base_name(self) -> str:
        name = os.path.basename(os.fsdecode(self.stored.name))
        if self.is_converted:
            name = without_suffix(name, packing_of(self.stored.head()))
        return name or "input"

    @property
    def is_wanted(self) -> bool:
        """Whether the program is to get it. A part of a file in which no record starts is not."""
        return (self._is_whole and self.format.is_text) or self.span is not None

    @functools.cached_property
    def span(self) -> RecordRange | None:
        given, size = self.given, self.stored.size
        if self.is_converted or (given.is_bucket and self.format.is_text):
            return RecordRange(0, size)
        index = StoredSource(self.context, given.index) if given.index else None
        if self.format.kind is FormatKind.INDEX and index is None:
            raise BadRecords(f"{quoted(self.stored.name)} has no index: run `sphere index` on it")
        start = Cut(given.start, given.state, given.skip)
        end = Cut(size if given.end is None else given.end, given.end_state, given.end_skip)
        span = find_span(self.format, self.stored, start, end, index, self.table)
        if span and not span.start and self._is_read_as_text and not given.is_bucket:
            return RecordRange(mark_length(self.stored.head()), span.end)
        return span

    @property
    def extent(self) -> RecordRange:
        return self.span or RecordRange(0, 0)

    @functools.cached_property
    def table(self) -> Table | None:
        if self.format.kind is not FormatKind.CSV:
            return None
        if not self.given.is_bucket:
            self.stored.head()
        return table_of(self.given, self.stored)

    @property
    def header(self) -> bytes:
        return self.table.header if self.table else b""

    @functools.cached_property
    def key_of(self) -> KeyOf:
        given = self.given
        return key_in(given.dialect, given.key) if given.dialect else key_of

    def load(self) -> None:
        """Fetches a whole text file at once, so that looking at its start takes no extra fetch."""
        if self._is_whole and self.format.is_text and not self._is_kept:
            self.stored.load()

    def chunks(self) -> Iterator[bytes]:
        if "buffer" not in self.__dict__ and not self._is_kept:
            return self._read_chunks()
        return _chunks_in(self.buffer)

    def records(self) -> Iterator[bytes]:
        if self.table:
            rows = self.table.dialect.rows(after(self.chunks(), len(self.header)))
            return itertools.chain(filter(None, [self.header]), rows)
        count = self.format.count
        if self.format.kind is FormatKind.LINES and count > 1:
            return splitting.line_groups(self.chunks(), count)
        if self.format.kind is FormatKind.LINES:
            return lines_of(self.chunks())
        if self.is_converted:
            return iter([b"".join(self.chunks())])
        span = self.extent
        lengths: Iterable[int] = [span.end - span.start]
        if span.offsets is not None:
            lengths = map(operator.sub, itertools.islice(span.offsets, 1, None), span.offsets)
        elif self.format.kind is FormatKind.FIXED:
            lengths = itertools.repeat(count, (span.end - span.start) // count)
        elif self.given.is_bucket and not self.stored.size:
            lengths = []
        return splitting.by_lengths(self.chunks(), lengths)

    def rows(self) -> Iterator[bytes]:
        return itertools.islice(self.records(), bool(self.header), None)

    def cells(self) -> Iterator[list[str]]:
        name = quoted(self.stored.name)
        if not self.table:
            raise BadRecords(f'{name} has no cells, since it is not read with records = "csv"')
        dialect = self.table.dialect
        blocks = whole_lines(after(self.chunks(), len(self.header)))
        rows = dialect.rows(map(self.as_utf8, blocks))
        try:
            yield from dialect.cells(filter(bytes.strip, rows), "strict")
        except UnicodeDecodeError as error:
            raise BadRecords(
                f"{name} is not UTF-8 text in the row {error.object[:80]!r}: check `encoding`"
            ) from None
        except csv.Error:
            raise BadRecords(
                f"{name} has a carriage return within a row, outside quotes: remove it"
            ) from None

    def as_utf8(self, lines: bytes) -> bytes:
        if lines.isascii() or self.given.options.encoding or is_whole_utf8(lines):
            return lines
        name = self.stored.name
        recoded = b"".join(western_as_utf8(name, line) for line in lines_of([lines]))
        if not self._has_recoded:
            self._has_recoded = True
            note = "is not UTF-8, and is read as Latin-1 (cp1252): set `encoding` if it is not that"
            print(quoted(name), note, file=sys.stderr)
        return recoded

    def rows_by_key(self) -> Iterator[bytes]:
        return self.rows() if self.given.key else self._sorted(self.rows())

    @functools.cached_property
    def buffer(self) -> memoryview:
        if self._is_kept:
            return self.context.objects.buffer(self.identity, self._read_chunks)
        place = self._place_in_inbox() if self._is_verbatim else None
        if place is None:
            with tempfile.TemporaryFile(dir=self.context.scratch) as file:
                self.copy_to(file)
                file.flush()
                return mapped(file.fileno())
        inbox, end = self.context.io.inbox, place + self._length
        if self.format.is_text and self._length and inbox[end - 1] != ord("\n"):
            inbox[end] = ord("\n")
            end += 1
        if self.table:
            for _ in self._checked(_chunks_in(inbox[place + len(self.header) : end])):
                pass
        return inbox[place:end].toreadonly()

    def copy_to(self, file: Writable) -> None:
        if self._is_kept or not self._is_verbatim:
            pieces: Iterable[bytes | memoryview] = self.chunks()
        elif self._is_loaded or (self._is_main and self.context.has_room(self._length + 1)):
            pieces = [self.buffer]  # in one fetch
        else:
            pieces = self.chunks() if self.table else self._windows()
        with self.context.window_lock:
            for piece in pieces:
                file.write(piece)

    def save_in(self, folder: Path) -> Path:
        with (folder / self.base_name).open("xb") as file:
            self.copy_to(file)
        return folder / self.base_name

    def save_beside(self, folder: Path) -> Path:
        """Saves it there, or in a new folder if another file has its name."""
        return self.local_copy() if (folder / self.base_name).exists() else self.save_in(folder)

    def local_copy(self, beside: Path | None = None) -> Path:
        if beside:
            return self.save_beside(beside.parent)
        return self.save_in(Path(tempfile.mkdtemp(dir=self.context.scratch)))

    def keep(self, name: str, number: int, lasting: bool, build: Callable[[], Any]) -> Any:
        """An in-memory object. Empty inputs are all alike, so their segments' `number` counts."""
        scope = name if lasting else (name, self.identity, self.stored.size or number)
        return self.context.objects.value(scope, lasting, build)

    @property
    def _length(self) -> int:
        """The size of a verbatim input with its header, before any newline is added."""
        return len(self.header) + self.extent.end - self.extent.start

    @property
    def _is_kept(self) -> bool:
        source = self.given.source
        return source.keep and bool(source.key) and source.size > 0

    @property
    def _is_read_as_text(self) -> bool:
        return self.format.is_text or bool(self.given.options.encoding)

    @property
    def _is_verbatim(self) -> bool:
        """Whether its bytes can go from the store to the program unchanged."""
        is_grouped = self.format.is_text and self.format.count > 1
        has_cr_rows = self.table and self.table.has_cr_rows
        return not (is_grouped or has_cr_rows or self.given.key or self.is_converted)

    @property
    def _is_loaded(self) -> bool:
        """Whether it lies in the inbox already, with its header right before its rows."""
        start = self.extent.start
        is_there = self.stored.place is not None and len(self.header) <= start
        return is_there and self.stored.read(start - len(self.header), start) == self.header

    def _place_in_inbox(self) -> int | None:
        span, header = self.extent, self.header
        if self.stored.place is not None and self._is_loaded:
            return self.stored.place + span.start - len(header)
        if (place := self.context.allot(self._length + 1)) is not None:
            self.context.io.inbox[place : place + len(header)] = header
            self.stored.fetch(span.start, span.end, place + len(header))
        return place

    def _windows(self) -> Iterator[memoryview]:
        window = memoryview(b"\n")
        for window in self.stored.windows(self.extent.start, self.extent.end):
            yield window
        if self.format.is_text and window[-1] != ord("\n"):
            yield memoryview(b"\n")

    def _read_chunks(self) -> Iterator[bytes]:
        if self.table:
            return itertools.chain([self.header], self._read_rows(self.table))
        options = self.given.options
        chunks = clean_text(self.stored, options) if self.is_converted else self._read_span()
        if self.format.is_text:
            chunks = splitting.with_last_newline(chunks)
            if self.format.count > 1:
                chunks = splitting.in_whole_groups(self.stored.name, chunks, self.format.count)
            if self._counts_records and self._is_whole:
                chunks = self._counted(chunks)
        return self._in_order(chunks)

    def _counted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        lines = 0
        for chunk in chunks:
            lines += chunk.count(b"\n")
            yield chunk
        self.records_read = lines // self.format.count

    def count_records(self) -> None:
        """Has `records_read` set by the way, if the input is unpacked or read in groups."""
        self._counts_records = True

    def _read_rows(self, table: Table) -> Iterator[bytes]:
        if self.is_converted:
            chunks = table.rows_in(decoded(self.stored, self.given.options))
        else:
            chunks = table.with_newlines(self._read_span())
        return self._in_order(self._checked(splitting.with_last_newline(chunks)))

    def _in_order(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """A bucket that was shuffled by `key` is sorted by it."""
        dialect = self.given.dialect
        if not (dialect and self.given.key):
            return chunks
        return splitting.in_blocks(self._sorted(dialect.rows(chunks)))

    def _checked(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        given, start = self.given, self.extent.start
        if not self.table or given.is_bucket:  # its rows were checked on their way to it
            return chunks
        before = self.stored.read(max(start - 3, 0), start) if given.start else b""
        what, is_stated = quoted(self.stored.name), bool(given.options.quoting)
        return checked(what, self.table, chunks, is_stated=is_stated, before=before)

    def _sorted(self, rows: Iterator[bytes]) -> Iterator[bytes]:
        return sorted_by_key(rows, self.context.sort_memory, self.context.scratch, self.key_of)

    def _read_span(self) -> Iterator[bytes]:
        start, end = self.extent.start, self.extent.end
        for position in range(start, end, WINDOW):
            if self._is_main:
                self.context.io.report((position - start) / (end - start))
            yield self.stored.read(position, min(position + WINDOW, end))


class InMemoryContent(Content):
    """Records that are in memory already: a combiner's input, or none at all."""

    def __init__(self, context: InputContext, records: list[bytes], key: KeyOf = key_of) -> None:
        super().__init__(context, Input(InputSource(-1, b"", sum(map(len, records)))))
        self._records = records
        self.key_of = key

    def records(self) -> Iterator[bytes]:
        return iter(self._records)

    @functools.cached_property
    def buffer(self) -> memoryview:
        return memoryview(b"".join(self._records))

    def copy_to(self, file: Writable) -> None:
        file.write(self.buffer)


class Joined(Content):
    """The inputs of `records = "all"`, one after another. Each is a record."""

    def __init__(self, context: InputContext, prefix: bytes, parts: list[Content]) -> None:
        size = sum(part.stored.size for part in parts)
        super().__init__(context, Input(InputSource(-1, prefix, size)))
        self.parts = parts

    @property
    def files(self) -> list[Content]:
        return self.parts

    @functools.cached_property
    def identity(self) -> tuple[object, ...]:
        return tuple(part.identity for part in self.parts)

    def chunks(self) -> Iterator[bytes]:
        tail = b""
        for part in self.parts:
            if is_open_line(tail):
                yield b"\n"
            tail = b""
            for chunk in self._chunks_of(part):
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

    def _chunks_of(self, part: Content) -> Iterator[bytes]:
        """Texts can be joined only in one form. Files that are all compressed are left so."""
        stored = StoredSource(self.context, part.given.source)  # a head is let go after its use
        if part.given.is_bucket or self._are_all_compressed or not is_saved_text(stored.head()):
            return part.chunks()
        return clean_text(stored, part.given.options)

    @functools.cached_property
    def _are_all_compressed(self) -> bool:
        stored = (part.stored for part in self.parts if part.stored.size)
        heads = (each.read(0, min(each.size, SIGNATURE_BYTES)) for each in stored)
        return all(packing_of(head) in COMPRESSIONS for head in heads)


def _chunks_in(data: memoryview) -> Iterator[bytes]:
    return (bytes(data[at : at + LARGEST_READ]) for at in range(0, len(data), LARGEST_READ))
