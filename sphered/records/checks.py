"""Holding all of a table's rows to the dialect that its start showed.

A row may have more or fewer cells than the header. It is refused only if it also bears the marks
of another quoting, since the rows about it would then be cut in the wrong places.
"""

import re
from collections.abc import Iterable, Iterator

from sphered.records.dialects import NO_SEPARATOR
from sphered.records.formats import BadRecords
from sphered.records.sniffing import joins_rows
from sphered.records.tables import Table

_MARKS = (b'"', b"'", b"\\")


def checked(
    what: str, table: Table, chunks: Iterable[bytes], *, is_stated: bool, before: bytes = b""
) -> Iterator[bytes]:
    """Passes rows on, in blocks. `is_stated` if the spec gives the quoting; `before` ends the row
    above the first."""
    dialect = table.dialect
    for block in dialect.blocks(chunks):
        position = 0 if any(mark in block or mark in before for mark in _MARKS) else len(block)
        while position < len(block):
            if dialect.separator != NO_SEPARATOR and not is_stated:
                position = dialect.end_of_even_rows(block, position, table.width or 1)
            row = dialect.row_at(block, position)
            above = (before + block[max(position - 3, 0) : position])[-3:]
            if row and (problem := _problem(table, row, above, is_stated)):
                shown = row[:80].decode(errors="replace")
                raise BadRecords(f"{what} cannot be read as CSV: the row {shown!r} {problem}")
            position += len(row)
        before = block[-3:]
        yield block


def _problem(table: Table, row: bytes, above: bytes, is_stated: bool) -> str:
    dialect = table.dialect
    if not dialect.end_of_rows(row) and not dialect.end_of_rows(row + b"\n"):
        return 'has a quote that never closes. Mend it, or set quoting = "none" if quotes are text'
    if is_stated:
        return ""
    advice = (
        'Set `quoting` to "none" if quotes are text, to "double" if a quote in a quoted cell is '
        'written twice, or to "backslash" or "single"'
    )
    if not dialect.is_well_formed(row):
        return f"has text after a closing quote. {advice}"
    if dialect.quote and joins_rows(dialect, row, table.width):
        return f"may be several rows with bare quotes. {advice}"
    if dialect.separator == NO_SEPARATOR:
        if (
            row.count(b'"') % 2
            and re.search(rb'^[^"]*[^\w"]"', row)
            and dialect.quoting == "double"
        ):
            return "has a quote that does not close on its line. Set `separator`, or `quoting`"
    elif (width := len(dialect.cells_of(row))) != table.width and row.strip():
        may_be_continued = above.rstrip(b"\r\n").endswith(b"\\")
        if may_be_continued or _has_other_quoting(table, row):
            return f"has {width} cells and not {table.width}. {advice}"
    return ""


def _has_other_quoting(table: Table, row: bytes) -> bool:
    dialect, mark = table.dialect, re.escape(table.dialect.separator.encode())
    quotes = b"\"'".replace(dialect.quote, b"")
    opens = rb"""(?:^|%b)(?: +["']|[%b])""" % (mark, quotes)
    only_closes = [rb"^[^%b]*%b(?:%b[^%b]*|\r?)$" % (q, q, mark, q) for q in (b'"', b"'")]
    signs = [opens, *only_closes, rb"\n."]
    if not dialect.escape:
        signs.append(rb"""\\["'\r\n%b]""" % mark)
    return bool(re.search(b"|".join(signs), row))
