"""Joining parts into one file: one CSV header, and no two files' lines run together."""

import codecs
import re
from collections.abc import Sequence

from sectorfs.errors import quoted
from sphered.jobs.errors import JobFailure
from sphered.jobs.streams import Content, Part, window


def one_header(headers: Sequence[tuple[str, bytes]]) -> bytes:
    """The header that results agree on, given each one's name and header. It ends its line."""
    if not headers:
        return b""
    (first, header), *others = headers
    for name, other in others:
        if _bare(other) != _bare(header):
            raise JobFailure(
                f"the results' headers differ: {quoted(_bare(header)[:200])} from {first}, and "
                f"{quoted(_bare(other)[:200])} from {name}. "
                "If the results have no header, set output_header = false"
            )
    return header if header.endswith(b"\n") else header + b"\n"


def _refuse_lone_numbers(parts: Sequence[Part], header: bytes) -> None:
    """Counts or sums that happen to be equal must not pass for one header with no rows."""
    results = [part for part in parts if part.size and not part.is_bucket]
    is_all_there_is = len(results) > 1 and all(part.size == len(part.header) for part in results)
    if is_all_there_is and re.fullmatch(rb"[-+\d.,;\s]+", header):
        raise JobFailure(
            f"each result is just {quoted(_bare(header)[:200])}, which would be kept once as "
            "their header. If the results have no header, set output_header = false"
        )


def _bare(header: bytes) -> bytes:
    return header.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")


def merge(parts: Sequence[Part]) -> list[Content | bytes]:
    """What the merged file is made of, in order: stored content, and bytes to be added."""
    header = one_header([(quoted(p.origin or p.name), p.header) for p in parts if p.header])
    _refuse_lone_numbers(parts, header)
    pieces: list[Content | bytes] = []
    last: Part | None = None
    for part in parts:
        start = len(part.header) if pieces and not part.is_bucket else 0
        if part.is_bucket and header and not pieces:
            pieces.append(header)
        if part.size <= start:
            continue
        if last and last.open_line and (header or last.origin != part.origin):
            pieces.append(b"\n")
        pieces.append(window(part.content, start, part.size))
        last = part
    return pieces
