"""A CSV file's start: its dialect, its header, and where its rows begin."""

import codecs
import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

from sectorfs.base.sizes import format_size
from sectorfs.errors import quoted
from sphered.records.dialects import Dialect
from sphered.records.formats import NO_OPTIONS, BadRecords, TextOptions
from sphered.records.headers import find_header, has_row_names, require_one_header_row
from sphered.records.names import folded
from sphered.records.sniffing import Ambiguous, Sample, one_column, refuse_unusual_separator, sniff
from sphered.records.stored import Stored, after, peek
from sphered.records.text import HEAD, decoded, western_as_utf8

MAX_HEADER = 1 << 20
ROWS_WANTED = 4  # a sample grows until it has so many

_EXCEL_HINT = re.compile(rb'(?i)"?sep=([!#-&(-\[\]-~\t])"?[,;]*(?:\r\n?|\n)')
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|\Z)")


@dataclass(frozen=True)
class Table:
    """A CSV file's dialect, header and column names."""

    dialect: Dialect
    header: bytes = b""  # ends with a newline, unless there is none
    width: int = 0  # 0 for an empty file
    body: int = 0  # where the rows after the header start, in the decoded text
    title: bytes = b""  # what was left out above the header without being asked for
    has_cr_rows: bool = False

    @classmethod
    def with_header(cls, dialect: Dialect, header: bytes, body: int = 0) -> "Table":
        table = cls(dialect, header, body=body)
        return replace(table, width=len(table.names))

    @functools.cached_property
    def names(self) -> list[str]:
        """The columns' names. If the header has several rows, a space joins their cells."""
        header = self.header.removeprefix(codecs.BOM_UTF8)
        with contextlib.suppress(BadRecords):  # a program may need no names
            header = western_as_utf8(b"", header)
        rows = map(self.dialect.cells_of, self.dialect.split(header))
        columns = itertools.zip_longest(*rows, fillvalue="")
        names = [" ".join(filter(None, map(str.strip, column))) for column in columns]
        return ["", *names] if names and self.dialect.row_names else names

    @property
    def can_be_cut(self) -> bool:
        """Whether the rows at any offset can be found without reading all that lies before."""
        return not (self.has_cr_rows or self.dialect.escape)

    def rows_in(self, text: Iterable[bytes]) -> Iterator[bytes]:
        """The chunks that follow the header, given those of the whole decoded file."""
        return self.with_newlines(after(text, self.body))

    def with_newlines(self, rows: Iterable[bytes]) -> Iterator[bytes]:
        return self.dialect.with_newlines(rows) if self.has_cr_rows else iter(rows)

    def columns(self, wanted: Sequence[str | int]) -> list[int]:
        """The places, from 0, of columns that are given by name or counted from 1."""
        return [self._column(each) for each in wanted]

    def _column(self, wanted: str | int) -> int:
        if isinstance(wanted, str):
            for spelling in (str, folded):
                names = list(map(spelling, self.names))
                if names.count(spelling(wanted)) > 1:
                    raise BadRecords(f"several columns are named {wanted!r}: give the key's number")
                if spelling(wanted) in names:
                    return names.index(spelling(wanted))
            if not wanted.isdecimal():
                known = (
                    f"the columns are {self.names!r:.300}" if self.names else "there is no header"
                )
                raise BadRecords(
                    f"no column is named {wanted!r}, and {known}: give `key` as a column's name, "
                    "or as its number from 1"
                )
        if not 1 <= int(wanted) <= self.width:
            raise BadRecords(f"there are columns 1 to {self.width}, so `key` cannot be {wanted}")
        return int(wanted) - 1


def read_table(stored: Stored, options: TextOptions = NO_OPTIONS) -> Table:
    chunks, size = decoded(stored, options), HEAD
    try:
        while True:
            head, chunks = peek(chunks, size)
            if table := _table_in(head, len(head) < size, size > MAX_HEADER, options):
                return table
            size *= 8
    except Ambiguous as doubt:
        raise BadRecords(f"{quoted(stored.name)} cannot be read as CSV: {doubt}") from None


@functools.lru_cache(maxsize=4)
def _table_in(head: bytes, is_whole: bool, is_last_try: bool, options: TextOptions) -> Table | None:
    """Finds the dialect and header from a file's first bytes, or returns None if it needs more."""
    start = 0
    for line in itertools.islice(_LINE.finditer(head), options.skip_lines or 0):
        start = line.end()
    if hint := _EXCEL_HINT.match(head, start):
        start = hint.end()
        options = msgspec.structs.replace(options, separator=options.separator or hint[1].decode())
    text = head[start:]
    sample = sniff(text, is_whole, options)
    count = 1 if options.header_rows is None else options.header_rows
    if len(sample.rows) < count + ROWS_WANTED and not (is_whole or is_last_try):
        return None
    first = find_header(sample, options)
    if first is None or _is_one_column(sample, first, options):
        sample = one_column(text, is_whole, options)
        first = find_header(sample, options) or 0
    if not options.separator and (first or sample.width == 1):
        refuse_unusual_separator(text, is_whole, sample, first)
    if options.header_rows is None:
        require_one_header_row(sample.rows[first:])
    return _table_from(sample, first, count, start, is_whole)


def _is_one_column(sample: Sample, first: int, options: TextOptions) -> bool:
    """A header of one cell above wider rows: they are values that happen to hold a separator."""
    widths = [len(row.cells) for row in sample.rows[first : first + 1]]
    return widths == [1] and sample.width > 1 and not options.separator


def _table_from(sample: Sample, first: int, count: int, start: int, is_whole: bool) -> Table:
    above, rows = sample.rows[:first], sample.rows[first:]
    header = rows[:count]
    too_long = sum(len(row.text) for row in header) >= MAX_HEADER
    if too_long or (len(header) < count and not is_whole):
        limit = format_size(MAX_HEADER)
        raise Ambiguous(f"its header is over {limit} long. Look for an unclosed quote")
    if any(sample.dialect.ends_in_quotes(row.text, False) for row in header if sample.fault is row):
        raise Ambiguous('its header has an unclosed quote. Mend it, or set quoting = "none"')
    row_names = count == 1 and has_row_names(rows)
    return Table(
        msgspec.structs.replace(sample.dialect, row_names=row_names),
        b"".join(_with_newline(row.text) for row in header),
        max((len(row.cells) for row in header), default=sample.width if rows else 0) + row_names,
        start + sum(len(row.text) for row in (*above, *header)),
        b"".join(row.text for row in above if row.filled),
        any(row.text.endswith(b"\r") for row in rows[:1]),
    )


def _with_newline(row: bytes) -> bytes:
    return row if row.endswith(b"\n") else row.removesuffix(b"\r") + b"\n"
