"""Tables as people save them. The head of each file shows its separator and its header."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sectorfs.errors import quoted
from sphered.api import BadInput, Segment, Stream
from udfs._text import HEAD, blocks, decode, head_lines, shared

Key = str | int | list[str | int]  # columns, by name or counted from 1
Row = list[str]
Cells = NDArray[np.object_]

SEPARATORS = "\t;,| "  # of two that fit as well, the earlier is less likely to be part of a value
ROWS_AT_ONCE = 1 << 15
MAX_FIELD = 16 << 20
COMMENT = re.compile(r"#(\s|#|$)")

strip = np.frompyfunc(str.strip, 1, 1)
compose = np.frompyfunc(partial(unicodedata.normalize, "NFC"), 1, 1)


class Layout(NamedTuple):
    start: int  # the offset of the first row of data
    separator: str
    order: tuple[int, ...]  # where this file has each of the table's columns


class Table(NamedTuple):
    name: str  # of its first file
    layouts: list[Layout | None]  # for each file; None for an empty one
    names: Row  # none if there is no header
    width: int
    key: list[int]
    first_keys: Row

    @property
    def other_columns(self) -> list[int]:
        return [column for column in range(self.width) if column not in self.key]

    def title(self, column: int) -> str:
        return self.names[column] if self.names else ""


def describe(stream: Stream, key: Key, has_header: bool, separator: str) -> Table:
    if len(separator) > 1 or separator in ('"', "\n", "\r"):
        raise BadInput("the parameter 'separator' must be one character, such as ';'")
    wanted = key if isinstance(key, list) else [key]
    if len(set(map(type, wanted))) != 1:
        raise BadInput(f"the key {key} must be columns' names, or else their numbers")
    first: Table | None = None
    layouts: list[Layout | None] = []
    for number, (name, _) in enumerate(stream.parts):
        table = describe_file(name, stream.head(number, HEAD), wanted, has_header, separator)
        first = first or table
        layouts.append(aligned(table, first) if table and first else None)
    if not first:
        raise BadInput(f"{quoted(stream.parts[0].name)} is empty")
    return first._replace(layouts=shared(layouts))


def aligned(file: Table, first: Table) -> Layout | None:
    """A further file's layout, with its columns in the order of the first's."""
    (layout,) = file.layouts
    names, own = folded(first.names), folded(file.names)
    if file.width != first.width or sorted(own) != sorted(names):
        raise BadInput(f"{quoted(file.name)} and {quoted(first.name)} differ in their columns")
    return layout._replace(order=(*map(own.index, names),)) if layout and own != names else layout


def describe_file(
    name: str, head: bytes, key: Sequence[str | int], has_header: bool, separator: str
) -> Table | None:
    lines = [each for each in head_lines(name, head) if each[1].strip()]
    separator = separator or find_separator([line for _, line in lines[:200]])
    rows = list(rows_with_ends(lines, separator))
    key_names = folded([each for each in key if isinstance(each, str)])
    if not key_names:
        rows = [(start, end, row) for start, end, row in rows if not COMMENT.match(row[0])]
    if not rows:
        return None
    usual = Counter(len(row) for *_, row in rows).most_common(1)[0][0]
    if key_names:
        fitting = [each for each in rows if set(key_names) <= set(folded(unmarked(each[2])))]
        if not fitting:
            raise BadInput(
                f"{quoted(name)} has no header with {key}; it begins with {rows[0][2]!r:.300}. "
                "Give 'key' and 'right_key' as columns' names, or as numbers counted from 1"
            )
        top = next((each for each in fitting if len(each[2]) >= usual), fitting[0])
    else:  # what stands above the table has one cell, or fewer than the header
        top = next(each for each in rows if len(each[2]) >= min(usual, usual * has_header or 2))
    names = unmarked(top[2]) if key_names or has_header else []
    first_row = top[1] if names else top[0]
    body = [row for start, _, row in rows if start >= first_row]
    width = len(names) or max(map(len, body))
    columns = [folded(names).index(each) for each in key_names] or [int(n) - 1 for n in key]
    if not columns or not all(0 <= column < width for column in columns):
        raise BadInput(f"{quoted(name)} has columns 1 to {width}, so the key cannot be {key}")
    layout = Layout(first_row, separator, tuple(range(width)))
    first_keys = [row[columns[0]] for row in body if len(row) > columns[0] and row[columns[0]]]
    return Table(name, [layout], names, width, columns, first_keys[:100])


def find_separator(lines: list[str]) -> str:
    """The one that cuts most rows into the same number of cells."""

    def fit(separator: str) -> float:
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if row)
        agreeing = max((count for width, count in widths.items() if width > 1), default=0)
        return agreeing / max(1, widths.total()) * (0.7 if separator == " " else 1)

    csv.field_size_limit(MAX_FIELD)
    lines = [line for line in lines if not COMMENT.match(line)]
    best = max(SEPARATORS, key=fit)
    return best if fit(best) >= 0.4 else ","  # a single column


def rows_with_ends(lines: list[tuple[int, str]], separator: str) -> Iterator[tuple[int, int, Row]]:
    reader = csv.reader((line for _, line in lines), delimiter=separator, skipinitialspace=True)
    first = 0
    for row in reader:
        offset, line = lines[reader.line_num - 1]
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield lines[first][0], offset + len(line.encode()), cells
        first = reader.line_num


def unmarked(header: Row) -> Row:
    """A header may be written as a comment."""
    return header[1:] if header[0] == "#" else [header[0].removeprefix("# "), *header[1:]]


def folded(names: Row) -> Row:
    return [unicodedata.normalize("NFC", name).strip().lstrip("#").casefold() for name in names]


def require_same_spelling(left: Table, right: Table) -> None:
    if len(left.key) != len(right.key):
        raise BadInput("'key' and 'right_key' must name the same number of columns")
    for one, other in ((left, right), (right, left)):
        with_point = [key for key in one.first_keys if re.fullmatch(r"-?\d+\.0", key)]
        if with_point and other.first_keys and all(map(str.isdigit, other.first_keys)):
            raise BadInput(
                f"{quoted(one.name)} has keys such as {with_point[0]}, and the other table "
                "whole numbers. Keys are compared as text: save both in one way"
            )


def read_rows(segment: Segment, table: Table) -> Iterator[tuple[Cells, Cells]]:
    """Keys and cells, of many rows at a time."""
    if not (layout := table.layouts[segment.part]):
        return
    csv.field_size_limit(MAX_FIELD)
    texts = (decode(segment.name, data, offset) for offset, data in blocks(segment, layout.start))
    lines = itertools.chain.from_iterable(io.StringIO(text, newline="") for text in texts)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True, strict=True)
    try:
        while rows := list(itertools.islice(reader, ROWS_AT_ONCE)):
            for uneven in np.flatnonzero(np.fromiter(map(len, rows), int) != table.width):
                rows[uneven] = evened(segment.name, rows[uneven], table.width)
            cells = strip(np.array(rows, object))
            cells = cells[cells.astype(bool).any(axis=1)][:, list(layout.order)]
            if len(cells):
                keys = np.add.reduce(cells[:, table.key] + "\x1f", axis=1)
                yield np.asarray(compose(keys)), cells
    except csv.Error as error:
        offset = max(segment.offset, layout.start)
        where = f"{quoted(segment.name)}, {reader.line_num} lines after byte {offset}"
        raise BadInput(f"{where}: {error}. Look for a stray or unclosed quote") from None


def evened(name: str, row: Row, width: int) -> Row:
    """A row without its spare empty cells. A comment or a blank line becomes an empty row."""
    if not "".join(row).strip() or row[0].startswith("#"):
        return [""] * width
    if len(row) < width or "".join(row[width:]).strip():
        raise BadInput(
            f"{quoted(name)} has {width} columns, but {len(row)} in the row {row!r:.200}: "
            "mend it, or set 'separator' under [params]"
        )
    return row[:width]


def as_csv(rows: list[Row]) -> list[str]:
    """Each row as a line without its end."""
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append)).writerows(rows)
    return list(map(str.removesuffix, lines, itertools.repeat("\r\n")))
