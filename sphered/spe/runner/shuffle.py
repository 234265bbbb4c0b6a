"""What may stand between a program and its buckets."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from sphered.records.splitting import by_lengths
from sphered.udf.output import COST_OF_RECORD, Output

COMBINED_AT_ONCE = 64 << 20


class Combining:
    """Holds each bucket's records back, and hands them to a combiner a batch at a time."""

    def __init__(self, combine: Callable[[int, list[bytes]], None], memory: int) -> None:
        """`memory` is the spec's limit and not the node's, so that all nodes batch alike."""
        self._combine = combine
        self._batch = min(memory // 8 or COMBINED_AT_ONCE, COMBINED_AT_ONCE)
        self._held: defaultdict[int, list[bytes]] = defaultdict(list)
        self._room = self._batch

    def records(self, bucket: int, records: list[bytes]) -> None:
        self._held[bucket] += records
        self._room -= sum(map(len, records)) + COST_OF_RECORD * len(records)
        if self._room < 0:
            self.flush()

    def framed(self, bucket: int, data: bytes, lengths: Sequence[int], text: bool) -> None:
        self.records(bucket, list(by_lengths([data], lengths)))

    def bulk(self, bucket: int, data: memoryview) -> None:
        self.records(bucket, [bytes(data)])

    def reserve(self, length: int) -> memoryview:
        return memoryview(bytearray(length))

    def flush(self) -> None:
        while self._held:
            self._combine(*self._held.popitem())
        self._room = self._batch


class HeadedOutput(Output):
    """Its first line is a CSV header, which goes to no bucket.

    Most shuffles write keyed lines and no header. So unless the spec says that there is one, only
    the input's own header, `only_head`, is taken for it.
    """

    head = only_head = b""
    _has_begun = False

    def write(self, record: Any, bucket: int | None = None) -> None:
        if not self._has_begun:
            data = record.encode(errors="surrogateescape") if isinstance(record, str) else record
            line, newline, rest = bytes(data).partition(b"\n")
            self._has_begun = bool(line or newline)
            if not self.only_head or line.rstrip(b"\r") == self.only_head.rstrip(b"\r\n"):
                self.head, record = line + newline, rest
        if len(record):
            super().write(record, bucket)
