"""Finding a table's header among its first rows.

Rows above it are left out only on firm signs that they are a title, since they might be data.
"""

import itertools
from collections.abc import Sequence

from sectorfs.errors import quoted
from sphered.records.formats import TextOptions
from sphered.records.names import is_number, looks_like_names, looks_like_values
from sphered.records.sniffing import Ambiguous, Row, Sample, is_comment

ROWS_BELOW = 50  # that show what a column holds
LONGEST_TITLE = 20  # in rows, not counting comments
MOSTLY = 0.8


def find_header(sample: Sample, options: TextOptions) -> int | None:
    """The place of the table's first row, or None if its separator is just text in some values."""
    rows = sample.rows
    written = [place for place, row in enumerate(rows) if row.filled]
    if options.skip_lines is not None or not written:
        return next((place for place, row in enumerate(rows) if row.text.strip()), len(rows))
    if rows[written[0]].text.startswith(b"```"):
        raise Ambiguous("it stands between ``` lines. Remove them")
    comments = list(itertools.takewhile(lambda place: is_comment(rows[place]), written))
    if comments and len(rows[comments[-1]].cells) == sample.width > 1:
        if comments[-1] == written[-1] or not _looks_like_names(rows, written[len(comments)]):
            return comments[-1]  # a header may be written as a comment
    elif sample.width == 1:
        return written[0]
    written = written[len(comments) :]
    return _below_title(sample, written, options) if written else comments[0]


def require_one_header_row(rows: Sequence[Row]) -> None:
    first, *below = [row.cells for row in rows[: ROWS_BELOW + 2] if row.filled] or [[]]
    if looks_like_values(first, below):
        raise Ambiguous(
            f"its first row, {_shown(first)}, looks like data and not like a header. "
            "Set header_rows = 0 if there is no header, or else 1"
        )
    if below and looks_like_names(below[0], below[1:], least=2):
        raise Ambiguous(
            f"its second row, {_shown(below[0])}, has words above numbers, so it may be a part of "
            "the header. Set header_rows = 2 if it is, header_rows = 1 if it is data, or "
            "`skip_lines` if the first is a title"
        )


def _below_title(sample: Sample, written: list[int], options: TextOptions) -> int | None:
    rows, first = sample.rows, written[0]
    near = written[: LONGEST_TITLE + 1]
    for count, place in enumerate(near[1:], 1):
        is_set_off = not rows[place - 1].filled and len(rows[place].cells) == sample.width
        is_fuller = all(rows[above].filled < rows[place].filled for above in near[:count])
        if is_set_off and is_fuller and _looks_like_names(rows, place):
            return place
    least = min(2, max(rows[place].filled for place in near))

    def is_full(place: int) -> bool:
        row = rows[place]
        is_lone = row.filled < least and bool(row.cells[0].strip())
        return len(row.cells) == sample.width and not is_lone

    header = next(filter(is_full, near), first)
    if header == first:
        return first
    title = [rows[place] for place in near if place < header]
    is_set_off = not rows[header - 1].filled
    has_names = _looks_like_names(rows, header)
    has_numbers = any(map(is_number, rows[header].cells))
    if any(row.filled > 1 for row in title):
        if is_set_off and has_names and all(len(row.cells) != sample.width for row in title):
            return header
        if not (is_set_off or has_names) and len(title[0].cells) > 1:
            return first  # a header need not be as wide as its rows
    elif has_names or (is_set_off and not has_numbers and header != written[-1]):
        return header
    elif all(len(row.cells) == 1 for row in title):
        widths = [len(rows[place].cells) for place in written[len(title) :]]
        is_table = options.separator or (sample.dialect.separator == "\t" and len(widths) > 2)
        if widths.count(sample.width) < MOSTLY * len(widths) or len(title) >= len(widths) > 1:
            return first if options.separator else None
        if len(widths) > 1 and (is_set_off or (is_table and not has_numbers)):
            return header
    elif options.header_rows is not None:
        return first
    lines = sum(len(row.text.splitlines()) for row in rows[:header])
    raise Ambiguous(
        f"its first row, {_shown(title[0].cells)}, has other cells than the rows below, so it may "
        f"be a title. Set skip_lines = {lines} if it is, and skip_lines = 0 if it is not"
    )


def _looks_like_names(rows: Sequence[Row], place: int) -> bool:
    below = [row.cells for row in rows[place + 1 : place + 1 + ROWS_BELOW]]
    return looks_like_names(rows[place].cells, below)


def _shown(cells: Sequence[str]) -> str:
    return quoted(", ".join(filter(None, cells))[:60])
