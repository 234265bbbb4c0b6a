"""What may stand between a program and its buckets."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from sphered.model.protocol import Task
from sphered.records.checks import checked
from sphered.records.dialects import Dialect
from sphered.records.formats import BadRecords, TextOptions
from sphered.records.keys import KeyOf, bucket_of_cells, key_in, key_of
from sphered.records.results import EIGHT_BIT, ResultTable
from sphered.records.splitting import by_lengths
from sphered.records.stored import after, lines_of, peek
from sphered.records.tables import MAX_HEADER, Table
from sphered.records.text import HEAD, is_whole_utf8, mark_length
from sphered.udf.output import COST_OF_RECORD, Output

RESULT = "the result"
_NO_BUCKET = "`key` says which bucket a row goes to: write rows, and give no bucket"
COMBINED_AT_ONCE = 64 << 20


def regrouped(data: memoryview, sizes: bytes, buckets: int) -> Iterator[bytes]:
    """Yields each bucket's pieces, joined into one.

    `data` holds a piece of each bucket in turn, over and over. `sizes` has each piece's length.
    """
    ends = list(itertools.accumulate(memoryview(sizes).cast("q")))
    starts = [0, *ends[:-1]]
    for place in range(buckets):
        ranges = zip(starts[place::buckets], ends[place::buckets], strict=True)
        yield b"".join([data[start:end] for start, end in ranges])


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


class TableOutput(Output):
    """The output of a shuffle of CSV. Its header goes to no bucket."""

    def __init__(self, task: Task, source: Table | None, *args: Any) -> None:
        super().__init__(*args)
        self.header = b""
        self.dialect: Dialect | None = None  # set if the records are known to be rows
        self.columns: tuple[int, ...] = ()
        self.key_of: KeyOf = key_of
        self.key_form = ""  # of the keys that are not ASCII: EIGHT_BIT if any is not "utf-8"
        self._task = task
        self._source = source
        self._options = task.inputs[0].options if task.inputs else TextOptions()


class UnkeyedOutput(TableOutput):
    """With no `key`, records go by the text before a tab, so rows that have none are refused.

    Most such shuffles write keyed lines and no header. So unless the spec says that there is one,
    only the input's own header is taken for it.
    """

    _has_begun = False

    def write_stream(self, chunks: Iterable[bytes]) -> None:
        head, chunks = peek(chunks, HEAD + len(self._source.header if self._source else b""))
        result = self._begin(head, is_whole=len(head) < HEAD)
        chunks = after(chunks, len(self.header))
        if self.header or result.is_like_source:
            self.dialect = result.dialect
            table, is_stated = result.rows_table(), bool(self._options.quoting)
            records = result.dialect.rows(checked(RESULT, table, chunks, is_stated=is_stated))
        else:
            records = lines_of(chunks)
        for record in records:
            self.write(record)

    def write(self, record: Any, bucket: int | None = None) -> None:
        if isinstance(record, str):
            record = record.encode(errors="surrogateescape")
        if not self._has_begun and self._task.output_header is not False:
            data = bytes(record)
            self._begin(data[:MAX_HEADER], is_whole=True)
            self._has_begun = bool(data)
            if self.header and not (record := data[len(self.header) :]):
                return
        if bucket is None and self.buckets > 1 and isinstance(record, bytes | bytearray):
            self._require_key(record)
        super().write(record, bucket)

    def _begin(self, head: bytes, is_whole: bool) -> ResultTable:
        self._has_begun = True
        result = ResultTable(head, is_whole, self._source, self._options)
        stated = self._task.output_header
        if head and (result.repeats_header if stated is None else stated):
            self.header, self.dialect = result.top, result.dialect
        return result

    def _require_key(self, record: bytes | bytearray) -> None:
        dialect = self.dialect if self.header else None
        if dialect and dialect.separator != "\t":
            lacks_key = dialect.separator.encode() in self.header and b"\t" not in self.header
        else:
            marks = (b",", b";", self._source.dialect.separator.encode() if self._source else b",")
            lacks_key = not dialect and b"\t" not in record and any(map(record.__contains__, marks))
        if lacks_key:
            raise BadRecords(
                f"the row {record[:80].decode(errors='replace')!r} has no key to be shuffled by, "
                "which is the text before a tab: set `key` to a column's name, or its number from 1"
            )


class KeyedOutput(TableOutput):
    """All that is written is one table, whose rows go to buckets by the spec's `key`."""

    def __init__(self, *args: Any, first_rows: Sequence[Sequence[str]] = ()) -> None:
        """`first_rows` are the input's, which show whether the program moves its columns."""
        super().__init__(*args)
        self._first_rows = first_rows
        self._table: Table | None = None
        self._held = bytearray()
        self._enough = HEAD

    def write_stream(self, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            self.write(chunk)

    def write(self, record: Any, bucket: int | None = None) -> None:
        if bucket is not None:
            raise ValueError(_NO_BUCKET)
        is_text = isinstance(record, str)
        self._held += record.encode(errors="surrogateescape") if is_text else memoryview(record)
        if len(self._held) > self._enough:
            self._pass_rows_on(is_last=False)

    def finish(self) -> None:
        self._pass_rows_on(is_last=True)
        super().finish()

    def write_records(self, data: Any, lengths: Any, bucket: int | None = None) -> None:
        self.write(data, bucket)

    def write_buckets(self, data: Any, sizes: Iterable[int]) -> None:
        raise ValueError(_NO_BUCKET)

    def _pass_rows_on(self, is_last: bool) -> None:
        text = bytes(self._held)
        if is_last and text and not text.endswith(b"\n"):
            text += b"\n"
        if not self._table and text.strip():
            text = self._begin(text[mark_length(text) :], is_last)
        end = 0
        if table := self._table:
            end = len(text) if is_last else table.dialect.end_of_rows(text)
            blocks = checked(RESULT, table, [text[:end]], is_stated=bool(self._options.quoting))
            for row in table.dialect.rows(blocks):
                if table.width == 1 or row.strip(b" \r\n"):
                    if not (key := self.key_of(row)).isascii() and self.key_form != EIGHT_BIT:
                        self.key_form = "utf-8" if is_whole_utf8(key) else EIGHT_BIT
                    super().write(row, bucket_of_cells(key, self.buckets))
        self._held = bytearray(text[end:])
        self._enough = max(HEAD, 2 * len(self._held))

    def _begin(self, text: bytes, is_whole: bool) -> bytes:
        """Takes the header off, unless the first row is not whole yet."""
        result = ResultTable(text, is_whole, self._source, self._options)
        if len(result.top) == len(text) and not is_whole:
            return text
        has_header = self._task.output_header
        if has_header is None:
            has_header = result.has_header(self._task.key)
        self.header, self.dialect = result.top if has_header else b"", result.dialect
        self.columns = tuple(result.named_table(has_header).columns(self._task.key))
        for name, column in zip(self._task.key, self.columns, strict=True):
            if not has_header and isinstance(name, str) and not name.isdecimal():
                result.require_unmoved(name, column, self._first_rows)
        self.key_of = key_in(result.dialect, self.columns)
        self._table = result.rows_table()
        return text[len(self.header) :]
