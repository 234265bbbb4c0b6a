"""Edge lists as people save them. The head of each file shows how the rest is laid out."""

import contextlib
import csv
import io
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sectorfs.errors import quoted
from sphered.api import BadInput
from udfs._text import HEAD, decode, head_lines

Columns = tuple[int | str, int | str]  # by name, or counted from 1
Edges = NDArray[np.int64]  # a row for each: source and target

ERROR_CELL = r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!)"  # a spreadsheet's, and no comment
NOT_AN_EDGE = re.compile(rf"""\s*("?(?!{ERROR_CELL})(#|%|//)|[\s,;|"]*$)""")
LARGEST_FLOAT_ID = 10**11  # spreadsheets round from here on
SOURCE = re.compile(r"(source|src|from|start|origin)([ _]?(node|vertex))?([ _]?id)?")
TARGET = re.compile(r"(target|dst|dest|destination|to|end)([ _]?(node|vertex))?([ _]?id)?")
ATTRIBUTE = re.compile(r"$|.*(weight|time|date|label|type|rating|cost|dist|count|value|sign)")


class Layout(NamedTuple):
    start: int  # the offset of the first edge
    separator: str  # a space stands for any white space
    columns: tuple[int, int]


def find_layout(name: str, head: bytes, wanted: Columns | None) -> Layout:
    above: list[list[str]] = []
    doubtful: dict[int, BadInput] = {}  # by width: a line with a number, a title or a broken edge
    for start, line in head_lines(name, head):
        if NOT_AN_EDGE.match(line):
            continue
        separator = separator_of(line)
        fields = split(line, separator)
        ids = [vertex_id(field) is not None for field in fields]
        has_header = any(len(row) == len(fields) for row in above[-3:])
        if ids[:2] == [True, True] or (sum(ids) > 1 and (has_header or wanted)):
            if len(fields) in doubtful:
                raise doubtful[len(fields)]
            return Layout(start, separator, find_columns(name, above, len(fields), wanted))
        if re.fullmatch(r"[-+\d.,;\s]+", line):
            raise not_an_edge(name, start, line)
        if any(ids):
            doubtful.setdefault(len(fields), not_an_edge(name, start, line))
        above.append([field.lower() for field in fields])
    if len(above) > 1 or doubtful:
        raise BadInput(
            f"{quoted(name)} has no line of two vertex ids near its start, only such as "
            f"{' '.join(above[-1])[:80]!r}: vertices must be whole numbers"
        )
    return Layout(0 if len(head) == HEAD else len(head), " ", (0, 1))


def find_columns(
    name: str, above: list[list[str]], width: int, wanted: Columns | None
) -> tuple[int, int]:
    """Which fields are the source and the target, given the lines above the first edge."""
    if wanted and all(isinstance(column, int) for column in wanted):
        if not all(1 <= int(column) <= width for column in wanted):
            raise BadInput(f"{quoted(name)} has columns 1 to {width}, so not {list(wanted)}")
        return int(wanted[0]) - 1, int(wanted[1]) - 1
    patterns = [re.escape(str(each).lower()) for each in wanted] if wanted else [SOURCE, TARGET]
    headers = [row for row in above if len(row) >= 2]
    for row in reversed(headers):
        found = [[n for n, each in enumerate(row) if re.fullmatch(p, each)] for p in patterns]
        if all(found) and len(row) == width:
            return found[0][0], found[1][0]
    if wanted:
        raise BadInput(f"{quoted(name)} has no header that names the columns {list(wanted)}")
    if width == 2 or not headers or len(headers[-1]) != width:
        return 0, 1
    ends = [n for n, each in enumerate(headers[-1]) if not ATTRIBUTE.match(each)]
    if len(ends) != 2:
        raise BadInput(
            f"{quoted(name)} has the columns {headers[-1][:20]}: say which are an edge's ends "
            "under [params], as columns = ['from', 'to'] or columns = [1, 2]"
        )
    return ends[0], ends[1]


def read_edges(name: str, data: bytes, offset: int, layout: Layout) -> Edges:
    if not re.search(ERROR_CELL.encode(), data):
        # Some releases of NumPy only warn as they round an id.
        with contextlib.suppress(ValueError, Warning), warnings.catch_warnings(action="error"):
            return np.loadtxt(
                io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"),
                np.int64,
                delimiter=None if layout.separator == " " else layout.separator,
                usecols=layout.columns,
                quotechar='"',
                ndmin=2,
            )
    text = decode(name, data, offset)
    return np.fromiter(untidy_edges(name, text, offset, layout), (np.int64, 2))


def untidy_edges(name: str, text: str, offset: int, layout: Layout) -> Iterator[list[int]]:
    """The slow way, for a segment with lines of several styles, or with one to complain of."""
    for line in io.StringIO(text, newline=""):
        if not NOT_AN_EDGE.match(line):
            fields = split(line, separator_of(line))
            ends = (vertex_id(fields[column]) for column in layout.columns if column < len(fields))
            edge = [end for end in ends if end is not None]
            if len(edge) < 2 or not -(1 << 63) <= min(edge) <= max(edge) < 1 << 63:
                raise not_an_edge(name, offset, line)
            yield edge
        offset += len(line.encode())


def vertex_id(field: str) -> int | None:
    """Whole numbers are also saved as floats. Large ones have then been rounded, so are no ids."""
    if re.fullmatch(r"[-+]?\d{1,20}", field):
        return int(field)
    is_float = re.fullmatch(r"[-+]?\d+(\.0|(\.\d+)?[eE]\+?\d+)", field)
    if is_float and float(field).is_integer() and abs(float(field)) < LARGEST_FLOAT_ID:
        return int(float(field))
    return None


def separator_of(line: str) -> str:
    if "\t" in line.strip():
        return "\t"
    if re.match(r"\s*-?\d+ +-?\d+(\s|$)", line):  # whatever follows may hold commas
        return " "
    return next((each for each in ";,|" if each in re.sub('"[^"]*"', "", line)), " ")


def split(line: str, separator: str) -> list[str]:
    line = line.partition("#")[0].rstrip().lstrip(" ") or line
    (fields,) = csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True)
    while len(fields) > 1 and not fields[-1]:
        fields.pop()
    return [field.strip() for field in fields]


def not_an_edge(name: str, offset: int, line: str) -> BadInput:
    return BadInput(
        f"{quoted(name)} has the line {line.strip()[:80]!r} at byte {offset}: an edge is two whole "
        "numbers that fit in 64 signed bits. Mend the line, or start it with # to leave it out"
    )
