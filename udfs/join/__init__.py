"""Joins two delimited tables on a key. Both are shuffled by key into buckets that lie together,
so each pair of buckets is joined where it is."""

import itertools
import zlib
from typing import Literal

import numpy as np

from sectorfs.errors import quoted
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
from udfs.join.checks import Top, require_no_header, require_same_spelling, top_of
from udfs.join.tables import Key, Options, Side, as_csv, describe, distinct, read_rows

BUCKET_SIZE = SEGMENT_SIZE = 16 << 20
ROWS_AT_ONCE = 1 << 15


def main(
    job: Job,
    key: Key,
    right: str = "",
    right_key: Key | None = None,
    how: Literal["inner", "left"] = "inner",
    header: bool | None = None,
    separator: str = "",
    right_options: Options | None = None,
    buckets: int = 0,
) -> None:
    if right:
        streams = [job.input, job.open(right)]
    elif len(job.patterns) == 2:
        streams = [job.open(pattern) for pattern in job.patterns]
    else:
        raise BadInput("name two tables, as input = ['left.csv', 'right.csv']")
    given = [key, key if right_key is None else right_key]
    keys = [each if isinstance(each, list) else [each] for each in given]
    stated: Options = {"separator": separator} if separator else {}
    sides, unsure = [], []
    for stream, its_key, own in zip(streams, keys, [{}, right_options or {}], strict=True):
        by_name = any(isinstance(each, str) for each in its_key)
        by_default = not by_name and stream.options.header_rows is None and "header_rows" not in own
        headers = {"header_rows": int(bool(header))} if by_default else {}
        sides.append(describe(stream, its_key, stated | headers | own))
        unsure.append(by_default and header is None)
    if len(sides[0].key) != len(sides[1].key):
        raise BadInput("'key' and 'right_key' must name the same number of columns")
    columns = [list(range(sides[0].width)), sides[1].other_columns]
    buckets = buckets or min(MAX_BUCKETS, 1 + sum(each.size for each in streams) // BUCKET_SIZE)

    shuffled: list[Stream] = []
    for number, stream in enumerate(streams):
        params = {
            "side": sides[number],
            "columns": columns[number],
            "keeps_blank_keys": number == 0,
            "may_have_header": unsure[number],
        }
        shuffled.append(
            job.run(
                scatter,
                stream,
                params=params,
                records="csv",
                output_header=False,
                segment_size=job.segment_size or SEGMENT_SIZE,
                max_failures=0,
                buckets=buckets,
                like=shuffled[0] if shuffled else None,
                **sides[number].options,
            )
        )
    tops = [list(filter(None, each.results)) for each in shuffled]
    require_no_header(tops, keeps_unmatched=how == "left")
    require_same_spelling(sides, tops)
    names = distinct(*(side.titles(kept) for side, kept in zip(sides, columns, strict=True)))
    params = {
        "header": as_csv([names])[0] if any(side.names for side in sides) else "",
        "padding": "," * len(columns[1]) if how == "left" else None,
        "separator": "," if columns[1] else "",
    }
    joined = job.run(match, *shuffled, params=params, records="file", final=True)
    rows, unmatched = np.sum(joined.results, axis=0)
    for side in (each for each in sides if each.options):
        print(f"{quoted(side.name)} was read with {side.options}")
    print(f"{rows} rows were written; {unmatched} rows of the left table have no match")
    job.publish(joined, merge=True)


def scatter(
    segment: Segment,
    out: Output,
    side: Side,
    columns: list[int],
    keeps_blank_keys: bool,
    may_have_header: bool,
) -> Top | None:
    """Sends each row of one side to the bucket of its key.

    The right side drops its rows with blank keys, so a blank key matches nothing.
    """
    top = None
    for keys, cells in read_rows(segment, side):
        if segment.is_first and not top:
            top = top_of(segment.name, keys, cells, may_have_header)
        if not keeps_blank_keys:
            keys, cells = keys[keys != ""], cells[keys != ""]
        if not len(keys):
            continue
        texts = np.array(as_csv(cells[:, columns].tolist()), object)
        owners = np.fromiter(map(zlib.crc32, map(str.encode, keys)), np.int64) % out.buckets
        order = np.argsort(owners, kind="stable")
        buckets, starts = np.unique(owners[order], return_index=True)
        for bucket, rows in zip(buckets, np.split(order, starts[1:]), strict=True):
            write_object(out, (keys[rows], texts[rows]), bucket)
    return top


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
