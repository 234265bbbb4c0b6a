"""Signs in the tables' first rows that a join would miss matches, or match a header."""

import contextlib
import re

from sectorfs.errors import quoted
from sphered.api import BadInput, Stream
from udfs.join.tables import Row, Side

FIRST_ROWS = 100
NUMBER = re.compile(r"-?\d+([.,]\d+)?")


def require_no_header(name: str, rows: list[Row]) -> None:
    """For a table that is joined by number, when the spec does not say whether it has a header."""
    columns = [(top, below) for top, *below in zip(*rows, strict=True) if len(below) > 1]
    tops = [top for top, below in columns if all(map(NUMBER.fullmatch, below))]
    if tops and all(top[:1].isalpha() for top in tops):
        raise BadInput(
            f"the first row of {quoted(name)}, {rows[0]!r:.200}, looks like a header: "
            "set header_rows = 1 if it is one, and header_rows = 0 if it is data"
        )


def require_same_spelling(sides: list[Side], first_keys: list[Row]) -> None:
    for side, own, others in zip(sides, first_keys, reversed(first_keys), strict=True):
        with_point = [key for key in own if re.fullmatch(r"-?\d+\.0", key)]
        alike = any(re.fullmatch(r"-?\d+\.0", key) for key in others)
        if with_point and not alike and any(map(str.isdigit, others)):
            raise BadInput(
                f"{quoted(side.name)} has keys such as {with_point[0]}, and the other table "
                "whole numbers. Keys are compared as text: save both in one way"
            )


def require_one_encoding(streams: list[Stream]) -> None:
    """The spec's `encoding` covers both tables, and may have been set for the sake of one."""
    encoding = streams[0].options.encoding
    for stream in streams if encoding and not encoding.startswith("utf-") else []:
        (head,) = stream.read_ranges([(0, 0, 64 << 10)])
        with contextlib.suppress(UnicodeDecodeError):
            text = head.rpartition(b"\n")[0].decode()
            if not text.isascii() and not text.startswith("\ufeff"):
                raise BadInput(
                    f"{quoted(stream.parts[0].name)} is UTF-8, and `encoding` says {encoding}. For "
                    "tables that differ, give the right one's as right_options = {encoding = ...}"
                )
