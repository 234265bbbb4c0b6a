"""Turning a nominal range into the records that start in it.

Both neighbours of a cut move it to the same place, so every record has exactly one segment.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sphered.records.dialects import Dialect
from sphered.records.formats import Format, FormatKind, TextOptions
from sphered.records.index import offsets_between
from sphered.records.plan import require_whole_records
from sphered.records.sniffing import SEPARATORS
from sphered.records.stored import Stored, chunks_of, lines_of, whole_lines
from sphered.records.tables import Table, read_table
from sphered.records.text import mark_length


@dataclass(frozen=True, slots=True)
class Cut:
    position: int
    state: int = 0  # see plan.states_from
    skip: int = 0  # lines to pass from there, in a file that is cut in step with another


@dataclass(frozen=True, slots=True)
class RecordRange:
    start: int
    end: int
    offsets: Sequence[int] | None = None  # in the file, of indexed records


class InputDescription(Protocol):
    """What a task says about one of its inputs. `model.protocol.Input` explains the fields."""

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int | None: ...
    @property
    def records(self) -> str: ...
    @property
    def header(self) -> bytes: ...
    @property
    def is_bucket(self) -> bool: ...
    @property
    def options(self) -> TextOptions: ...
    @property
    def dialect(self) -> Dialect | None: ...


def table_of(given: InputDescription, stored: Stored) -> Table:
    """The stage that wrote a table has told its dialect and header. A file's are worked out."""
    if given.is_bucket:
        commonest = max(SEPARATORS, key=given.header.decode("latin-1").count)
        return Table.with_header(given.dialect or Dialect(commonest), given.header)
    if given.dialect and given.header:
        body = len(given.header) - mark_length(given.header)
        header = given.header[mark_length(given.header) :].removesuffix(b"\n") + b"\n"
        return Table.with_header(given.dialect, header, body)
    return read_table(stored, given.options)


def find_span(
    format: Format,
    stored: Stored,
    start: Cut,
    end: Cut,
    index: Stored | None = None,
    table: Table | None = None,
) -> RecordRange | None:
    """Finds the bytes of the records that start between two cuts.

    Returns None if the range is only a part of its file, and no record starts in it.
    """
    is_whole = (start.position, end.position) == (0, stored.size)
    if format.kind is FormatKind.INDEX:
        assert index is not None
        offsets = offsets_between(index, stored.size, start.position, end.position)
        span = RecordRange(offsets[0], offsets[-1], offsets=offsets)
        return span if len(offsets) > 1 or is_whole else None
    if format.kind is FormatKind.FIXED:
        require_whole_records(stored.name, stored.size, format.count)
    if not format.is_text:
        return RecordRange(start.position, end.position)
    if start.skip or end.skip:
        return RecordRange(_after_lines(stored, start), _after_lines(stored, end))
    if table:
        body = _body(table, stored)
        if body == stored.size or not table.can_be_cut:
            return None if start.position else RecordRange(body, stored.size)
    first = _record_start(format, table, stored, start, limit=end.position)
    if first >= end.position and not is_whole:
        return None
    return RecordRange(first, _record_start(format, table, stored, end, limit=stored.size))


def survey(given: InputDescription, stored: Stored) -> bytes:
    """What plan.states_from needs to know of the lines that start in a range."""
    start, end = given.start, given.end or stored.size
    if Format.parse(given.records).kind is FormatKind.LINES:
        newlines = (chunk.count(b"\n") for chunk in chunks_of(stored, max(start - 1, 0), end - 1))
        return (sum(newlines) + (start == 0)).to_bytes(8, "little")
    table = table_of(given, stored)
    states = [False, True]
    first = _record_start(Format(FormatKind.CSV), table, stored, Cut(start), limit=end)
    if first < end and table.can_be_cut:
        last = _line_start(stored, end, limit=stored.size)
        for block in whole_lines(chunks_of(stored, first, last)):
            after = {state: table.dialect.ends_in_quotes(block, state) for state in set(states)}
            states = [after[state] for state in states]
    return bytes([states[0] | states[1] << 1])


def _body(table: Table, stored: Stored) -> int:
    return table.body + mark_length(stored.read(0, min(stored.size, 3)))


def _line_start(stored: Stored, position: int, limit: int) -> int:
    """The first at or after `position`, or `limit` if there is none before that."""
    if position == 0 or position >= limit:
        return min(position, limit)
    for chunk in chunks_of(stored, position - 1, limit):
        if (newline := chunk.find(b"\n")) >= 0:
            return position + newline
        position += len(chunk)
    return limit


def _after_lines(stored: Stored, cut: Cut) -> int:
    position, left = _line_start(stored, cut.position, stored.size), cut.skip
    for chunk in chunks_of(stored, position, stored.size) if left else ():
        if (newlines := chunk.count(b"\n")) >= left:
            return position + len(chunk) - len(chunk.split(b"\n", left)[-1])
        position, left = position + len(chunk), left - newlines
    return position


def _record_start(format: Format, table: Table | None, stored: Stored, cut: Cut, limit: int) -> int:
    if table and cut.position <= (body := _body(table, stored)):
        return min(body, limit)
    position, state = _line_start(stored, cut.position, limit), cut.state
    lines = lines_of(chunks_of(stored, position, limit))
    while state and (line := next(lines, b"")):
        position += len(line)
        state = table.dialect.ends_in_quotes(line, True) if table else (state + 1) % format.count
    return position
