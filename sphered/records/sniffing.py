"""Working out a table's separator and quoting from its start.

Each candidate reads the same sample. If two read it equally well and differently, it is refused.
"""

import functools
import itertools
import re
from collections import Counter
from typing import NamedTuple

from sphered.records.dialects import NO_SEPARATOR, Dialect
from sphered.records.formats import QUOTINGS, TextOptions
from sphered.records.names import is_number, looks_like_names

SEPARATORS = ",;\t|"
MOST_ROWS = 1000  # of a sample


class Ambiguous(Exception):
    """A table can be read in two ways. The message gives the cause, and the key that settles it."""


class SampleRow(NamedTuple):
    start: int
    text: bytes
    cells: list[str]

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Sample:
    """The first rows of a table, as one dialect reads them."""

    def __init__(self, head: bytes, is_whole: bool, dialect: Dialect) -> None:
        self.dialect = dialect
        self.rows: list[SampleRow] = []
        position = 0
        for text in dialect.split(head, cr=True):
            if len(self.rows) == MOST_ROWS or (position + len(text) == len(head) and not is_whole):
                break
            self.rows.append(SampleRow(position, text, dialect.cells_of(text)))
            position += len(text)
        self.end = position
        self._written = [row for row in self.rows if row.text.strip(b" \r\n")]
        rows = [row.cells for row in self._written if not is_comment(row)]
        wide = list(itertools.dropwhile(lambda cells: len(cells) == 1, rows))
        is_under_title = 1 < len(wide) < len(rows) and looks_like_names(wide[0], wide[1:50])
        widths = Counter(map(len, wide if is_under_title else rows))
        self.width = max(widths, key=lambda width: (widths[width], width), default=1)

    @property
    def evenness(self) -> float:
        """The share of the rows that have the usual width."""
        usual = sum(len(row.cells) == self.width for row in self._written)
        return usual / max(len(self._written), 1)

    @functools.cached_property
    def fault(self) -> SampleRow | None:
        """The first row that is malformed, or is of another width than the table above it."""
        has_begun = False
        for row in self._written:
            is_usual = len(row.cells) == self.width
            may_be_title = not has_begun and not re.search(rb"""["'\\]""", row.text)
            if not (is_usual or may_be_title or is_comment(row)):
                return row
            if not self.dialect.is_well_formed(row.text):
                return row
            has_begun |= is_usual
        return None

    def differs_from(self, other: "Sample") -> bool:
        pairs = zip(self.rows, other.rows, strict=False)
        return any((a.end, len(a.cells)) != (b.end, len(b.cells)) for a, b in pairs)


def is_comment(row: SampleRow) -> bool:
    return bool(re.match(rb"#[#\s]", row.text))


def sniff(head: bytes, is_whole: bool, options: TextOptions) -> Sample:
    if options.separator:
        return _decided(_candidates(head, is_whole, options.separator, options.quoting))
    present = [each for each in SEPARATORS if each.encode() in head]
    candidates = [_candidates(head, is_whole, each, options.quoting) for each in present]

    def evenness(samples: list[Sample]) -> float:
        fitting = [each for each in samples if not each.fault and each.end] or samples[:1]
        return fitting[0].evenness if fitting[0].width > 1 else 0

    ranked = sorted(filter(evenness, candidates), key=evenness, reverse=True)
    if len(ranked) > 1 and evenness(ranked[0]) == evenness(ranked[1]):
        one, other = (samples[0].dialect.separator for samples in ranked[:2])
        raise Ambiguous(f"both {one!r} and {other!r} could separate its cells. Set `separator`")
    if ranked:
        return _decided(ranked[0])
    for samples in candidates:  # the rows may leave out what is empty
        first = next((row for row in samples[0].rows if row.filled), None)
        if first and first.filled > 1 and not is_comment(first) and not is_prose(first):
            return _decided(samples)
    spaced = _candidates(head, is_whole, " ", options.quoting)
    if _is_aligned_with_spaces(spaced[0]):
        return _decided(spaced)
    return one_column(head, is_whole, options)


def one_column(head: bytes, is_whole: bool, options: TextOptions) -> Sample:
    return _decided(_candidates(head, is_whole, NO_SEPARATOR, options.quoting))


def refuse_unusual_separator(head: bytes, is_whole: bool, read: Sample, skipped: int) -> None:
    """Raises Ambiguous if the table may have an unusual separator, such as `:`.

    That is so if a character of the first line cuts all rows evenly, and gives other rows than
    those in `read`.
    """
    first_line = re.split(rb"[\r\n]", head, maxsplit=1)[0]
    if first_line.startswith(b"#") or any(each.encode() in first_line for each in SEPARATORS):
        return
    ends = [row.end for row in read.rows[skipped:]]
    for mark in sorted(set(re.findall(rb"[ :^~!@&*=\x01]", first_line))):
        for quoting in QUOTINGS:
            sample = Sample(head, is_whole, Dialect(mark.decode(), quoting))
            is_even = sample.width > 1 and sample.evenness == 1 and not sample.fault
            if is_even and [row.end for row in sample.rows] != ends:
                raise Ambiguous(f"{mark.decode()!r} could separate its cells. Set `separator`")


def joins_rows(dialect: Dialect, row: bytes, width: int) -> bool:
    """Whether a row of a TSV file may be several, of which two happen to have a bare quote."""
    lines = row.splitlines()
    is_even = all(line.count(b"\t") == width - 1 for line in lines)
    return dialect.separator == "\t" and width > 1 and len(lines) > 1 and is_even


def is_prose(row: SampleRow) -> bool:
    return all(cell.startswith(" ") for cell in row.cells[1:])


def _is_aligned_with_spaces(sample: Sample) -> bool:
    """Words are parted by spaces too, so there must be a column of numbers."""
    rows = [row.cells for row in sample.rows if row.filled and not is_comment(row)]
    rows = [cells if cells[-1] else cells[:-1] for cells in rows]  # a line may end with spaces
    if rows and sample.rows[0].text.startswith(b'"') and len(rows[0]) + 1 == sample.width:
        rows[0] = ["", *rows[0]]  # R gives the column of the rows' names no name
    if len(rows) < 2 or rows[0] == [""] or len(rows[0]) < 2 or len(set(map(len, rows))) > 1:
        return False
    return any(all(map(is_number, column)) for column in zip(*rows[1:], strict=True))


def _candidates(head: bytes, is_whole: bool, separator: str, quoting: str) -> list[Sample]:
    """A sample for each quoting that has a bearing on these bytes. The usual one is first."""
    mark = separator.encode()
    spaced = separator == " " or _is_spaced(head, mark)
    opened = {quote for quote in ('"', "'") if _starts_a_field(quote.encode(), mark, head)}

    def has_bearing(name: str) -> bool:
        quote, escape = QUOTINGS[name]
        if quote == "'" and quote not in opened and not (escape and opened):
            return False
        return escape.encode() in head and (bool(quote) or '"' in opened)

    names = [quoting] if quoting else list(filter(has_bearing, QUOTINGS))
    return [Sample(head, is_whole, Dialect(separator, name, spaced)) for name in names]


def _is_spaced(head: bytes, mark: bytes) -> bool:
    """Whether a space follows each separator of the first line, or stands before a quoted field."""
    if mark + b" " not in head:
        return False
    escaped = re.escape(mark)
    bare = re.sub(rb'(?<![^%b\r\n])"(?:[^"]++|"")*"' % escaped, b"x", head)
    first_line = re.split(rb"[\r\n]", bare.lstrip(), maxsplit=1)[0]
    if 0 < first_line.count(mark) == first_line.count(mark + b" "):
        return True
    return bool(re.search(rb'%b "[^"]*"[%b\r\n]' % (escaped, escaped), bare))


def _starts_a_field(quote: bytes, mark: bytes, head: bytes) -> bool:
    starts = (before + quote for before in (mark, mark + b" ", b"\n", b"\r"))
    return quote in head and (head.startswith(quote) or any(start in head for start in starts))


def _decided(samples: list[Sample]) -> Sample:
    usual, *others = samples
    reach = usual.fault.start if usual.fault else 0
    fitting = [each for each in others if not each.fault and each.end > reach]
    bare = next((each for each in fitting if each.dialect.quoting == "none"), None)
    fitting = [each for each in fitting if each is not bare]
    if not usual.fault:
        fitting = [usual, *filter(_is_plausible, fitting)]
        if usual.rows and re.fullmatch(rb"'.*'\s*", usual.rows[0].text):
            fitting.sort(key=lambda each: each.dialect.quote != b"'")
        if bare and _has_bare_quotes(usual):
            return bare
    elif not fitting and bare and _may_be_unquoted(usual, usual.fault):
        return bare
    for other in fitting[1:]:
        if other.differs_from(fitting[0]):
            raise Ambiguous(
                f'its rows differ with quoting = "{fitting[0].dialect.quoting}" and with '
                f'quoting = "{other.dialect.quoting}". Set the one that it was written with'
            )
    return (*fitting, usual)[0]


def _is_plausible(sample: Sample) -> bool:
    """A writer escapes only what it must, so the backslashes in C:\\data\\ are text."""
    if not sample.dialect.escape:
        return True
    escaped = {each for row in sample.rows for each in re.findall(rb"(?s)\\(.)", row.text)}
    return all(each in b"nrtN0" for each in escaped if each.isalnum())


def _may_be_unquoted(usual: Sample, fault: SampleRow) -> bool:
    """Whether a row with bad quoting may come from a table in which quotes are ordinary text.

    That is common in TSV. Elsewhere, a quote that never closes more often means a truncated file.
    """
    dialect = usual.dialect
    if dialect.separator == NO_SEPARATOR and re.search(rb'"[^\w\s]"', fault.text):
        return False  # it has a separator that we do not know
    return dialect.separator == "\t" or not dialect.ends_in_quotes(fault.text, False)


def _has_bare_quotes(usual: Sample) -> bool:
    """Whether a quoted field of a TSV file would swallow a whole row, as no real one does."""
    for row in usual.rows:
        if joins_rows(usual.dialect, row.text, usual.width):
            inner = (line.split(b"\t") for line in row.text.splitlines()[1:-1])
            if re.search(rb'(?:^|\t)"\w', row.text) and any(map(all, inner)):
                return True
    return False
