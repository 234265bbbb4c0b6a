"""Reading text in bounded memory, and the lines above a table's data."""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

from sectorfs.errors import quoted
from sphered.api import BadInput, Segment

Layout = TypeVar("Layout")

HEAD = 256 << 10
BLOCK = 4 << 20
LINE_END = re.compile(rb"\r?\n|\r")


def blocks(segment: Segment, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Whole lines from the file's offset `start` on, a few megabytes at a time, with offsets."""
    data, position = segment.data, max(0, start - segment.offset)
    while position < len(data):
        found = LINE_END.search(data, position + BLOCK)
        end = found.end() if found else len(data)
        yield segment.offset + position, bytes(data[position:end])
        position = end


def head_lines(name: str, head: bytes) -> Iterator[tuple[int, str]]:
    """The whole lines among a file's first HEAD bytes, each with its offset."""
    offset = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    lines = head[offset:].splitlines(keepends=True)
    if len(head) == HEAD and len(lines) == 1:
        raise BadInput(f"{quoted(name)} starts with a line of over {HEAD} bytes: is it a table?")
    for line in lines[:-1] if len(head) == HEAD else lines:
        yield offset, decode(name, line, offset)
        offset += len(line)


def shared(layouts: Iterable[Layout]) -> list[Layout]:
    """Equal layouts as one object, so that those of many files are small to send with a task."""
    first: dict[Layout, Layout] = {}
    return [first.setdefault(layout, layout) for layout in layouts]


def decode(name: str, data: bytes, offset: int) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise BadInput(
            f"{quoted(name)} is not UTF-8 text at byte {offset + error.start}: save it as UTF-8"
        ) from None
