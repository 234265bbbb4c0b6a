"""How a graph's file is laid out, as its first lines show.

Several formats are lines of whole numbers, and reading one as another gives wrong paths. So a file
that could be either is refused, with the key that settles it.
"""

import codecs
import itertools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from sectorfs.errors import quoted
from sphered.api import BadInput
from udfs.bfs.lines import (
    ADJACENCY,
    NOT_AN_EDGE,
    not_an_edge,
    separator_of,
    split,
    vertex_and_neighbours,
    vertex_id,
)

Columns = tuple[int | str, int | str]  # by name, or counted from 1
Format = Literal["", "edges", "adjacency"]
Lines = Sequence[tuple[int, str]]  # each with its offset

HEAD = 256 << 10
MANY_ROWS = 20
FIRST_ROWS = 100  # with numbers, that are looked at
LINES_OF_TITLE = 10  # that may be among those
WIDEST_EDGE = 16  # columns of whole numbers

_LINE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)|[^\r\n]+")
SOURCE = re.compile(r"(source|src|from|start|origin)([ _]?(node|vertex))?([ _]?id)?")
TARGET = re.compile(r"(target|dst|dest|destination|to|end)([ _]?(node|vertex))?([ _]?id)?")
ATTRIBUTE = re.compile(r"$|.*(weight|time|date|label|type|rating|cost|dist|count|value|sign)")
OTHER_FORMATS = {
    "Pajek": r"\*(vertices|network|arcs|edges)",
    "GML": r"graph\s*\[",
    "Graphviz": r"(strict\s+)?(di)?graph\b.*\{",
    "XML": r"<(\?xml|graphml|gexf)",
    "UCINET": r"dl\s+n\s*=",
    "LEDA": r"leda\.graph",
}


class ReadOptions(NamedTuple):
    """What the user has said of the files."""

    format: Format = ""
    columns: Columns | None = None
    separator: str = ""
    quote: str = '"'
    skip_lines: int | None = None
    header_rows: int | None = None


class EdgeLayout(NamedTuple):
    start: int  # the offset of the first edge, in the file's text
    separator: str = " "
    columns: tuple[int, int] | None = (0, 1)  # None for an adjacency list
    width: int = 0  # if it is known: a line with more numbers than this may list neighbours
    symmetric: bool = False  # each line stands for an edge in both directions
    promised: int | None = None  # the count of edges that the file gives
    counted: tuple[int, ...] = ()  # the first row may be no edge if so many lines follow it
    is_dimacs: bool = False  # a letter starts each line


def find_layout(name: str, head: bytes, reading: ReadOptions) -> EdgeLayout:
    """Works out how a file lists its edges, from the first HEAD bytes of its text."""
    end = len(head)
    if end == HEAD and reading.format != "adjacency" and not (end := head.rfind(b"\n") + 1):
        raise BadInput(f"{quoted(name)} starts with a line of over {HEAD} bytes: is it a graph?")
    opening, rows = _first_rows(head[:end], reading.skip_lines or 0)
    if re.match(r"%+\s*matrixmarket\s", opening):
        return _matrix_market(name, opening.split(), rows, end)
    if not rows:
        return EdgeLayout(end)
    if reading.format == "adjacency":
        below_header = [at for at, _ in rows[_header_rows(rows, reading) :]]
        return EdgeLayout(below_header[0] if below_header else end, columns=None)
    if dimacs := _dimacs(rows, end):
        return dimacs
    _refuse_other_formats(name, rows)
    if re.match(r"% bip\b", opening) and reading.format != "edges":
        raise _bipartite(name)
    layout = _edge_list(name, rows, reading) or EdgeLayout(end)
    return layout._replace(symmetric=bool(re.match(r"% sym\b", opening)))  # KONECT's mark


def require_all_edges(name: str, layout: EdgeLayout, count: int) -> None:
    """Checks the `count` of edges that were read against any count at the top of the file."""
    if layout.promised is not None and count != layout.promised:
        raise BadInput(
            f"{quoted(name)} says that it has {layout.promised:,} edges, but has {count:,}: "
            "check that the file is complete"
        )
    if count - 1 in layout.counted:
        raise BadInput(
            f"the first row of {quoted(name)} may count its vertices and edges. If an edge list "
            "follows, leave the row out with `skip_lines` (a METIS file must be converted). If it "
            'is an edge, set format = "edges" under [params]'
        )


def _first_rows(head: bytes, skipped: int) -> tuple[str, Lines]:
    """The first line that is not blank, in lower case, and the first that are not comments."""
    mark = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    opening, rows, with_numbers = "", [], 0
    for found in itertools.islice(_LINE.finditer(head, mark), skipped, None):
        line = found[0].decode(errors="replace")
        opening = opening or line.strip().lower()
        if not NOT_AN_EDGE.match(line):
            rows.append((found.start(), line))
            with_numbers += not re.match(r"c\b", line) and bool(re.search(r"\d", line))
        if with_numbers == FIRST_ROWS:
            break
    return opening, rows


def _lines_counted(rows: list[tuple[int, ...]]) -> tuple[int, ...]:
    """The numbers of lines that the first row may announce, given the ids in the rows below it."""
    first, edges = rows[0], [row[:2] for row in rows[1:] if len(row) > 1]
    if not edges or min(first[:2]) < 1:
        return ()
    ids = {*itertools.chain(*edges)}
    is_whole = len(rows) < FIRST_ROWS - LINES_OF_TITLE
    needed = max(ids) + (min(ids) < 1)  # vertices, numbered from 0 or from 1
    vertices, lines = first[:2]
    fits_sparse_ids = len(ids) == vertices if is_whole else len(ids) <= vertices
    counts = [lines] if needed <= vertices or (lines >= MANY_ROWS and fits_sparse_ids) else []
    if len(first) == 3 and all(a <= vertices and b <= lines for a, b in edges):
        counts.append(first[2])  # after a matrix's rows and columns
    if needed <= vertices and (not is_whole or {(b, a) for a, b in edges} == set(edges)):
        counts.append(2 * lines)  # each edge is listed both ways
    if vertices > 3 and needed <= lines and (needed == lines or not is_whole):
        counts.append(vertices)  # the edges are counted first
    return tuple(counts)


def _matrix_market(name: str, banner: list[str], rows: Lines, end: int) -> EdgeLayout:
    sizes = [vertex_id(each) for each in rows[0][1].split()] if rows else []
    if "coordinate" not in banner or len(sizes) != 3 or None in sizes:
        raise BadInput(
            f"{quoted(name)} is a Matrix Market file, but no sparse matrix with a line of its "
            "rows, columns and entries: save it in the coordinate format"
        )
    if sizes[0] != sizes[1]:
        raise _bipartite(name)
    symmetric = not {"symmetric", "skew-symmetric", "hermitian"}.isdisjoint(banner)
    return EdgeLayout(rows[1][0] if rows[1:] else end, symmetric=symmetric, promised=sizes[2])


def _bipartite(name: str) -> BadInput:
    return BadInput(
        f"{quoted(name)} numbers its rows and its columns apart, so one id stands for two "
        "vertices. Renumber them or, to read the ids as they are, set `skip_lines` past its heading"
    )


def _dimacs(rows: Lines, end: int) -> EdgeLayout | None:
    rows = [row for row in rows if not re.match(r"[cn]\b", row[1])]
    if not rows or not (problem := re.fullmatch(r"p +(\w+) +\d+ +(\d+)\s*", rows[0][1])):
        return None
    start = rows[1][0] if rows[1:] else end
    # Files of undirected edges disagree on whether the count is of one direction or of both.
    if problem[1] in ("edge", "edges", "col"):
        return EdgeLayout(start, columns=(1, 2), symmetric=True, is_dimacs=True)
    return EdgeLayout(start, columns=(1, 2), promised=int(problem[2]), is_dimacs=True)


def _refuse_other_formats(name: str, rows: Lines) -> None:
    for format, opening in OTHER_FORMATS.items():
        if any(re.match(opening, line.strip(), re.IGNORECASE) for _, line in rows[:3]):
            raise BadInput(
                f"{quoted(name)} is a {format} file: export the graph as an edge list or, if it "
                "ends in one, set `skip_lines` past all that is above"
            )


def _header_rows(rows: Lines, reading: ReadOptions) -> int:
    """Returns how many rows at the top of an adjacency list are its header."""
    if reading.header_rows is not None:
        return reading.header_rows
    return int(not re.match(r'[\s"]*[-+]?\d', rows[0][1]) and not vertex_and_neighbours(rows[0][1]))


def _edge_list(name: str, rows: Lines, reading: ReadOptions) -> EdgeLayout | None:
    wanted = reading.columns
    above: list[list[str]] = []
    doubtful: dict[int, BadInput] = {}  # by width: a line with a number, a title or a broken edge
    for number, (start, line) in enumerate(rows):
        fields = split(line, reading.separator, reading.quote)
        ids = [vertex_id(field) is not None for field in fields]
        is_one_wider = bool(above) and len(fields) - 1 == len(above[-1]) > 1
        if is_one_wider and re.match(r'"[^"]*".[-\d]', line):
            above[-1].insert(0, "")  # R quotes each row's name, and gives that column no name
        has_header = any(len(row) == len(fields) for row in above[-3:])
        if number < (reading.header_rows or 0):
            pass
        elif ids[:2] == [True, True] or (sum(ids) > 1 and (has_header or wanted)):
            if len(fields) in doubtful:
                raise doubtful[len(fields)]
            columns = _find_columns(name, above, len(fields), wanted)
            layout = EdgeLayout(start, reading.separator or separator_of(line), columns)
            if wanted or reading.format:
                return layout
            if has_header or (
                above and len(above[-1]) > len(fields) and SOURCE.match(above[-1][0])
            ):
                return layout._replace(width=max(len(fields), len(above[-1])))
            table = [split(each, reading.separator, reading.quote) for _, each in rows[number:]]
            if is_one_wider:
                _require_no_row_names(name, above[-1], table)
            _require_edges(name, table)
            is_said = reading.skip_lines is not None or reading.header_rows is not None
            is_edge = is_said or len(_ids(fields)) < len(fields)
            counted = () if is_edge else _lines_counted(list(map(_ids, table)))
            return layout._replace(width=len(fields), counted=counted)
        elif re.fullmatch(r"[-+\d.,;:\s]+", line):
            raise not_an_edge(name, start, line)
        elif any(ids):
            doubtful.setdefault(len(fields), not_an_edge(name, start, line))
        above.append([field.lower() for field in fields])
    if len(above) > (reading.header_rows or 1) or doubtful:
        raise BadInput(
            f"{quoted(name)} has no line of two vertex ids near its start, only such as "
            f"{' '.join(above[-1])[:80]!r}: vertices must be whole numbers. "
            f"For an adjacency list, set {ADJACENCY}"
        )
    return None


def _find_columns(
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


def _require_no_row_names(name: str, header: list[str], rows: list[list[str]]) -> None:
    """A header that is one cell short may lack the first column's name, or the last's."""
    firsts = [row[0] for row in rows]
    are_numbered = len(rows) > 2 and firsts == [str(n + 1) for n in range(len(rows))]
    if are_numbered or (SOURCE.fullmatch(header[0]) and len(set(firsts)) == len(rows)):
        raise BadInput(
            f"{quoted(name)} has one column more than the names {header[:20]}, so its first may "
            "number the rows. Set columns = [2, 3] under [params] if so, or else columns = [1, 2]"
        )


def _require_edges(name: str, fields: list[list[str]]) -> None:
    """Refuses rows of whole numbers with no header if they may be an adjacency list or matrix.

    They would otherwise be read as edges with weights.
    """
    rows = [_ids(each) for each in fields]
    width = len(fields[0])
    widths = {len(row) for row, own in zip(rows, fields, strict=True) if len(row) == len(own) > 1}
    if len(widths) > 1:
        raise BadInput(
            f"{quoted(name)} has lines of {min(widths)} to {max(widths)} whole numbers. Set "
            f'{ADJACENCY} if each is a vertex and its neighbours, or format = "edges" if the '
            "numbers after the second are weights. Leave a line of counts out with `skip_lines`, "
            "and convert a METIS file"
        )
    if width < 3 or any(len(row) != width for row in rows):
        return
    is_square = len(rows) == width and not any(row[n] for n, row in enumerate(rows))
    if is_square or width > WIDEST_EDGE or (len(rows) > 2 and {*itertools.chain(*rows)} == {0, 1}):
        kind = "an adjacency matrix, which must be converted, or an adjacency list"
    elif _may_list_neighbours(rows):
        kind = "an adjacency list"
    else:
        return
    raise BadInput(
        f"{quoted(name)} has {width} whole numbers on each line and no header, so it may be "
        f"{kind}. Set {ADJACENCY} if each line is a vertex and its neighbours, or "
        'format = "edges" if the numbers after the second are weights or the like'
    )


def _may_list_neighbours(rows: list[tuple[int, ...]]) -> bool:
    """An adjacency list has one line for a vertex, names no neighbour twice, and holds only ids."""
    if len({row[0] for row in rows}) < len(rows):
        return False
    if sum(len(set(row[1:])) < len(row) - 1 for row in rows) > len(rows) // MANY_ROWS:
        return False
    ends, further = {n for row in rows for n in row[:2]}, {n for row in rows for n in row[2:]}
    if len(rows) >= MANY_ROWS or len(rows[0]) > 3:
        return max(row[1] for row in rows) / 4 <= max(further) <= 4 * max(ends)
    ids = ends | further
    return (len(further) > 1 or len(rows) == 1) and (
        further <= ends or len(ids) > max(ids) - min(ids)
    )


def _ids(fields: list[str]) -> tuple[int, ...]:
    """The fields that may be ids. Among whole numbers, one that is written as a float is not."""
    if fields[0].isdecimal():
        fields = [each for each in fields if each.lstrip("+-").isdecimal()]
    return tuple(each for each in map(vertex_id, fields) if each is not None)
