"""A stream: input files, or a stage's output, as a fixed list of parts."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from msgspec.structs import asdict

from sphered.api.channel import DriverChannel
from sphered.api.params import BadInput
from sphered.model import requests
from sphered.model.requests import MAX_REPLY_BYTES, ListParts, ReadStream
from sphered.records.formats import NO_OPTIONS, TextOptions
from sphered.records.stored import FIRST_READ, peek
from sphered.records.tables import Table, read_table
from sphered.records.text import HEAD, clean_text, is_saved_text, why_not_plain

Range = tuple[int, int, int]  # a part's number, and the start and end of some of its bytes

_RANGES_IN_REQUEST = 1024


class Part(NamedTuple):
    """An input file, the output of one segment, or a bucket."""

    name: str
    size: int


@dataclass(frozen=True)
class Stream:
    """A list of parts in Sector: input files, or the output of a stage."""

    _channel: DriverChannel = field(repr=False)
    _listed: requests.StreamInfo = field(repr=False)
    results: Sequence[Any] = field(default=(), repr=False)  # what its segments returned, in order
    memory_name: str = ""
    is_whole: bool = False
    options: TextOptions = field(default=NO_OPTIONS, repr=False)  # what the spec says of its text

    def __repr__(self) -> str:
        return f"<Stream of {self._listed.count} parts, {self.size} bytes>"

    @property
    def id(self) -> str:
        return self._listed.id

    @property
    def size(self) -> int:
        return self._listed.size

    @property
    def has_indexes(self) -> bool:
        """Whether any of its files has a FILE.idx."""
        return self._listed.has_indexes

    @cached_property
    def parts(self) -> list[Part]:
        listed = list(self._listed.parts)
        while len(listed) < self._listed.count:
            listed += self._channel.call(ListParts(self.id, len(listed)))
        return [Part(os.fsdecode(part.name), part.size) for part in listed]

    def kept(self, name: str) -> Self:
        """As an in-memory object: a node keeps each part that it has read, for later stages."""
        return replace(self, memory_name=name)

    def whole(self) -> Self:
        """As a companion that every segment gets all of."""
        return replace(self, is_whole=True)

    def read(self) -> bytes:
        """All the parts, joined."""
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        """The same bytes, a few megabytes at a time."""
        everything = ((number, 0, part.size) for number, part in enumerate(self.parts))
        return (chunk for _, chunk in self._fetch(everything))

    def read_ranges(self, ranges: Iterable[Range]) -> list[bytes]:
        """Some bytes from here and there, in few requests. A range ends with its part."""
        wanted = list(ranges)
        found: list[list[bytes]] = [[] for _ in wanted]
        for place, chunk in self._fetch(wanted):
            found[place].append(chunk)
        return [b"".join(chunks) for chunks in found]

    def head(self, part: int, size: int = 64 << 10) -> bytes:
        """The start of a part, unpacked and decoded if a segment of lines would be.

        Offsets in it agree with `segment.offset`, so plain UTF-8 keeps any byte-order mark.
        """
        stored = _PartBytes(self, part)
        head = stored.read(0, HEAD)
        is_text = self.options.encoding or is_saved_text(head)
        if is_text and why_not_plain(stored.name, head, self.options):
            return peek(clean_text(stored, self.options), size)[0]
        return stored.read(0, size)

    def table(self, part: int, **options: Any) -> Table:
        """A part's columns and dialect, as with `records = "csv"` and these options of a stage."""
        try:
            stated = TextOptions.parse(**asdict(self.options) | options)
        except (TypeError, ValueError) as error:
            raise BadInput(f"an option of the table is wrong: {error}") from None
        return read_table(_PartBytes(self, part), stated)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Copies the parts, joined, to a file of this host, which appears whole or not at all."""
        draft = Path(path).with_name(f".{Path(path).name}.{os.urandom(4).hex()}")
        try:
            with draft.open("xb") as file:
                file.writelines(self.chunks())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _fetch(self, ranges: Iterable[Range]) -> Iterator[tuple[int, bytes]]:
        """The ranges' bytes in order, each chunk with its range's place."""
        for batch in self._batches(ranges):
            places, pieces = zip(*batch, strict=True)
            chunks = self._channel.call(ReadStream(self.id, list(pieces)))
            yield from zip(places, chunks, strict=True)

    def _batches(self, ranges: Iterable[Range]) -> Iterator[list[tuple[int, Range]]]:
        batch: list[tuple[int, Range]] = []
        room = MAX_REPLY_BYTES
        for place, (part, start, end) in enumerate(ranges):
            if not 0 <= part < len(self.parts) or start < 0:
                raise BadInput(f"{self} has no part {part} with a byte {start}")
            while size := min(room, max(0, min(end, self.parts[part].size) - start)):
                batch.append((place, (part, start, start + size)))
                start, room = start + size, room - size
                if not room or len(batch) == _RANGES_IN_REQUEST:
                    yield batch
                    batch, room = [], MAX_REPLY_BYTES
        if batch:
            yield batch


class _PartBytes:
    def __init__(self, stream: Stream, number: int) -> None:
        self.name = os.fsencode(stream.parts[number].name)
        self.size = stream.parts[number].size
        self._stream = stream
        self._number = number
        self._head = stream.read_ranges([(number, 0, FIRST_READ + HEAD)])[0]

    def read(self, start: int, end: int) -> bytes:
        if min(end, self.size) <= len(self._head):
            return self._head[start:end]
        return self._stream.read_ranges([(self._number, start, end)])[0]
