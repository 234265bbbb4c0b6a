"""How sphered cuts files into segments, having read no more than their first bytes.

It cuts at nominal offsets. A segment holds the records that start in its range, and its runner
finds them. In CSV and in records of several lines, a line's start says nothing by itself, so
each range is first surveyed, all at once, and the surveys are chained into the state at each cut.
"""

import bisect
import itertools
import re
from collections.abc import Iterable, Sequence

from sectorfs.errors import quoted
from sphered.records.formats import BadRecords, Format, FormatKind
from sphered.records.packing import COMPRESSIONS, is_damaged_at_start, packing_of
from sphered.records.shape import OutputShape
from sphered.records.text import has_cr_lines, is_text, proven_encoding

_TEXT_FILTER = re.compile(
    r"\s*(?:\w+=\S* +)*(?:cat *\| *)?"
    r"(?:[gm]?awk|[ef]?grep|sed|cut|sort|uniq|tr|wc +-[lw]|(?:head|tail)(?! +-c))(?:\s|$)"
)
_MAY_UNPACK = re.compile(r"SPHERE_INPUT|z(?:cat|grep)|unzip|(?:zip2?|xz|zstd|pigz) +-\w*d")


def cut(format: Format, name: bytes, size: int, segment_size: int) -> list[tuple[int, int]]:
    """Ranges of nearly equal size, none over `segment_size` unless one record is.

    Text that is not plain cannot be cut, so its `segment_size` must be its size.
    """
    is_emptied = format.is_text and not size and is_damaged_at_start(name, b"")  # it must fail
    if format.kind in (FormatKind.FILE, FormatKind.ALL) or is_emptied:
        return [(0, size)]
    unit = format.count if format.kind is FormatKind.FIXED else 1
    require_whole_records(name, size, unit)
    units = size // unit
    count = -(-units // max(1, segment_size // unit))
    return [(units * n // count * unit, units * (n + 1) // count * unit) for n in range(count)]


def cut_at_lines(text: bytes, segment_size: int) -> list[tuple[int, int]]:
    """The ranges that `cut` gives, with each in which no line starts joined to the one before."""
    size = len(text)
    count = -(-size // segment_size)
    starts, line = [], 0
    while line < size:
        number = ((line + 1) * count - 1) // size  # of the range in which that line starts
        starts.append(size * number // count)
        line = text.find(b"\n", size * (number + 1) // count - 1) + 1 or size
    return list(itertools.pairwise([*starts, size]))


def cuts_in_step(
    count: int, lines: Sequence[int], other_lines: Sequence[int]
) -> list[tuple[int, int]]:
    """Where to cut another file, so that each range has the same records as that of the first.

    Given are the lines of a record, and how many lines start in each range of the two files. For
    each range of the first it gives a range of the other, and the lines to pass from that one's
    start. A number beyond the other's ranges stands for its end.
    """
    before = [0, *itertools.accumulate(other_lines)]
    cuts, total = [(0, 0)], sum(lines)
    for passed in itertools.accumulate(lines[:-1]):
        line = passed + -passed % count
        number = bisect.bisect_right(before, line) - 1
        is_end = line >= min(total, before[-1])
        cuts.append((len(other_lines), 0) if is_end else (number, line - before[number]))
    return cuts


def require_whole_records(name: bytes, size: int, record_size: int) -> None:
    if size % record_size:
        raise BadRecords(
            f"{quoted(name)} has {size} bytes, which is not a whole number of {record_size}-byte "
            f"records ({size % record_size} are left over): check `records` and the file"
        )


def require_one_form(heads: Iterable[tuple[bytes, bytes]]) -> bool:
    """Checks the files of a stage that sets no `records`, given their names and first bytes.

    The program gets such files as they are stored, and one that reads text would silently find
    nothing in some. So this refuses UTF-16 and the like, CR line ends, and a mix of compressed and
    plain files. Returns whether all the files are compressed.
    """
    advice = (
        'Set records = "lines" (or "csv") to give the program their text, or records = "file" to '
        "give it each file's bytes as they are"
    )
    examples: dict[bool, bytes] = {}
    for name, head in heads:
        if (encoding := proven_encoding(head)) not in ("", "utf-8"):
            raise BadRecords(
                f"{quoted(name)} is in {encoding.upper()}, and `records` is not set. {advice}"
            )
        if has_cr_lines(head) and is_text(head) and head.count(b"\r") > 1:
            raise BadRecords(
                f"the lines of {quoted(name)} end with CR, and `records` is not set. {advice}"
            )
        examples.setdefault(packing_of(head) in COMPRESSIONS, name)
    if len(examples) > 1:
        raise BadRecords(
            f"{quoted(examples[True])} is compressed and {quoted(examples[False])} is not, and "
            f"`records` is not set. {advice}"
        )
    return True in examples


def starts_with_text_filter(command: str) -> bool:
    """Whether it surely takes its input for text, and would find nothing in compressed bytes."""
    return bool(_TEXT_FILTER.match(command)) and not _MAY_UNPACK.search(command)


def needs_survey(format: Format) -> bool:
    return format.kind is FormatKind.CSV or (format.kind is FormatKind.LINES and format.count > 1)


def states_from(format: Format, surveys: Iterable[bytes]) -> list[int]:
    """Each range's Input.state, from the surveys of all of a file's ranges but the last.

    For lines, a survey is their count, and a state the lines of an unfinished record. For CSV, a
    state is 1 inside quotes, and bit N of a survey is the state after entering with N.
    """
    states = [0]
    for survey in surveys:
        found, state = int.from_bytes(survey, "little"), states[-1]
        is_csv = format.kind is FormatKind.CSV
        states.append(found >> state & 1 if is_csv else (state + found) % format.count)
    return states


def format_of(shapes: Sequence[OutputShape], read_as: Format, *, joined: bool) -> Format:
    """The format of a stage's output, and so the next stage's default. "index" needs MakeIndex.

    `read_as` is the format of its input, or "lines" for CSV without `output_header`. `joined`
    says that attempts share files, as in buckets and merged output.
    """
    is_text = all(shape.text for shape in shapes)
    sizes = {shape.size for shape in shapes if shape.records}
    if not sizes or any(shape.unframed for shape in shapes):
        if is_text and read_as.kind is FormatKind.CSV:
            return read_as
        return Format(
            FormatKind.LINES if is_text and (joined or read_as.is_text) else FormatKind.FILE
        )
    if read_as.kind is FormatKind.FIXED and sizes == {read_as.count}:
        return read_as
    was_indexed = read_as.kind is FormatKind.INDEX
    if is_text and not (was_indexed and any(shape.multiline for shape in shapes)):
        regrouped = any(shape.records and not shape.multiline for shape in shapes)
        keeps_format = read_as.kind is FormatKind.CSV or (read_as.is_text and not regrouped)
        return read_as if keeps_format else Format(FormatKind.LINES)
    if not (was_indexed or joined) and all(shape.records <= 1 for shape in shapes):
        return Format(FormatKind.FILE)
    if not was_indexed and len(sizes) == 1 and 0 not in sizes:
        return Format(FormatKind.FIXED, sizes.pop())
    return Format(FormatKind.INDEX)
