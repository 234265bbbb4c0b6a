"""The paper's null UDF: it ignores its records, and takes a given time over each, within 10%."""

import time
from typing import Annotated

import numpy as np
from msgspec import Meta

from sphered.api import Job, Output, Segment

RECORDS_IN_STEP = 50


def main(job: Job, seconds: Annotated[float, Meta(ge=0)] = 0.001, sleep: bool = False) -> None:
    job.publish(job.run(spend_time, job.input, params={"seconds": seconds, "sleep": sleep}))


def spend_time(segment: Segment, out: Output, seconds: float = 0.001, sleep: bool = False) -> None:
    """Takes about `seconds` for each record, and writes the count of records.

    With `sleep` it leaves the core free, so that one machine can stand in for many.
    """
    count = sum(1 for _ in segment)
    waits = np.random.default_rng(segment.number).uniform(0.9 * seconds, 1.1 * seconds, count)
    due = time.monotonic()
    for done in range(0, count, RECORDS_IN_STEP):
        out.progress(done / count)
        due += waits[done : done + RECORDS_IN_STEP].sum()
        while (left := due - time.monotonic()) > 0:
            if sleep:
                time.sleep(left)
    out.write(f"{count}\n")
