"""Reading the edges in some lines of a graph's file, once its layout is known."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from udfs.bfs.layouts import EdgeLayout, ReadOptions
from udfs.bfs.lines import (
    ADJACENCY,
    ERROR_CELL,
    NOT_AN_EDGE,
    bad_line,
    not_an_edge,
    split,
    vertex_and_neighbours,
    vertex_id,
)

Edges = NDArray[np.int64]  # a row for each: source and target


def read_edges(
    name: str, data: bytes, offset: int, layout: EdgeLayout, reading: ReadOptions
) -> Edges:
    if layout.columns is None:
        return np.fromiter(_listed_edges(name, data, offset), (np.int64, 2))
    # Some releases of NumPy only warn as they round an id.
    with contextlib.suppress(ValueError, Warning), warnings.catch_warnings(action="error"):
        if (edges := _tidy_edges(data, layout, reading.quote)) is not None:
            return edges
    return np.fromiter(_untidy_edges(name, data, offset, layout, reading), (np.int64, 2))


def _tidy_edges(data: bytes, layout: EdgeLayout, quote: str) -> Edges | None:
    """The quick way. None if the lines need a closer look."""
    if re.search(ERROR_CELL.encode(), data):
        return None
    is_pairs = layout.width == 2 and _fields_in(data[: data.find(b"\n")], layout.separator) == 2
    edges = np.loadtxt(
        io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", errors="replace"),
        np.int64,
        comments="c" if layout.is_dimacs else "#",
        delimiter=None if layout.separator == " " else layout.separator,
        usecols=None if is_pairs else layout.columns,  # with None, every line must be as wide
        quotechar=quote or None,
        ndmin=2,
    )
    lines = data.count(b"\n") if quote and quote.encode() in data else 0
    if lines and (len(edges) != lines or data.count(quote.encode()) % 2):
        return None  # a quote that is left open takes in the lines after it
    if layout.is_dimacs and re.search(rb"\n[^aec\r\n]", b"\n" + data):
        return None
    if is_pairs:
        step = -1 if layout.columns == (1, 0) else 1
        return edges[:, ::step] if edges.shape[1] == 2 else None
    if not layout.width or _separators_in(data, layout.separator) == len(edges) * (
        layout.width - 1
    ):
        return edges
    return None if _has_wider_line(data, layout) else edges


def _separators_in(data: bytes, separator: str) -> int:
    text = np.frombuffer(data, np.uint8)
    marks = b" \t" if separator == " " else separator.encode()
    return sum(int(np.count_nonzero(text == mark)) for mark in marks)


def _fields_in(line: bytes, separator: str) -> int:
    return len(line.split(None if separator == " " else separator.encode()))


def _has_wider_line(data: bytes, layout: EdgeLayout) -> bool:
    """Whether a line may have more fields than the layout's width, not counting empty ones."""
    text = np.frombuffer(data, np.uint8)
    is_gap = text <= ord(" ") if layout.separator == " " else text == ord(layout.separator)
    starts = np.flatnonzero(is_gap[:-1] & ~is_gap[1:] & (text[1:] > ord("\r")))
    if layout.separator == " ":  # a line's first field follows a newline, and is counted too
        limit, starts = layout.width, starts + 1
    else:
        limit = layout.width - 1
    ends = np.searchsorted(starts, np.flatnonzero(text == ord("\n")))
    counts = np.diff(ends, prepend=0, append=len(starts))
    counts[0] += layout.separator == " " and not is_gap[0]
    return bool(counts.max() > limit)


def _untidy_edges(
    name: str, data: bytes, offset: int, layout: EdgeLayout, reading: ReadOptions
) -> Iterator[list[int]]:
    """The slow way, for a segment with lines of several styles, or with one to complain of."""
    for start, line in _lines(data, offset):
        if layout.is_dimacs and re.match(r"[cn]\b", line):
            continue
        fields = split(line, reading.separator, reading.quote)
        ends = (vertex_id(fields[n]) for n in layout.columns or () if n < len(fields))
        edge = [end for end in ends if end is not None]
        if len(edge) < 2 or (layout.is_dimacs and fields[0] not in ("a", "e")):
            raise not_an_edge(name, start, line)
        if 0 < layout.width < len(fields) and all(map(str.isdecimal, fields[layout.width :])):
            problem = (
                f"that is more numbers than the {layout.width} above. Set {ADJACENCY} if each line "
                'is a vertex and its neighbours, or format = "edges" if the rest are weights'
            )
            raise bad_line(name, start, line, problem)
        if _leaves_quote_open(line, reading.quote):
            problem = 'a quote is left open. Mend it or, if it is plain text, set quoting = "none"'
            raise bad_line(name, start, line, problem)
        yield edge


def _leaves_quote_open(line: str, quote: str) -> bool:
    opens = quote and re.search(rf"(^|[\s,;|]){quote}", line.partition("#")[0])
    return bool(opens and line.count(quote) % 2)


def _listed_edges(name: str, data: bytes, offset: int) -> Iterator[tuple[int, int]]:
    for start, line in _lines(data, offset):
        if not (ids := vertex_and_neighbours(line)):
            problem = "an adjacency list has a vertex and then its neighbours, all whole numbers"
            raise bad_line(name, start, line, problem)
        yield from ((ids[0], neighbour) for neighbour in ids[1:])


def _lines(data: bytes, offset: int) -> Iterator[tuple[int, str]]:
    """Yields the offset and text of each line that is neither blank nor a comment."""
    for line in data.splitlines(keepends=True):
        if not NOT_AN_EDGE.match(text := line.decode(errors="replace")):
            yield offset, text
        offset += len(line)
