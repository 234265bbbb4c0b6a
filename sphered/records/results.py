"""What a program has written: a table's dialect and header, or the form of any other result."""

import contextlib
import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from sphered.records.formats import BadRecords, TextOptions
from sphered.records.headers import ROWS_BELOW
from sphered.records.names import folded, is_number, looks_like_names
from sphered.records.packing import innermost_packing
from sphered.records.sniffing import Ambiguous, Sample, sniff
from sphered.records.tables import Table
from sphered.records.text import is_text, is_utf8, proven_encoding

BINARY, EIGHT_BIT = "binary", "8-bit"


def form_of(head: bytes, tail: bytes) -> str:
    """Returns how a result is encoded, or "" for plain UTF-8.

    The answer is its packing, the encoding that its byte-order mark gives, BINARY or EIGHT_BIT.
    """
    if form := innermost_packing(head) or proven_encoding(head):
        return form
    if not is_text(tail):
        return BINARY
    return "" if is_utf8(tail) else EIGHT_BIT


class ResultTable:
    """What the start of a result shows. `source` is the table that the program read, if any."""

    def __init__(
        self, head: bytes, is_whole: bool, source: Table | None, options: TextOptions
    ) -> None:
        self._source = source if source and source.width else None
        self._sample = _sample(head, is_whole, self._source, options)
        self.dialect = self._sample.dialect
        self._rows = [row.cells for row in self._sample.rows[: ROWS_BELOW + 1]]
        rows = self.dialect.split(head)
        self.top = next(rows, b"")  # the header, if there is one
        self._first = self.dialect.cells_of(self.top)
        self._known = set(map(folded, source.names if source else ())) - {""}
        self._has_long_rows = any(b"\n" in row.text[:-1] for row in self._sample.rows)
        self.repeats_header = bool(source and source.header and _starts(head, source.header))
        if source and source.dialect.row_names:  # the program may have dropped or named them
            is_short = all(len(row) == len(self._first) + 1 for row in self._rows[1:])
            self.dialect = replace(self.dialect, row_names=is_short)
        if source:
            lower = list(source.dialect.split(source.header))[1:]  # of a header of several rows
            for given, row in zip(lower, rows, strict=False):
                names, cells = set(source.dialect.cells_of(given)), set(self.dialect.cells_of(row))
                if not (names <= cells or cells <= names):
                    break
                self.top += row

    @property
    def is_like_source(self) -> bool:
        """Whether it starts with rows such as those of the input."""
        sample, source = self._sample, self._source
        is_same = source and (source.dialect, source.width) == (sample.dialect, sample.width)
        return bool(is_same and not sample.fault and (sample.width > 1 or self._has_long_rows))

    def rows_table(self) -> Table:
        return Table(self.dialect, width=self._sample.width)

    def named_table(self, has_header: bool) -> Table:
        """Returns the result's table, with names for its columns if any are known.

        A result with no header keeps the input's names if it has as many columns.
        """
        if has_header:
            return Table.with_header(self.dialect, self.top)
        source = self._source
        return source if source and source.width == self._sample.width else self.rows_table()

    def require_unmoved(self, name: str, column: int, given: Sequence[Sequence[str]]) -> None:
        """Refuses to call a column by the input's name for it, if its values have moved.

        `given` are the input's first rows.
        """
        before = _values_by_column(given)
        after = _values_by_column([row.cells for row in self._sample.rows[: len(given)]])
        if column >= min(len(before), len(after)):
            return
        stayed = len(before[column] & after[column])
        left = max(len(before[column] & cells) for cells in after)
        came = max(len(after[column] & cells) for cells in before)
        is_most = 2 * left > len(before[column]) or 2 * came > len(after[column])
        if is_most and min(left, came) > 2 * stayed:
            raise BadRecords(
                f"the result has no header, and {name!r} seems to be its column {column + 1} no "
                "longer: give `key` as a number from 1, or have the program print a header"
            )

    def has_header(self, key: Sequence[str | int]) -> bool:
        """Whether the result starts with a header, for a shuffle by `key`.

        Raises BadRecords if the first row could be either a header or data.
        """
        if self._source and not self._source.header:
            return False
        names = set(map(folded, self._first))
        by_name = {folded(each) for each in key if isinstance(each, str)}
        is_known = self.repeats_header or names <= self._known or bool(by_name) & (by_name <= names)
        if self.shows_header(key) and not is_known:
            raise BadRecords(
                f"the result's first row, {self.top[:80].decode(errors='replace')!r}, may be a "
                "header: set output_header = true if it is, and false if it is data"
            )
        return self.shows_header(key)

    def shows_header(self, wanted: Sequence[str | int] = ()) -> bool:
        """Whether the first row cannot well be data. `wanted` are names that it would have."""
        if self.repeats_header:
            return True
        names, below = set(map(folded, self._first)), self._rows[1:]
        if any(a == b != "" for row in below for a, b in zip(row, self._first, strict=False)):
            return False
        by_name = {folded(each) for each in wanted if isinstance(each, str)}
        if by_name and by_name <= names:
            return True
        if names & self._known and not any(map(is_number, names - self._known)):
            return True
        return looks_like_names(self._first, below)


def _values_by_column(rows: Sequence[Sequence[str]]) -> list[set[str]]:
    return [set(cells) - {""} for cells in itertools.zip_longest(*rows, fillvalue="")]


def _starts(head: bytes, header: bytes) -> bool:
    """A program may write other line ends than it read."""
    start = head[: 2 * len(header)].replace(b"\r\n", b"\n") + b"\n"
    return start.startswith(header.replace(b"\r\n", b"\n"))


def _sample(head: bytes, is_whole: bool, source: Table | None, options: TextOptions) -> Sample:
    """Parses the first rows of a result.

    It prefers the dialect of the input, `source`, so that all the results of a stage agree.
    """
    if not source:
        try:
            return sniff(head, is_whole, options)
        except Ambiguous as doubt:
            raise BadRecords(f"the result cannot be read as CSV: {doubt}") from None
    same = Sample(head, is_whole, source.dialect)
    if not same.fault and (same.width == source.width > 1 or _starts(head, source.header or b"\0")):
        return same
    own = source.dialect.separator
    for separator in dict.fromkeys(["\t", own, ",", ";"]):
        if separator.encode() not in head:
            continue
        sample = Sample(head, is_whole, replace(source.dialect, separator=separator))
        if sample.fault and not options.quoting:
            with contextlib.suppress(Ambiguous):
                sample = sniff(head, is_whole, TextOptions(separator=separator))
        if sample.width > 1 and not sample.fault and sample.evenness == 1:
            return sample
    return same
