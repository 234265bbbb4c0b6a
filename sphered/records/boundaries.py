"""Turning a nominal range into the records that start in it.

Both neighbours of a cut move it to the same place, so every record has exactly one segment.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sphered.records.formats import Format, Kind
from sphered.records.index import offsets_between
from sphered.records.plan import require_whole_records
from sphered.records.stored import Stored, chunks_of, lines_of, whole_lines
from sphered.records.tables import Table, read_table


@dataclass(frozen=True, slots=True)
class Cut:
    position: int
    state: int = 0  # see plan.states_from


@dataclass(frozen=True, slots=True)
class Span:
    start: int
    end: int
    table: Table | None = None
    offsets: Sequence[int] | None = None  # in the file, of indexed records


def find_span(
    format: Format, stored: Stored, start: Cut, end: Cut, index: Stored | None = None
) -> Span | None:
    """None if the range is a part of its file, and no record starts in it."""
    is_whole = (start.position, end.position) == (0, stored.size)
    if format.kind is Kind.INDEX:
        assert index is not None
        offsets = offsets_between(index, stored.size, start.position, end.position)
        span = Span(offsets[0], offsets[-1], offsets=offsets)
        return span if len(offsets) > 1 or is_whole else None
    if format.kind is Kind.FIXED:
        require_whole_records(stored.name, stored.size, format.count)
    if not format.is_text:
        return Span(start.position, end.position)
    table = _table(stored) if format.kind is Kind.CSV else None
    if table and table.body == stored.size:
        return None if start.position else Span(stored.size, stored.size, table)
    if table and start.position < table.body:
        start = Cut(table.body)
    first = _record_start(format, table, stored, start, limit=end.position)
    if first >= end.position and not is_whole:
        return None
    return Span(first, _record_start(format, table, stored, end, limit=stored.size), table)


def survey(format: Format, stored: Stored, start: int, end: int) -> bytes:
    """What plan.states_from needs to know of the lines that start in a range."""
    if format.kind is Kind.LINES:
        newlines = (chunk.count(b"\n") for chunk in chunks_of(stored, max(start - 1, 0), end - 1))
        return (sum(newlines) + (start == 0)).to_bytes(8, "little")
    table = _table(stored)
    states = [False, True]
    first = _line_start(stored, max(start, table.body), limit=end)
    if first < end:
        last = _line_start(stored, end, limit=stored.size)
        for block in whole_lines(chunks_of(stored, first, last)):
            after = {state: table.ends_in_quotes(block, state) for state in set(states)}
            states = [after[state] for state in states]
    return bytes([states[0] | states[1] << 1])


def _table(stored: Stored) -> Table:
    return read_table(stored.name, chunks_of(stored, 0, stored.size))[0]


def _line_start(stored: Stored, position: int, limit: int) -> int:
    """The first at or after `position`, or `limit` if there is none before that."""
    if position == 0 or position >= limit:
        return min(position, limit)
    for chunk in chunks_of(stored, position - 1, limit):
        if (newline := chunk.find(b"\n")) >= 0:
            return position + newline
        position += len(chunk)
    return limit


def _record_start(format: Format, table: Table | None, stored: Stored, cut: Cut, limit: int) -> int:
    position, state = _line_start(stored, cut.position, limit), cut.state
    lines = lines_of(chunks_of(stored, position, limit))
    while state and (line := next(lines, b"")):
        position += len(line)
        state = table.ends_in_quotes(line, True) if table else (state + 1) % format.count
    return position
