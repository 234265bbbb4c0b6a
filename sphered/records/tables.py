"""CSV: its header, and which newlines end a row. Fields are otherwise left as they are.

A quote opens a quoted field only at a field's start, so the one in `5" pipe` is plain text.
"""

import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sectorfs.errors import quoted
from sectorfs.sizes import format_size
from sphered.records.formats import BadRecords

MAX_HEADER = 1 << 20
TITLE_ROWS, TITLE_BYTES = 20, 16 << 10  # how far a table is looked for below a possible title
SEPARATORS = (b",", b";", b"\t", b"|")

_REST_OF_FIELD = rb'(?>(?:[^"]+|"")*)"'
_CLOSING = re.compile(_REST_OF_FIELD)
# A byte-order mark, Excel's note of its separator, and empty rows.
_PREAMBLE = re.compile(rb"(?:\xef\xbb\xbf)?(?:sep=(.)\r?\n)?(?:[ \t,;]*\r?\n)*")


@functools.cache
def _up_to_open_quote(separator: bytes) -> re.Pattern[bytes]:
    mark = re.escape(separator)
    field_start = rb"(?:(?<![^%b\n])|(?<=%b ))" % (mark, mark)
    return re.compile(rb'(?>(?:[^"]+|%b"%b|(?!%b)")*)' % (field_start, _REST_OF_FIELD, field_start))


@dataclass(frozen=True, slots=True)
class Table:
    header: bytes
    separator: bytes
    body: int = 0  # where the rows after the header start

    def ends_in_quotes(self, lines: bytes, starts_in_quotes: bool) -> bool:
        if b'"' not in lines:
            return starts_in_quotes
        position = 0
        if starts_in_quotes:
            if not (closing := _CLOSING.match(lines)):
                return True
            position = closing.end()
        closed = _up_to_open_quote(self.separator).match(lines, position)
        return closed is not None and closed.end() < len(lines)

    def rows(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        unfinished: list[bytes] = []
        for line in lines:
            if self.ends_in_quotes(line, bool(unfinished)):
                unfinished.append(line)
            elif unfinished:
                yield b"".join([*unfinished, line])
                unfinished.clear()
            else:
                yield line
        if unfinished:
            yield b"".join(unfinished)


def table_starting(head: bytes, separator: bytes | None = None) -> Table:
    """The table whose header is the first row of `head`."""
    bare = _unquoted(head[: 64 << 10]).partition(b"\n")[0]
    separator = separator or max(SEPARATORS, key=bare.count)
    header = next(Table(b"", separator).rows(io.BytesIO(head)), b"")
    return Table(header, separator, len(header))


def read_table(name: bytes, chunks: Iterator[bytes]) -> tuple[Table, bytes]:
    """A file's header, and what was taken from `chunks` beyond it."""
    head = b""
    for chunk in chunks:
        head += chunk
        has_next_row = b"\n" in head[_after_preamble(head).body :].lstrip(b" \t,;\r\n")
        if has_next_row or len(head) > MAX_HEADER:
            break
    table = _after_preamble(head)
    if problem := _problem(head, table):
        raise BadRecords(f"{quoted(name)} cannot be read as CSV: {problem}")
    return table, head[table.body :]


def _after_preamble(head: bytes) -> Table:
    preamble = _PREAMBLE.match(head)
    assert preamble
    table = table_starting(head[preamble.end() :], preamble[1])
    body = preamble.end() + table.body
    ending = b"\n" if table.header and not table.header.endswith(b"\n") else b""
    return Table(table.header + ending, table.separator, body)


def _problem(head: bytes, table: Table) -> str:
    if b"\0" in head[:4]:
        return "it is UTF-16 or not text. Save it as UTF-8"
    if re.search(rb"\r[^\r\n]", _unquoted(table.header)):
        return "its lines end with a carriage return alone. Save it with LF or CRLF"
    if table.body > MAX_HEADER:
        return f"its header is over {format_size(MAX_HEADER)} long. Look for an unclosed quote"
    if _may_be_title(head):
        return (
            f"its first row, {quoted(table.header.strip()[:60])}, has other fields than the rows "
            'below, so it may be a title or a comment. Remove it, or use records = "lines"'
        )
    return ""


def _may_be_title(head: bytes) -> bool:
    """Whether a lone field, or a comment of another width, stands above a table."""
    widths: list[int] = []
    head, first = head[:TITLE_BYTES], _after_preamble(head)
    while len(widths) < TITLE_ROWS and (row := _after_preamble(head)).header:
        fields = _unquoted(row.header).rstrip(row.separator + b" \r\n").split(row.separator)
        widths.append(len(fields))
        head = head[row.body :]
    if len(widths) < 2:
        return False
    if widths[0] > 1:
        return first.header.startswith(b"# ") and widths[0] != widths[1]
    return widths[1] > 1 or any(1 < above == below for above, below in itertools.pairwise(widths))


def _unquoted(text: bytes) -> bytes:
    return re.sub(rb'(?<![^,;\t| \n])"' + _REST_OF_FIELD, b"x", text)
