"""Generates TeraSort's input: 100-byte records, each a random 10-byte key and its row's number."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from sectorfs.base.sizes import parse_size
from sphered.api import BadInput, Job, Output, Segment
from udfs.terasort import KEY, RECORD

RECORDS_IN_PART = 500_000  # fixed, so that every cluster generates the same files
HEX = np.frombuffer(b"0123456789ABCDEF", np.uint8)


def main(
    job: Job,
    records: Annotated[int, Meta(ge=1, le=500 * 10**9)] | None = None,
    size: str | int | None = None,
    seed: Annotated[int, Meta(ge=0)] = 0,
    ascii: bool = False,
) -> None:
    if (records is None) == (size is None):
        raise BadInput("give either `records = 1000000` or `size = '100M'` under [params]")
    try:
        records = records or max(1, parse_size(size or 0) // RECORD)
    except ValueError as error:
        raise BadInput(f"the parameter 'size' is wrong: {error}") from None
    params = {"records": records, "seed": seed, "ascii": ascii}
    job.publish(job.run(generate, tasks=-(-records // RECORDS_IN_PART), params=params, final=True))


def generate(segment: Segment, out: Output, records: int, seed: int, ascii: bool) -> None:
    first = segment.number * RECORDS_IN_PART
    count = min(RECORDS_IN_PART, records - first)
    random = np.random.default_rng([seed, segment.number])
    low, high = (ord("!"), ord("~")) if ascii else (0, 255)
    numbers = np.arange(first, first + count, dtype=">u8").view(np.uint8).reshape(count, 8)

    rows = np.frombuffer(out.reserve(count * RECORD), np.uint8).reshape(count, RECORD)
    rows[:] = random.integers(ord("A"), ord("Z"), (count, 1), np.uint8, endpoint=True)
    rows[:, :KEY] = random.integers(low, high, (count, KEY), np.uint8, endpoint=True)
    rows[:, KEY : KEY + 16 : 2] = HEX[numbers >> 4]
    rows[:, KEY + 1 : KEY + 16 : 2] = HEX[numbers & 15]
    rows[:, -1] = ord("\n")
    out.write(rows)
