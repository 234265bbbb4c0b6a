"""How a table is written: where its rows end, and what their cells are.

Rows are passed on as bytes, unchanged. A quote opens a quoted field only at a field's start, so
the one in `5" pipe` is plain text.
"""

import csv
import functools
import io
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sectorfs.wire.messages import Message
from sphered.records.formats import QUOTINGS

NO_SEPARATOR = "\x1f"  # for a table of one column
LONGEST_CELL = (1 << 31) - 1

_NO_LINE_ENDS = bytes.maketrans(b"\r\n", b"  ")


class Dialect(Message, frozen=True):
    """How a table separates and quotes its cells, and the parsing of rows written so."""

    separator: str = ","
    quoting: str = "double"
    spaced: bool = False  # the spaces after a separator are no part of a cell
    row_names: bool = False  # the header has no cell for the first column, as R writes it

    def __post_init__(self) -> None:
        is_mark = len(self.separator) == 1 and self.separator not in "\0\r\n\"'\\"
        if not (is_mark and self.separator.isascii() and self.quoting in QUOTINGS):
            raise ValueError("there is no such dialect")

    @property
    def quote(self) -> bytes:
        return QUOTINGS[self.quoting][0].encode()

    @property
    def escape(self) -> bytes:
        return QUOTINGS[self.quoting][1].encode()

    def ends_in_quotes(self, lines: bytes, starts_in_quotes: bool) -> bool:
        """Whether a quoted cell is still open at the end of the lines.

        The dialect must have no escape character.
        """
        if not self.quote or self.quote not in lines:
            return starts_in_quotes
        lines = self.quote * starts_in_quotes + lines.removesuffix(b"\n") + b"\n"
        return self.end_of_rows(lines) < len(lines)

    def end_of_rows(self, text: bytes, *, cr: bool = False) -> int:
        """Where the last whole row ends. With `cr`, a carriage return alone ends a row too."""
        if not cr and self._is_bare(text):
            return text.rfind(b"\n") + 1
        found = _grammar(self, cr).rows.match(text)
        return found.end() if found else 0

    def blocks(self, chunks: Iterable[bytes], *, cr: bool = False) -> Iterator[bytes]:
        """The same bytes in blocks of whole rows. The last may hold a row that never ends."""
        held: list[bytes] = []
        size = tried = 0
        for chunk in chunks:
            held.append(chunk)
            size += len(chunk)
            if size > 2 * tried:  # so that a very long row is not searched again for each chunk
                text = b"".join(held)
                if end := self.end_of_rows(text, cr=cr):
                    yield text[:end]
                held = [text[end:]]
                size = tried = len(text) - end
        if text := b"".join(held):
            yield text

    def split(self, block: bytes, *, cr: bool = False) -> Iterator[bytes]:
        if not cr and self._is_bare(block):
            yield from io.BytesIO(block)
            return
        position = 0
        while position < len(block):
            yield (row := self.row_at(block, position, cr=cr))
            position += len(row)

    def row_at(self, block: bytes, position: int, *, cr: bool = False) -> bytes:
        found = _grammar(self, cr).row.match(block, position)
        return found[0] if found else block[position:]

    def rows(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for block in self.blocks(chunks):
            yield from self.split(block)

    def with_newlines(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Makes LF of each CR that ends a row, and leaves those within cells."""
        for block in self.blocks(chunks, cr=True):
            rows = self.split(block, cr=True)
            yield b"".join(row[:-1] + b"\n" if row.endswith(b"\r") else row for row in rows)

    def cells(self, rows: Iterable[bytes], errors: str = "surrogateescape") -> Iterator[list[str]]:
        """Raises csv.Error for a carriage return in a cell that is not quoted."""
        csv.field_size_limit(LONGEST_CELL)
        quote, escape = QUOTINGS[self.quoting]
        return csv.reader(
            (row.decode(errors=errors) for row in rows),
            delimiter=self.separator,
            quotechar=quote or None,
            escapechar=escape or None,
            quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
        )

    def cells_of(self, row: bytes) -> list[str]:
        if self.spaced or not self._is_bare(row):
            try:
                return next(self.cells([row]), [])
            except csv.Error:
                return next(self.cells([row.translate(_NO_LINE_ENDS)]), [])
        return row.rstrip(b"\r\n").decode(errors="surrogateescape").split(self.separator)

    def is_well_formed(self, row: bytes) -> bool:
        """Whether each quoted field closes, and ends there."""
        return self._is_bare(row) or bool(_well_formed(self, 0).fullmatch(row))

    def end_of_even_rows(self, block: bytes, position: int, width: int) -> int:
        """Passes over well-formed rows of one line and `width` cells."""
        found = _well_formed(self, width).match(block, position)
        return found.end() if found else position

    def _is_bare(self, text: bytes) -> bool:
        quote, escape = _SPECIAL[self.quoting]
        return not (quote and quote in text) and not (escape and escape in text)


_SPECIAL = {name: (quote.encode(), escape.encode()) for name, (quote, escape) in QUOTINGS.items()}


class _Grammar(NamedTuple):
    row: re.Pattern[bytes]
    rows: re.Pattern[bytes]


def _any_number_of(pattern: bytes) -> bytes:
    """Returns a regex that repeats `pattern` and never backtracks.

    `*+` would say the same, but goes wrong before Python 3.11.5.
    """
    return b"(?>(?:%b)*)" % pattern


def _text(dialect: Dialect, without: bytes, but: bytes = b"") -> bytes:
    """Has none of the characters `without`, unless they are escaped or a part of `but`."""
    run = b"[^%b%b]*+" % (without, re.escape(dialect.escape))
    special = b"|".join(filter(None, [but, dialect.escape and rb"\\."]))
    return run + _any_number_of(b"(?:%b)%b" % (special, run)) if special else run


def _quoted(dialect: Dialect, without: bytes = b"") -> bytes:
    quote = dialect.quote
    return quote + _text(dialect, quote + without, 2 * quote) + quote


@functools.cache
def _grammar(dialect: Dialect, cr: bool) -> _Grammar:
    quote, mark = dialect.quote, re.escape(dialect.separator.encode())
    ends = rb"\r\n" if cr else rb"\n"
    quotes = b""
    if quote:
        start = b"(?<![^%b%b])" % (mark, ends)
        if dialect.spaced:
            start = b"(?:%b|(?<= )(?<![^%b%b] ))" % (start, mark, ends)
        quotes = b"%b%b|(?!%b)%b" % (start, _quoted(dialect), start, quote)
    # A CR at the very end may yet turn out to have its LF.
    row = _text(dialect, quote + ends, quotes) + (rb"(?:\r{0,2}\n|\r(?!\r?\Z))" if cr else rb"\n")
    return _Grammar(re.compile(row, re.DOTALL), re.compile(_any_number_of(row), re.DOTALL))


@functools.lru_cache(maxsize=256)
def _well_formed(dialect: Dialect, width: int) -> re.Pattern[bytes]:
    """Returns a regex for a run of one-line rows, each with `width` cells.

    If `width` is 0, it matches a single row of any width, which may span lines.
    """
    mark = re.escape(dialect.separator.encode())
    field = _text(dialect, mark + rb"\n")
    if quote := dialect.quote:
        spaces = b"" if dialect.separator == " " else b" *+"
        before = spaces if dialect.spaced else b""
        quoted = before + _quoted(dialect, rb"\n" if width else b"") + spaces
        field = b"(?:%b|(?!%b%b)%b)" % (quoted, before, quote, field)
    if width:
        return re.compile(_any_number_of(rb"%b(?:%b%b){%d}\r?\n" % (field, mark, field, width - 1)))
    return re.compile(rb"%b%b\r*\n?" % (field, _any_number_of(mark + field)), re.DOTALL)
