"""A side of the join: the columns that its files share, and its rows as keys and cells."""

import contextlib
import csv
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sectorfs.errors import quoted
from sphered.api import BadInput, BadRecords, Segment, Stream, Table, folded

Key = str | int | list[str | int]  # columns, by name or counted from 1
Row = list[str]
Cells = NDArray[np.object_]
Options = dict[str, Any]  # of a stage, on how its tables are written

ROWS_AT_ONCE = 1 << 15
LONGEST_TITLE = 10  # lines
KEY_END = "\x1f"  # follows each cell of a key
COMMENT = re.compile(r"#(\s|#|$)")

strip = np.frompyfunc(str.strip, 1, 1)
compose = np.frompyfunc(partial(unicodedata.normalize, "NFC"), 1, 1)


class Side(NamedTuple):
    name: str  # of its first file
    options: Options
    names: Row  # none if there is no header
    width: int
    key: list[int]

    @property
    def other_columns(self) -> list[int]:
        return [column for column in range(self.width) if column not in self.key]

    def titles(self, columns: list[int]) -> Row:
        return [self.names[column] if self.names else "" for column in columns]


def describe(stream: Stream, key: list[str | int], options: Options) -> Side:
    if not key:
        raise BadInput("the key must name at least one column")
    try:
        return _describe(stream, key, options)
    except BadRecords:
        for more in _settled_by_names(stream, key, options):
            with contextlib.suppress(BadRecords, BadInput):
                return _describe(stream, key, options | more)
        raise


def _describe(stream: Stream, key: list[str | int], options: Options) -> Side:
    first: Side | None = None
    for number, (name, _) in enumerate(stream.parts):
        if not (table := stream.table(number, **options)).width:
            continue
        names = names_in(table)
        try:
            columns = table.columns(key)
        except BadRecords as error:
            raise BadRecords(f"{quoted(name)}: {error}") from None
        is_open = not options.get("separator", stream.options.separator) and key == [1]
        if table.width == 1 and is_open and _has_spaced_columns(stream, number, options):
            raise BadInput(
                f"{quoted(name)} may be one column, or several with spaces between. Set "
                'separator = " " for several, or separator = "," for one'
            )
        # A spreadsheet may save empty columns at the right, and a header may end with a separator.
        width = max(len(names), max(columns) + 1) if names else table.width
        names += [""] * (width - len(names)) if names else []
        first = first or Side(name, options, names, width, columns)
        if (width, sorted(map(folded, names))) != (first.width, sorted(map(folded, first.names))):
            raise BadInput(f"{quoted(name)} and {quoted(first.name)} differ in their columns")
    if not first:
        raise BadInput(f"{quoted(stream.parts[0].name)} is empty")
    return first


def _has_spaced_columns(stream: Stream, part: int, options: Options) -> bool:
    with contextlib.suppress(BadRecords):
        return stream.table(part, **options | {"separator": " ", "header_rows": 0}).width > 1
    return False


def _settled_by_names(stream: Stream, key: list[str | int], options: Options) -> Iterator[Options]:
    """Where a table leaves its title or its separator open, the row with the key's names tells."""
    if not all(isinstance(each, str) for each in key):
        return
    if options.get("skip_lines", stream.options.skip_lines) is None:
        widest = 1
        for count in range(LONGEST_TITLE + 1):
            with contextlib.suppress(BadRecords):
                table = stream.table(0, **options | {"skip_lines": count, "header_rows": 1})
                if (filled := sum(map(bool, table.names))) > widest:  # a title has fewer cells
                    widest = filled
                    yield {"skip_lines": count}
    if not options.get("separator", stream.options.separator):
        yield {"separator": " "}


def names_in(table: Table) -> Row:
    names = list(table.names)
    while names and not names[-1]:
        names.pop()
    return [names[0].removeprefix("# "), *names[1:]] if names else []


def distinct(left: Row, right: Row) -> Row:
    """The output's header. Letter case does not tell names apart, as in SQL."""
    given, taken, names = {*map(folded, left + right)}, set[str](), []
    for number, name in enumerate(left + right, 1):
        if folded(name) in taken:
            stem = name + "_right" * (number > len(left)) if name else f"column_{number}"
            choices = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
            name = next(each for each in choices if folded(each) not in given)
            given.add(folded(name))
        taken.add(folded(name))
        names.append(name)
    return names


def read_rows(segment: Segment, side: Side) -> Iterator[tuple[Cells, Cells]]:
    """Keys and cells, of many rows at a time. A key is empty if any of its cells is."""
    if not segment.table or not segment.table.width:
        return
    order, rows = _order(names_in(segment.table), side), segment.cells()
    if segment.is_first and not side.names:
        rows = itertools.dropwhile(lambda row: COMMENT.match(row[0]), rows)
    while some := list(itertools.islice(rows, ROWS_AT_ONCE)):
        for uneven in np.flatnonzero(np.fromiter(map(len, some), int) != side.width):
            some[uneven] = _evened(segment.name, some[uneven], side.width)
        cells = strip(np.array(some, object))
        cells = cells[cells.astype(bool).any(axis=1)][:, order]
        if len(cells):
            keys = np.asarray(compose(np.add.reduce(cells[:, side.key] + KEY_END, axis=1)))
            keys[~cells[:, side.key].astype(bool).all(axis=1)] = ""
            yield keys, cells


def _order(names: Row, side: Side) -> list[int]:
    """Where a file has each of the side's columns. Those of one name keep their order."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names + [""] * (side.width - len(names))):
        places.setdefault(folded(name), []).append(place)
    return [places[folded(name)].pop(0) for name in side.titles(list(range(side.width)))]


def _evened(name: str, row: Row, width: int) -> Row:
    """A row without its spare empty cells. A comment or a blank line becomes an empty row."""
    if len(row) > width and not "".join(row[width:]).strip():
        return row[:width]
    if len(row) == 1 and re.fullmatch(r"\(\d+ rows?\)", row[0]):  # psql ends a table so
        return [""] * width
    if not "".join(row).strip() or COMMENT.match(row[0]) or (row[0][:1] == "#" and not row[1:]):
        return [""] * width
    raise BadInput(
        f"{quoted(name)} has {width} columns, but {len(row)} in the row {row!r:.200}: "
        "mend it, or set `separator` or `quoting`"
    )


def as_csv(rows: Iterable[Row]) -> list[str]:
    """Formats each row as a line of CSV, with no line ending."""
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append)).writerows(rows)
    return list(map(str.removesuffix, lines, itertools.repeat("\r\n")))
