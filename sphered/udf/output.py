"""A UDF's output."""

import operator
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from sectorfs.base.sizes import format_size
from sphered.model.protocol import MAX_VALUE
from sphered.records.keys import bucket_of, key_of
from sphered.records.stored import lines_of
from sphered.records.text import is_open_line

PENDING_BYTES = 16 << 20
COST_OF_RECORD = 48


class Sink(Protocol):
    def records(self, bucket: int, records: list[bytes]) -> None: ...

    def framed(self, bucket: int, data: bytes, lengths: Sequence[int], text: bool) -> None: ...

    def bulk(self, bucket: int, data: memoryview) -> None: ...

    def reserve(self, length: int) -> memoryview: ...


class Output:
    """Where a UDF writes. Nothing written is seen by anyone unless the whole call succeeds."""

    def __init__(
        self,
        sink: Sink,
        buckets: int,
        folder: Path,
        report: Callable[[float], None],
        default_bucket: int | None = None,
    ) -> None:
        self.buckets = buckets  # 0 if the stage does not shuffle
        self.folder = folder  # files left here appear in PART.d/
        self.value = b""
        self.keys_are_for_lines = False  # the next stage takes text line by line
        self._sink = sink
        self._report = report
        self._default_bucket = default_bucket if buckets else 0
        self._pending: defaultdict[int, list[bytes]] = defaultdict(list)
        self._room = PENDING_BYTES

    def write(self, record: Any, bucket: int | None = None) -> None:
        """Writes bytes or text as one record, or any other buffer as it is. Nothing is added.

        In a stage with buckets, a record goes by its key unless `bucket` is given.
        """
        if type(record) is not bytes:
            if not isinstance(record, str | bytes | bytearray):
                self._write_bulk(_bytes_of(record), self._checked(bucket))
                return
            if isinstance(record, str):
                record = record.encode(errors="surrogateescape")
            record = bytes(record)
        if bucket is not None:
            bucket = self._checked(bucket)
        elif (bucket := self._default_bucket) is None:
            bucket = bucket_of(key_of(record), self.buckets)
            if self.keys_are_for_lines and record.find(b"\n", 0, -1) >= 0:
                _require_one_key(record)
        self._pending[bucket].append(record)
        self._room -= len(record) + COST_OF_RECORD
        if self._room < 0:
            self.flush()

    def write_stream(self, chunks: Iterable[bytes]) -> None:
        """For the runner: shuffles a command's output, which ends with a newline."""
        for line in lines_of(chunks):
            self.write(line)

    def write_buckets(self, data: Any, sizes: Iterable[int]) -> None:
        """Writes a buffer that is in bucket order already. `sizes` has each bucket's bytes."""
        view, lengths = _bytes_of(data), [operator.index(size) for size in sizes]
        if len(lengths) != (self.buckets or 1):
            raise ValueError(f"{len(lengths)} sizes were given for {self.buckets} buckets")
        if sum(lengths) != len(view) or min(lengths) < 0:
            raise ValueError(f"the sizes do not add up to the data's {len(view)} bytes")
        for bucket, length in enumerate(lengths):
            self._write_bulk(view[:length], bucket)
            view = view[length:]

    def write_records(self, data: Any, lengths: Any, bucket: int | None = None) -> None:
        """Writes a buffer of many records, given an array of their lengths."""
        import numpy as np

        view, sizes, bucket = _bytes_of(data), np.asarray(lengths, np.int64), self._checked(bucket)
        if sizes.sum() != len(view) or (sizes < 0).any():
            raise ValueError(f"the lengths do not add up to the data's {len(view)} bytes")
        if len(sizes):
            self._pass_on(bucket)
            last_bytes = np.frombuffer(view, np.uint8)[sizes[sizes > 0].cumsum() - 1]
            is_text = bool(sizes.all() and (last_bytes == ord("\n")).all())
            self._sink.framed(bucket, bytes(view), array("q", sizes.tobytes()), is_text)

    def reserve(self, length: int) -> memoryview:
        """A buffer to fill and then write, which spares a copy. What has been written from it
        must not be changed: reserve again for the next."""
        return self._sink.reserve(operator.index(length))

    def result(self, value: Any) -> None:
        """Hands a few bytes back to the driver."""
        view = _bytes_of(value.encode() if isinstance(value, str) else value)
        if len(view) > MAX_VALUE:
            raise ValueError(
                f"a result of {format_size(len(view))} is over the limit of "
                f"{format_size(MAX_VALUE)}: write it as output"
            )
        self.value = bytes(view)

    def progress(self, fraction: float) -> None:
        self._report(fraction)

    def flush(self) -> None:
        """Passes on the records that are held back."""
        while self._pending:
            self._sink.records(*self._pending.popitem())
        self._room = PENDING_BYTES

    def finish(self) -> None:
        """For the runner: nothing more will be written."""
        self.flush()

    def _write_bulk(self, data: memoryview, bucket: int) -> None:
        if data:
            self._pass_on(bucket)
            self._sink.bulk(bucket, data)

    def _pass_on(self, bucket: int) -> None:
        if bucket in self._pending:
            self._sink.records(bucket, self._pending.pop(bucket))

    def _checked(self, bucket: int | None) -> int:
        if bucket is None:
            if self._default_bucket is None:
                raise ValueError("a buffer has no key: give its bucket, or write it as bytes")
            return self._default_bucket
        if not self.buckets:
            raise ValueError(f"there is no bucket {bucket}: set `buckets` in the spec")
        if not 0 <= bucket < self.buckets:
            raise ValueError(f"there is no bucket {bucket}: they are 0 to {self.buckets - 1}")
        return operator.index(bucket)


def _require_one_key(record: bytes) -> None:
    """Lines that went by the first one's key would be missing from their own keys' buckets."""
    is_text = record.endswith(b"\n") and is_open_line(record.rstrip(b"\n"))
    if is_text and len(set(map(key_of, record.splitlines()))) > 1:
        raise ValueError(
            "this record is several lines with different keys: write each line by itself, or "
            "give `bucket` to keep them together"
        )


def _bytes_of(data: Any) -> memoryview:
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"write bytes, text or an array, not {type(data).__name__}") from None
    if view.format == "O":
        raise TypeError("an array of Python objects cannot be written")
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
