"""Checks that records are in order, and that they are the records of the `original`."""

import itertools
import json
from typing import NamedTuple

import numpy as np

from sectorfs.errors import quoted
from sphered.api import BadInput, Job, Output, Segment
from udfs.terasort import FORMAT, KEY, RECORD, field

WORDS = RECORD // 4
WEIGHTS = np.array([pow(0x9E3779B97F4A7C15, n + 1, 1 << 64) for n in range(WORDS)], np.uint64)
ROWS_AT_ONCE = 1 << 13


class Summary(NamedTuple):
    name: str
    offset: int
    records: int
    checksum: int
    first_key: bytes
    last_key: bytes
    disorder: int | None  # the offset of the first record whose key is below the one before


def main(job: Job, original: str | list[str] = "") -> None:
    paths = [original] if original and isinstance(original, str) else original
    streams = [job.input, job.open(*paths)] if paths else [job.input]
    runs = [job.start(summarise, stream, records=FORMAT, max_failures=0) for stream in streams]
    summaries, *originals = ([each for each in run.in_order() if each] for run in runs)
    require_order(summaries)
    report = totals(summaries)
    if originals and report != totals(originals[0]):
        raise BadInput(f"the input has {report}, but the original has {totals(originals[0])}")
    text = json.dumps({"sorted": True, **report})
    print(text)
    if job.has_output:
        job.publish(job.make(f"{text}\n".encode()), merge=True)


def require_order(summaries: list[Summary]) -> None:
    for before, summary in itertools.pairwise([None, *summaries]):
        assert summary
        is_behind = before and before.last_key > summary.first_key
        if (offset := summary.offset if is_behind else summary.disorder) is not None:
            raise BadInput(
                f"{quoted(summary.name)} is not sorted: "
                f"the key at byte {offset} is below the key before it"
            )


def totals(summaries: list[Summary]) -> dict[str, int | str]:
    total = sum(summary.checksum for summary in summaries) % (1 << 64)
    return {"records": sum(summary.records for summary in summaries), "checksum": f"{total:016x}"}


def summarise(segment: Segment, out: Output) -> Summary | None:
    data = segment.data
    if not data:
        return None
    high, low = field(data, ">u8").astype(np.uint64), field(data, ">u2", 8)
    falls = np.flatnonzero((high[1:] < high[:-1]) | (high[1:] == high[:-1]) & (low[1:] < low[:-1]))
    return Summary(
        name=segment.name,
        offset=segment.offset,
        records=len(high),
        checksum=checksum(data),
        first_key=bytes(data[:KEY]),
        last_key=bytes(data[-RECORD:][:KEY]),
        disorder=segment.offset + (int(falls[0]) + 1) * RECORD if len(falls) else None,
    )


def checksum(data: memoryview) -> int:
    """The sum of the records' hashes. Each is mixed, so bytes swapped between records show."""
    words = np.frombuffer(data, "<u4").reshape(-1, WORDS)
    total = 0
    for start in range(0, len(words), ROWS_AT_ONCE):
        hashes = words[start : start + ROWS_AT_ONCE] @ WEIGHTS + WEIGHTS[0]
        for weight in WEIGHTS[:2]:
            hashes = (hashes ^ hashes >> np.uint64(32)) * weight
        total += int(hashes.sum())
    return total % (1 << 64)
