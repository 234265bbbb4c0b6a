"""Finding a table's header among its first rows.

Rows above it are left out only on firm signs that they are a title, since they might be data.
"""

import itertools
from collections.abc import Sequence

from sectorfs.errors import quoted
from sphered.records.formats import TextOptions
from sphered.records.names import is_number, looks_like_names, looks_like_values
from sphered.records.sniffing import Ambiguous, Sample, SampleRow, is_comment, is_prose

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
    if sample.width == 1 or comments == written:
        return written[0]
    written = written[len(comments) :]
    if has_row_names(rows[written[0] :]):
        return written[0]
    as_wide = itertools.takewhile(lambda at: len(rows[at].cells) == sample.width, comments[::-1])
    if (headers := list(as_wide)) and not _looks_like_names(rows, written[0]):
        return headers[-1]  # a header may be written as a comment
    return _below_title(sample, written, options)


def has_row_names(rows: Sequence[SampleRow]) -> bool:
    """Whether each row starts with a name of its own, for which the header has no cell."""
    header, *below = [row.cells for row in rows if row.filled] or [[]]
    if len(header) < 2 or len(below) < 2 or any(len(row) != len(header) + 1 for row in below):
        return False
    return len({row[0] for row in below}) == len(below) and any(row[-1].strip() for row in below)


def require_one_header_row(rows: Sequence[SampleRow]) -> None:
    first, *below = [row.cells for row in rows[: ROWS_BELOW + 2] if row.filled] or [[]]
    if has_row_names(rows):
        first = ["", *first]
    if looks_like_values(first, below):
        raise Ambiguous(
            f"its first row, {_shown(first)}, looks like data and not like a header. "
            "Set header_rows = 0 if there is no header, or else 1"
        )
    if below and (looks_like_names(below[0], below[1:], least=2) or _is_a_rule(below[0])):
        raise Ambiguous(
            f"its second row, {_shown(below[0])}, is unlike the rows below, so it may be a part of "
            "the header. Set header_rows = 2 if it is, header_rows = 1 if it is data, or "
            "`skip_lines` if the first is a title"
        )


def _below_title(sample: Sample, written: list[int], options: TextOptions) -> int | None:
    rows, first = sample.rows, written[0]
    near = written[: LONGEST_TITLE + 1]
    if (header := _below_details(sample, near)) is not None:
        return header
    least = min(2, max(rows[place].filled for place in near))

    def is_full(place: int) -> bool:
        row = rows[place]
        is_lone = row.filled < least and bool(row.cells[0].strip())
        return len(row.cells) == sample.width and not is_lone

    if (header := next(filter(is_full, near), first)) == first:
        return first
    title = [rows[place] for place in written if place < header]
    widths = [len(rows[place].cells) for place in written if place >= header]
    gap = rows[header - 1]  # a spreadsheet pads both it and the title, or neither
    is_gap = not gap.filled and (len(title[0].cells) > 1 or not gap.text.strip())
    is_set_off = is_gap and len(widths) > 1
    has_names = _looks_like_names(rows, header) and 2 * widths.count(sample.width) > len(widths)
    if _may_be_one_value(rows[header]) and all(len(row.cells) == 1 for row in title):
        is_set_off, has_names = False, has_names and widths.count(sample.width) > 2
    has_numbers = any(map(is_number, rows[header].cells))
    if any(row.filled > 1 for row in title):
        if is_set_off and has_names and all(len(row.cells) != sample.width for row in title):
            return header
        if not (is_set_off or has_names) and len(title[0].cells) > 1:
            return first  # a header need not be as wide as its rows
    elif has_names or (is_set_off and not has_numbers):
        return header
    elif all(len(row.cells) == 1 for row in title):
        if widths.count(sample.width) < MOSTLY * len(widths):
            return first if options.separator else None
        # Values often hold commas, but hardly ever does each hold a tab.
        is_tsv = sample.dialect.separator == "\t" and len(widths) > 2 and len(set(widths)) == 1
        if is_set_off or (is_tsv and not has_numbers):
            return header
    elif options.header_rows is not None:
        return first
    lines = sum(len(row.text.splitlines()) for row in rows[:header])
    raise Ambiguous(
        f"its first row, {_shown(title[0].cells)}, has other cells than the rows below, so it may "
        f"be a title. Set skip_lines = {lines} if it is, and skip_lines = 0 if it is not"
    )


def _below_details(sample: Sample, near: list[int]) -> int | None:
    """A header that an empty row sets off from such as `Exported by,Ann`."""
    rows = sample.rows
    for count, place in enumerate(near[1:], 1):
        top, *others = above = [rows[each] for each in near[:count]]
        is_set_off = not rows[place - 1].filled and len(rows[place].cells) == sample.width
        is_slight = all(row.filled < min(rows[place].filled, 3) for row in above)
        if is_set_off and is_slight and _looks_like_names(rows, place):
            is_a_table = looks_like_names(top.cells, [row.cells for row in others], least=2)
            return None if is_a_table else place
    return None


def _looks_like_names(rows: Sequence[SampleRow], place: int) -> bool:
    below = [row.cells for row in rows[place + 1 : place + 1 + ROWS_BELOW]]
    return looks_like_names(rows[place].cells, below)


def _may_be_one_value(row: SampleRow) -> bool:
    """Whether the row could come from a table of one column, as `Lee, Ann` or an empty row can."""
    return is_prose(row) or row.filled < 2 or not any(map(str.isalnum, "".join(row.cells)))


def _is_a_rule(cells: Sequence[str]) -> bool:
    """Dashes alone, as under the names that a database prints, or in place of units."""
    return len(cells) > 1 and not "".join(cells).strip("-= ")


def _shown(cells: Sequence[str]) -> str:
    return quoted(", ".join(filter(None, cells))[:60])
