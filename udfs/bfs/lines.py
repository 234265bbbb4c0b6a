"""What one line of a graph's file holds."""

import csv
import re

from sectorfs.errors import quoted
from sphered.api import BadInput

ERROR_CELL = r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!)"  # a spreadsheet's, and no comment
NOT_AN_EDGE = re.compile(rf"""\s*("?(?!{ERROR_CELL})(#|%|//)|[\s,;|"]*$)""")
LARGEST_FLOAT_ID = 10**11  # spreadsheets round from here on
LONGEST_LINE = 65536  # of which the fields are read
ADJACENCY = 'format = "adjacency" under [params]'

_VERTEX_AND_REST = re.compile(r'\s*"?([^\s",;:|]+)"?\s*(?:->|[,;:|])?\s*"?[\[{(]?(.*?)[\]})]?"?\s*')


def vertex_id(field: str) -> int | None:
    """Parses a vertex id, or returns None if the field is not one.

    Some tools save whole numbers as floats. A large float may have been rounded, so it is no id.
    """
    if re.fullmatch(r"[-+]?\d{1,20}", field):
        return int(field) if -(1 << 63) <= int(field) < 1 << 63 else None
    is_float = re.fullmatch(r"[-+]?\d+(\.0|(\.\d+)?[eE]\+?\d+)", field)
    if is_float and float(field).is_integer() and abs(float(field)) < LARGEST_FLOAT_ID:
        return int(float(field))
    return None


def separator_of(line: str) -> str:
    """A space stands for any white space."""
    if "\t" in line.strip():
        return "\t"
    if re.match(r"\s*-?\d+ +-?\d+(\s|$)", line):  # whatever follows may hold commas
        return " "
    return next((each for each in ";,|" if each in re.sub('"[^"]*"', "", line)), " ")


def split(line: str, separator: str = "", quote: str = '"') -> list[str]:
    """Returns a line's fields, without its comment or any empty fields at its end."""
    separator = separator or separator_of(line)
    quoted_text = f"{quote}[^{quote}]*{quote}|" if quote else ""
    comment = next((m for m in re.finditer(f"{quoted_text}#", line) if m[0] == "#"), None)
    line = line[: comment and comment.start()].rstrip().lstrip(" ") or line
    if separator == " ":
        line = line.replace("\t", " ")
    (fields,) = csv.reader(
        [line[:LONGEST_LINE]],
        delimiter=separator,
        skipinitialspace=True,
        quotechar=quote or None,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
    )
    while len(fields) > 1 and not fields[-1]:
        fields.pop()
    return [field.strip() for field in fields]


def vertex_and_neighbours(line: str) -> list[int] | None:
    """Parses a line of an adjacency list, such as `1 2 3`, `1: 2, 3` or `1,"[2, 3]"`.

    Returns the vertex and then its neighbours, or None if the line holds anything else.
    """
    if not (found := _VERTEX_AND_REST.fullmatch(line.partition("#")[0])):
        return None
    rest = found[2].replace('"', "")
    # With one separator for all of them, pairs of a neighbour and a weight are no ids.
    separator = next((each for each in ";,|" if each in rest), None)
    ids = [vertex_id(each.strip()) for each in [found[1], *rest.split(separator)] if each.strip()]
    return None if None in ids else [each for each in ids if each is not None]


def bad_line(name: str, offset: int, line: str, problem: str) -> BadInput:
    return BadInput(
        f"{quoted(name)} has the line {line.strip()[:80]!r} at byte {offset}: {problem}"
    )


def not_an_edge(name: str, offset: int, line: str) -> BadInput:
    problem = (
        "an edge is two whole numbers that fit in 64 signed bits. Mend the line, or start it with "
        "# to leave it out. For a title or counts, set `skip_lines`. For an adjacency list, set "
        f"{ADJACENCY}"
    )
    return bad_line(name, offset, line, problem)
