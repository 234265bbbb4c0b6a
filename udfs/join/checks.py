"""Signs in the tables' first rows that a join would miss matches, or match a header."""

import re
from typing import NamedTuple

from sectorfs.errors import quoted
from sphered.api import BadInput, folded
from udfs.join.tables import KEY_END, Cells, Row, Side

FIRST_ROWS = 100
NUMBER = re.compile(r"-?\d+([.,]\d+)?")
YEAR = re.compile(r"\b(19|20)\d\d\b")  # which may name a column


class Top(NamedTuple):
    """The first rows of a file."""

    name: str
    keys: Row
    doubtful_row: Row | None  # the first, if it may be a header that the spec is silent on


def top_of(name: str, keys: Cells, cells: Cells, may_have_header: bool) -> Top:
    first, *below = cells[:FIRST_ROWS].tolist()
    columns = list(zip(first, zip(*below, strict=True), strict=False))
    numbered = [top for top, rest in columns if rest[1:] and all(map(NUMBER.fullmatch, rest))]
    if may_have_header and numbered and all(top[:1].isalpha() for top in numbered):
        raise _header_in_doubt(name, first, "looks like a header")
    has_number = any(NUMBER.fullmatch(cell) and not YEAR.fullmatch(cell) for cell in first)
    is_data = has_number or any(_is_like(*each) for each in columns)
    return Top(name, keys[:FIRST_ROWS].tolist(), first if may_have_header and not is_data else None)


def require_no_header(tops: list[list[Top]], keeps_unmatched: bool) -> None:
    """Refuses a doubtful first row that would be written, unless a row of data has its key."""
    left, right = ([top for top in side if top.doubtful_row] for side in tops)
    every = (top for side in tops for top in side)
    of_data = {key for top in every for key in top.keys[bool(top.doubtful_row) :]}
    partners = {folded(top.keys[0]) for top in right}
    for name, (key, *_), row in left:
        if row and key not in of_data and (keeps_unmatched or folded(key) in partners):
            raise _header_in_doubt(name, row, "may be a header")


def _is_like(top: str, rest: tuple[str, ...]) -> bool:
    """Whether a cell comes again in its column, or is a code, date or address like those there."""
    if re.search(r"[\d@]", top):
        return _pattern(top) in map(_pattern, rest)
    return bool(top) and top in rest


def _pattern(cell: str) -> str:
    return re.sub(r"\d+", "0", YEAR.sub("Y", re.sub(r"[^\W\d]+", "a", cell)))


def _header_in_doubt(name: str, row: Row, doubt: str) -> BadInput:
    return BadInput(
        f"the first row of {quoted(name)}, {row!r:.200}, {doubt}: "
        "set header_rows = 1 if it is one, and header_rows = 0 if it is data"
    )


def require_same_spelling(sides: list[Side], tops: list[list[Top]]) -> None:
    first_keys = [[key.split(KEY_END)[0] for top in side for key in top.keys] for side in tops]
    for side, own, others in zip(sides, first_keys, reversed(first_keys), strict=True):
        with_point = [key for key in own if re.fullmatch(r"-?\d+\.0", key)]
        alike = any(re.fullmatch(r"-?\d+\.0", key) for key in others)
        if with_point and not alike and any(map(str.isdigit, others)):
            raise BadInput(
                f"{quoted(side.name)} has keys such as {with_point[0]}, and the other table "
                "whole numbers. Keys are compared as text: save both in one way"
            )
