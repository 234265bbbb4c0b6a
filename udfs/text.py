"""What edge lists and tables share: UTF-8 text, with some lines above the data."""

import codecs
from collections.abc import Iterator

from sectorfs.errors import quoted
from sphered.api import BadInput, Segment

HEAD = 256 << 10


def head_lines(name: str, head: bytes) -> Iterator[tuple[int, str]]:
    """The whole lines among a file's first HEAD bytes, each with its offset."""
    offset = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    lines = head[offset:].splitlines(keepends=True)
    if len(head) == HEAD and len(lines) == 1:
        raise BadInput(f"{quoted(name)} starts with a line of over {HEAD} bytes: is it a table?")
    for line in lines[:-1] if len(head) == HEAD else lines:
        yield offset, decode(name, line, offset)
        offset += len(line)


def body_of(segment: Segment, start: int) -> tuple[int, memoryview]:
    """The segment's bytes from its file's offset `start` on, and the offset of the first."""
    skipped = max(0, start - segment.offset)
    return segment.offset + skipped, segment.data[skipped:]


def decode(name: str, data: bytes | memoryview, offset: int) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError as error:
        raise BadInput(
            f"{quoted(name)} is not UTF-8 text at byte {offset + error.start}: save it as UTF-8"
        ) from None
