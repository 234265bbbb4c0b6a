"""How sphered cuts files into segments without reading them.

It cuts at nominal offsets. A segment holds the records that start in its range, and its runner
finds them. In CSV and in records of several lines, a line's start says nothing by itself, so
each range is first surveyed, all at once, and the surveys are chained into the state at each cut.
"""

from collections.abc import Iterable, Sequence

from sectorfs.errors import quoted
from sphered.protocol import Shape
from sphered.records.formats import BadRecords, Format, Kind


def cut(format: Format, name: bytes, size: int, segment_size: int) -> list[tuple[int, int]]:
    """Ranges of nearly equal size, none over `segment_size` unless one record is."""
    if format.kind in (Kind.FILE, Kind.ALL) or format.decompresses(name):
        return [(0, size)]
    unit = format.count if format.kind is Kind.FIXED else 1
    require_whole_records(name, size, unit)
    units = size // unit
    count = -(-units // max(1, segment_size // unit))
    return [(units * n // count * unit, units * (n + 1) // count * unit) for n in range(count)]


def require_whole_records(name: bytes, size: int, record_size: int) -> None:
    if size % record_size:
        raise BadRecords(
            f"{quoted(name)} has {size} bytes, which is not a whole number of {record_size}-byte "
            f"records ({size % record_size} are left over): check `records` and the file"
        )


def needs_survey(format: Format) -> bool:
    return format.kind is Kind.CSV or (format.kind is Kind.LINES and format.count > 1)


def states_from(format: Format, surveys: Iterable[bytes]) -> list[int]:
    """Each range's Input.state, from the surveys of all of a file's ranges but the last.

    For lines, a survey is their count, and a state the lines of an unfinished record. For CSV, a
    state is 1 inside quotes, and bit N of a survey is the state after entering with N.
    """
    states = [0]
    for survey in surveys:
        found, state = int.from_bytes(survey, "little"), states[-1]
        is_csv = format.kind is Kind.CSV
        states.append(found >> state & 1 if is_csv else (state + found) % format.count)
    return states


def format_of(shapes: Sequence[Shape], read_as: Format, *, joined: bool) -> Format:
    """The format of a stage's output, and so the next stage's default. "index" needs MakeIndex.

    `read_as` is the format of its input. `joined` says that attempts share files, as in buckets
    and merged output.
    """
    sizes = {shape.size for shape in shapes if shape.records}
    fixed = Format(Kind.FIXED, min(sizes)) if len(sizes) == 1 and 0 not in sizes else None
    is_text = all(shape.text for shape in shapes)
    if any(shape.unframed for shape in shapes) or not sizes:
        if not is_text or read_as.kind is Kind.FIXED:
            return read_as if read_as.kind is Kind.FIXED else Format(Kind.FILE)
        return read_as if read_as.is_text else Format(Kind.LINES if joined else Kind.FILE)
    multiline = any(shape.multiline for shape in shapes)
    if is_text and fixed != read_as and not (multiline and read_as.kind is Kind.INDEX):
        return read_as if read_as.is_text and multiline else Format(Kind.LINES)
    if not joined and read_as.kind is not Kind.INDEX and max(s.records for s in shapes) == 1:
        return fixed if fixed == read_as and fixed else Format(Kind.FILE)
    return fixed if fixed and read_as.kind is not Kind.INDEX else Format(Kind.INDEX)
