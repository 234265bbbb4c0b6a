"""A UDF's input."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from sphered.records.boundaries import RecordRange
from sphered.records.formats import Format, FormatKind
from sphered.records.keys import KeyOf, key_of
from sphered.records.stored import LARGEST_READ
from sphered.records.tables import Table

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Kept = TypeVar("Kept")

BLOCK = 4 << 20
_NEWLINE = re.compile(rb"\n")


class SegmentContent(Protocol):
    """Where a Segment gets its bytes. The runner's `Content` implements it."""

    format: Format

    @property
    def name(self) -> bytes: ...
    @property
    def starts_file(self) -> bool: ...
    @property
    def extent(self) -> RecordRange: ...
    @property
    def table(self) -> Table | None: ...
    @property
    def header(self) -> bytes: ...
    @property
    def buffer(self) -> memoryview: ...
    @property
    def key_of(self) -> KeyOf: ...
    @property
    def files(self) -> Sequence["SegmentContent"] | None: ...
    def records(self) -> Iterator[bytes]: ...
    def rows(self) -> Iterator[bytes]: ...
    def rows_by_key(self) -> Iterator[bytes]: ...
    def cells(self) -> Iterator[list[str]]: ...
    def as_utf8(self, lines: bytes) -> bytes: ...
    def local_copy(self, beside: Path | None = None) -> Path: ...
    def keep(self, name: str, number: int, lasting: bool, build: Callable[[], Any]) -> Any: ...


class Segment:
    """Whole records of one file or bucket. It is read when first used, and lasts one call."""

    def __init__(
        self,
        content: SegmentContent,
        number: int,
        companions: Sequence["Segment"] = (),
        part: int = 0,
        *,
        is_paired: bool = False,
    ) -> None:
        self._is_paired = is_paired  # its companions come from `with`
        self._content = content
        self._number = number
        self._part = part
        self._has_shown_place = False  # then `reuse` must not take the result for another place
        self.companions = list(companions)  # its `with` files, or its parts of other streams

    @property
    def number(self) -> int:
        """Its place in the stage."""
        self._has_shown_place = True
        return self._number

    @property
    def part(self) -> int:
        """Its file's or bucket's place in their stream."""
        self._has_shown_place = True
        return self._part

    def __iter__(self) -> Iterator[bytes]:
        """Its records. A line keeps its newline, and a CSV header comes first."""
        return self._content.records()

    def rows(self) -> Iterator[bytes]:
        """Its records, without a CSV header."""
        return self._content.rows()

    def cells(self) -> Iterator[list[str]]:
        """The rows of a CSV table as lists of text, without the header or blank lines."""
        return self._content.cells()

    def blocks(self) -> Iterator[tuple[int, bytes]]:
        """Its text in blocks of whole lines, a few megabytes each, with their offsets."""
        data, start = self.data, 0
        while start < len(data):
            newline = _NEWLINE.search(data, start + BLOCK)
            end = newline.end() if newline else len(data)
            yield self.offset + start, bytes(data[start:end])
            start = end

    def as_utf8(self, lines: bytes) -> bytes:
        """Some of its lines, with those in Latin-1 recoded unless the spec has an `encoding`."""
        return self._content.as_utf8(lines)

    def by_key(self) -> Iterator[tuple[bytes, Iterator[bytes]]]:
        """Each key in order, with the text after the tab in its records. Works at any size.

        After a shuffle by `key`, it is the key's cells with tabs between, and its whole rows.
        """
        content = self._content
        for key, records in itertools.groupby(content.rows_by_key(), content.key_of):
            if content.key_of is key_of:
                yield key, (record.partition(b"\t")[2].removesuffix(b"\n") for record in records)
            else:
                yield key.replace(b"\0", b"\t"), records

    @property
    def table(self) -> Table | None:
        """The names of its columns and its dialect, if it is CSV."""
        return self._content.table

    @property
    def is_first(self) -> bool:
        """Whether its range starts its file."""
        return self._content.starts_file

    @property
    def name(self) -> str:
        return os.fsdecode(self._content.name)

    @property
    def offset(self) -> int:
        """Of its first record, in its file."""
        return self._content.extent.start

    @property
    def size(self) -> int:
        """The bytes that its records take up in its file."""
        return self._content.extent.end - self._content.extent.start

    @property
    def header(self) -> bytes:
        return self._content.header

    @property
    def data(self) -> memoryview:
        """All of it, as one read-only buffer."""
        return self._content.buffer

    @functools.cached_property
    def offsets(self) -> "NDArray[np.int64]":
        """Where in `data` each record starts, and where the last one ends."""
        import numpy as np

        content, data = self._content, np.frombuffer(self.data, np.uint8)
        if content.extent.offsets is not None:
            return np.array(content.extent.offsets, np.int64) - content.extent.start
        if content.format.kind is FormatKind.FIXED:
            return np.arange(0, len(data) + 1, content.format.count, dtype=np.int64)
        if content.format.kind is FormatKind.LINES:
            starts = range(0, len(data), LARGEST_READ)
            ends = (np.flatnonzero(data[at : at + LARGEST_READ] == 10) + at + 1 for at in starts)
            return np.concatenate([[0], *ends])[:: content.format.count].copy()
        return np.fromiter(itertools.accumulate(map(len, self), initial=0), np.int64)

    @property
    def inputs(self) -> list[memoryview]:
        """Its data, and that of its companions."""
        return [segment.data for segment in (self, *self.companions)]

    @property
    def files(self) -> list["Segment"]:
        """With `records = "all"`, a segment for each input. Otherwise this one alone."""
        if (files := self._content.files) is None:
            return [self]
        return [Segment(content, number) for number, content in enumerate(files)]

    @functools.cached_property
    def path(self) -> Path:
        """A local copy, with its file's base name. With `records = "all"`, a folder.

        Copies of its `with` files lie beside it.
        """
        path = self._content.local_copy()
        for companion in self.companions if self._is_paired else ():
            if "path" in vars(companion):
                companion._content.local_copy(path)
            else:
                companion.path = companion._content.local_copy(path)
        return path

    def keep(self, name: str, build: Callable[[], Kept], *, lasting: bool = False) -> Kept:
        """The in-memory object `name`, which `build` makes if this node does not hold it.

        It belongs to this segment's content and this job. A `lasting` one is shared by all of its
        user's jobs under its name alone, so the name must say all that it depends on. Treat it as
        read-only: its NumPy arrays are mapped, not copied.
        """
        kept: Kept = self._content.keep(name, self._number, lasting, build)
        return kept
