"""Joining parts into one file: one CSV header, no two files' lines run together, and no
format that cannot be joined."""

import codecs
import itertools
import re
from collections.abc import Sequence

from sectorfs.errors import quoted
from sphered.jobs.segment_result import SegmentResult
from sphered.jobs.streams import Content, StoredPart, window
from sphered.model.errors import JobFailure
from sphered.records.formats import FormatKind
from sphered.records.packing import JOINABLE, PACKINGS, PICTURES
from sphered.records.results import BINARY, EIGHT_BIT
from sphered.records.shape import OutputShape


def one_header(headers: Sequence[tuple[str, bytes]]) -> bytes:
    """The header that results agree on, given each one's name and header. It ends its line."""
    if not headers:
        return b""
    (first, header), *others = headers
    for name, other in others:
        if _unquoted(other) != _unquoted(header):
            raise JobFailure(
                f"the results' headers differ: {quoted(_bare(header)[:200])} from {first}, and "
                f"{quoted(_bare(other)[:200])} from {name}. "
                "Save the files alike or, if the results have no header, set output_header = false"
            )
    return header if header.endswith(b"\n") else header + b"\n"


def one_layout(results: Sequence[tuple[str, SegmentResult]]) -> OutputShape:
    """The dialect and key of buckets, given the name and note of each result in them."""
    tables = [(name, note, note.shape.dialect) for name, note in results if note.shape.dialect]
    if not tables:
        return OutputShape()
    forms = {note.shape.key_form: name for name, note, _ in tables if note.shape.key_form}
    if len(forms) > 1:
        raise JobFailure(
            f"the keys from {forms['utf-8']} are UTF-8 and those from {forms[EIGHT_BIT]} are not, "
            "so equal keys would not meet: set `encoding` to that of the second, such as 'cp1252'"
        )
    first, note, dialect = tables[0]
    for name, other, its_dialect in tables:
        if other.shape.key and bool(other.header) != bool(note.header):
            problem = "only one starts with a header: set output_header = true or false"
        elif other.shape.key != note.shape.key:
            problem = "their keys are in different columns: give `key` as numbers"
        elif its_dialect.separator != dialect.separator:
            problem = "their separators differ: save the files alike, or set `separator`"
        elif its_dialect.quoting != dialect.quoting:
            problem = "their quotes differ: save the files alike, or set `quoting`"
        else:
            dialect = its_dialect if its_dialect.spaced else dialect
            continue
        raise JobFailure(f"the rows from {first} and {name} cannot share buckets, since {problem}")
    return OutputShape(dialect=dialect, key=note.shape.key)


def _require_sure_header(parts: Sequence[StoredPart], header: bytes) -> None:
    """Results that happen to start with the same row of data must not lose it."""
    if sum(part.shape.doubtful_header and not part.header for part in parts) > 1:
        raise JobFailure(
            "the results are compressed, so their headers cannot be kept just once. If they have "
            "none, set output_header = false; otherwise drop `merge`"
        )
    headed = [part for part in parts if part.header]
    if len(headed) > 1 and all(part.shape.doubtful_header for part in headed):
        raise JobFailure(
            f"each result starts with {quoted(_bare(header)[:200])}, which would be kept just "
            "once. If the results have no header, set output_header = false; if that is it, true"
        )


def _require_joinable(parts: Sequence[StoredPart]) -> None:
    """A file of most binary formats has one start and one end, and readers stop at the first."""
    whole = [part for part in parts if part.size]
    for part, following in itertools.pairwise(whole):
        forms = [_sealed_form(part), _sealed_form(following)]
        continues = part.is_of_records and part.origin == following.origin and not all(forms)
        if not any(forms) or continues or (forms[0] == forms[1] and forms[0] in JOINABLE):
            continue
        one, other = (quoted(each.origin or each.name) for each in (part, following))
        kinds = [form or "plain" for form in forms]
        raise JobFailure(
            f"the results of {one} ({kinds[0]}) and {other} ({kinds[1]}) would not make a valid "
            "file end to end. Drop `merge`, or add a stage with records = 'all' that joins the "
            "files in $SPHERE_INPUT with the format's own tool"
        )


def _sealed_form(part: StoredPart) -> str:
    """Returns the part's packing or wide encoding, or "" if it has none that matters to a merge.

    It is "" for text, for bytes of no known format, and for records that an index keeps apart.
    """
    form = part.shape.form
    is_a_record = part.is_of_records and part.shape.records and form in PICTURES
    if is_a_record or part.format.kind is FormatKind.INDEX:
        return ""
    return form if form in (*PACKINGS, "utf-16", "utf-32") else ""


def _bare(header: bytes) -> bytes:
    return header.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")


def _unquoted(header: bytes) -> bytes:
    """Drops a header's needless quotes, since only some programs quote every name."""
    return re.sub(rb'"([^",;|\t]*)"|("[^"]*")', rb"\1\2", _bare(header))


def merge(parts: Sequence[StoredPart]) -> list[Content | bytes]:
    """What the merged file is made of, in order: stored content, and bytes to be added."""
    _require_joinable(parts)
    header = one_header([(quoted(p.origin or p.name), p.header) for p in parts if p.header])
    _require_sure_header(parts, header)
    has_binary = any(part.shape.form == BINARY for part in parts)
    pieces: list[Content | bytes] = []
    last: StoredPart | None = None
    for part in parts:
        mark = len(codecs.BOM_UTF8) if part.shape.form == "utf-8" and not part.is_of_records else 0
        start = (len(part.header) or mark) if pieces and not part.is_bucket else 0
        if part.is_bucket and header and not pieces:
            pieces.append(header)
        if part.size <= start:
            continue
        if last and last.open_line and (header or last.origin != part.origin):
            # A few bytes of a binary result may well look like Latin-1.
            pieces += [] if has_binary and last.shape.form == EIGHT_BIT else [b"\n"]
        pieces.append(window(part.content, start, part.size))
        last = part
    return pieces
