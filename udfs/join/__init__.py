"""Joins two delimited tables on a key. Both are shuffled by key into buckets that lie together,
so each pair of buckets is joined where it is."""

import itertools
import zlib
from typing import Literal

import numpy as np

from sectorfs.errors import SectorError
from sphered.api import (
    MAX_BUCKETS,
    BadInput,
    Job,
    Output,
    Segment,
    Stream,
    objects_in,
    write_object,
)
from udfs.join.tables import Key, Table, as_csv, describe, read_rows, require_same_spelling

BUCKET_SIZE = SEGMENT_SIZE = 16 << 20
WHOLE_FILES = 1 << 50
ROWS_AT_ONCE = 1 << 15


def main(
    job: Job,
    key: Key,
    right: str = "",
    right_key: Key | None = None,
    how: Literal["inner", "left"] = "inner",
    header: bool = False,
    separator: str = "",
    buckets: int = 0,
) -> None:
    if right:
        streams = [job.input, job.open(right)]
    elif len(job.patterns) == 2:
        streams = [job.open(pattern) for pattern in job.patterns]
    else:
        raise BadInput("name two tables, as input = ['left.csv', 'right.csv']")
    keys = [key, key if right_key is None else right_key]
    tables = [describe(*each, header, separator) for each in zip(streams, keys, strict=True)]
    require_same_spelling(*tables)
    columns = [list(range(tables[0].width)), tables[1].other_columns]
    buckets = buckets or min(MAX_BUCKETS, 1 + sum(each.size for each in streams) // BUCKET_SIZE)

    lefts = shuffle(job, streams[0], tables[0], columns[0], buckets, like=None)
    rights = shuffle(job, streams[1], tables[1], columns[1], buckets, like=lefts)
    names = [table.title(n) for table, kept in zip(tables, columns, strict=True) for n in kept]
    params = {
        "header": as_csv([names])[0] if any(table.names for table in tables) else "",
        "padding": "," * len(columns[1]) if how == "left" else None,
        "separator": "," if columns[1] else "",
    }
    joined = job.run(match, lefts, rights, params=params, records="file", final=True)
    rows, unmatched = np.sum(joined.results, axis=0)
    print(f"{rows} rows were written; {unmatched} rows of the left table have no match")
    job.publish(joined, merge=True)


def shuffle(
    job: Job, stream: Stream, table: Table, columns: list[int], buckets: int, like: Stream | None
) -> Stream:
    def run(segment_size: int) -> Stream:
        return job.run(
            scatter,
            stream,
            params={"table": table, "columns": columns},
            records="lines",
            segment_size=segment_size,
            max_failures=0,
            buckets=buckets,
            like=like,
        )

    segment_size = job.segment_size or SEGMENT_SIZE
    try:
        return run(segment_size)
    except SectorError:
        if max(part.size for part in stream.parts) <= segment_size:
            raise
    print("a cut may have fallen inside a quoted field, so each file is read in one piece")
    return run(WHOLE_FILES)


def scatter(segment: Segment, out: Output, table: Table, columns: list[int]) -> None:
    for keys, cells in read_rows(segment, table):
        texts = np.array(as_csv(cells[:, columns].tolist()), object)
        owners = np.fromiter(map(zlib.crc32, map(str.encode, keys)), np.int64) % out.buckets
        order = np.argsort(owners, kind="stable")
        buckets, starts = np.unique(owners[order], return_index=True)
        for bucket, rows in zip(buckets, np.split(order, starts[1:]), strict=True):
            write_object(out, (keys[rows], texts[rows]), bucket)


def match(
    segment: Segment, out: Output, header: str, separator: str, padding: str | None
) -> tuple[int, int]:
    """Holds the right bucket in memory, and passes the left by it."""
    left, right = segment.inputs
    nothing = np.empty((2, 0), object)
    keys, texts = np.concatenate([nothing, *map(np.stack, objects_in(right))], axis=1)
    order = np.argsort(keys, kind="stable")
    keys, texts = keys[order], np.append(separator + texts[order], np.array([padding], object))
    if header and segment.number == 0:
        out.write(f"{header}\n")
    written = unmatched = 0
    for left_keys, left_texts in objects_in(left):
        starts = np.searchsorted(keys, left_keys, side="left")
        counts = np.searchsorted(keys, left_keys, side="right") - starts
        unmatched += int(np.sum(counts == 0))
        if padding is not None:
            starts[counts == 0], counts = len(keys), np.maximum(counts, 1)
        ends = np.cumsum(counts)
        for first in range(0, ends[-1], ROWS_AT_ONCE):  # a common key may give very many rows
            rows = np.arange(first, min(first + ROWS_AT_ONCE, ends[-1]))
            lefts = np.searchsorted(ends, rows, side="right")
            lines = left_texts[lefts] + texts[rows + (starts + counts - ends)[lefts]]
            out.write(memoryview("\n".join(itertools.chain(lines, [""])).encode()))
        written += int(ends[-1])
    return written, unmatched
