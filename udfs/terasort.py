"""Sorts 100-byte records by their first 10 bytes: sample, shuffle into buckets, sort each bucket.

Records with equal keys keep the order of the input. Buckets are bounded by key and then by
position in the input, so they come out of about equal size whatever the keys are.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sectorfs.errors import quoted
from sphered.api import MAX_BUCKETS, BadInput, Job, Output, Segment, Stream

RECORD, KEY = 100, 10
FORMAT = f"fixed:{RECORD}"
LARGEST_BUCKET, SEGMENT_SIZE = 56 << 20, 64 << 20
PART_BITS = 40  # a position is a part's number, above a record's number in that part
RUNS_PER_BUCKET = 8  # with these, under one bucket in a million is 4 times its size, on any input
RECORDS_IN_RUN = 32

# As bytes, these compare as the records are to be ordered.
RANK = np.dtype([("key", f"V{KEY}"), ("position", ">u8")])
Ranks = NDArray[np.bytes_]


def main(job: Job, buckets: int = 0) -> None:
    source = job.input
    for name, size in source.parts:
        if size % RECORD:
            raise BadInput(f"{quoted(name)} has {size} bytes: not a whole number of records of 100")
    if not 0 <= buckets <= MAX_BUCKETS:
        raise BadInput(f"the parameter 'buckets' must be from 1 to {MAX_BUCKETS}, not {buckets}")
    buckets = buckets or count_buckets(source.size)
    shuffled = job.run(
        partition,
        source,
        params={"splitters": choose_splitters(source, buckets)},
        records=FORMAT,
        segment_size=job.segment_size or SEGMENT_SIZE,
        buckets=buckets,
    )
    job.publish(job.run(sort_bucket, shuffled, records=FORMAT, final=True))


def count_buckets(size: int) -> int:
    """The largest bucket sets a worker's memory, and lies further above the mean the more there
    are. So this is enough for it, and not only the mean, to stay within its size on random keys."""
    fewest = 1 + size // LARGEST_BUCKET
    excess = 2 * math.sqrt(math.log(fewest) / (RUNS_PER_BUCKET * RECORDS_IN_RUN))
    return min(MAX_BUCKETS, 1 + int(size * (1 + excess) / LARGEST_BUCKET))


def choose_splitters(source: Stream, buckets: int) -> Ranks:
    """The ranks at which buckets begin, from a short run of records in each stretch of input."""
    firsts = np.cumsum([0, *(part.size // RECORD for part in source.parts)])
    total = int(firsts[-1])
    runs = min(total, RUNS_PER_BUCKET * buckets) if buckets > 1 else 0
    if not runs:
        return np.empty(0, f"S{RANK.itemsize}")
    stretches = np.arange(runs + 1) * total // runs
    starts = np.random.default_rng(0).integers(stretches[:-1], stretches[1:])
    parts = np.searchsorted(firsts, starts, side="right") - 1
    offsets = (starts - firsts[parts]) * RECORD
    ends = offsets + RECORDS_IN_RUN * RECORD
    found = source.read_ranges(zip(parts.tolist(), offsets.tolist(), ends.tolist(), strict=True))
    sample = [
        ranks(field(run, f"V{KEY}"), start + np.arange(len(run) // RECORD))
        for run, start in zip(found, (parts << PART_BITS) + offsets // RECORD, strict=True)
    ]
    ordered = np.sort(np.concatenate(sample))
    return ordered[np.arange(1, buckets) * len(ordered) // buckets]


def partition(segment: Segment, out: Output, splitters: Ranks) -> None:
    data = segment.data
    # A key's first two bytes decide its bucket, unless a splitter begins with them too.
    marks = np.ascontiguousarray(splitters).view(">u2")[:: RANK.itemsize // 2]
    table = np.searchsorted(marks, np.arange(1 << 16)).astype(np.int16)
    table[marks] = -1
    buckets = table.take(field(data, ">u2"))
    close = np.flatnonzero(buckets < 0)
    positions = close + ((segment.part << PART_BITS) + segment.offset // RECORD)
    buckets[close] = np.searchsorted(splitters, ranks(field(data, f"V{KEY}")[close], positions))
    grouped = gather(data, np.argsort(buckets, kind="stable"), out)
    out.write_buckets(grouped, (np.bincount(buckets, minlength=out.buckets) * RECORD).tolist())


def sort_bucket(segment: Segment, out: Output) -> None:
    out.write(gather(segment.data, sorted_order(segment.data), out))


def sorted_order(data: memoryview) -> NDArray[np.int64]:
    """Sorts plain integers: a key's leading bits above its row's number. Ties are then mended."""
    prefixes = field(data, ">u8").astype(np.uint64)
    row_mask = np.uint64((1 << len(prefixes).bit_length()) - 1)
    packed = prefixes & ~row_mask | np.arange(len(prefixes), dtype=np.uint64)
    packed.sort()
    order = (packed & row_mask).view(np.int64)
    same_as_next = np.flatnonzero(packed[:-1] ^ packed[1:] <= row_mask)
    is_tied = np.zeros(len(order), bool)
    is_tied[same_as_next] = is_tied[same_as_next + 1] = True
    tied = order[is_tied]
    order[is_tied] = tied[np.lexsort((field(data, ">u2", 8)[tied], prefixes[tied]))]
    return order


def gather(data: memoryview, order: NDArray[np.int64], out: Output) -> memoryview:
    """The records in that order, in the output's own buffer."""
    reserved = out.reserve(len(data))
    records, target = np.frombuffer(data, f"V{RECORD}"), np.frombuffer(reserved, f"V{RECORD}")
    records.take(order, out=target, mode="clip")  # the default mode copies once more
    return reserved


def field(data: bytes | memoryview, dtype: str, offset: int = 0) -> NDArray[Any]:
    """A view of the same bytes of every record."""
    layout = np.dtype(
        {"names": ["it"], "formats": [dtype], "offsets": [offset], "itemsize": RECORD}
    )
    return np.frombuffer(data, layout)["it"]


def ranks(keys: NDArray[np.void], positions: NDArray[np.int64]) -> Ranks:
    joined = np.empty(len(keys), RANK)
    joined["key"], joined["position"] = keys, positions
    return joined.view(f"S{RANK.itemsize}")
