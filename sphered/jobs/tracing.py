"""Telling the job's record how an attempt went, and between which sites its bytes moved."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence

from sectorfs.errors import SectorError
from sectorfs.protocol.extents import NewExtent, SlaveInfo
from sphered.jobs.callbacks import nearest_first
from sphered.jobs.planning.segments import PlannedSegment
from sphered.jobs.recorder import Recorder, Trace, site_of
from sphered.jobs.streams import Span, slaves_of, slices_of
from sphered.model.protocol import Result
from sphered.model.record import Ending

MOST_BYTES = 1 << 44  # that an attempt is believed to have moved


@contextlib.contextmanager
def tracing(recorder: Recorder, trace: Trace, segment: PlannedSegment) -> Iterator[None]:
    trace.describe = functools.partial(segment.describe, trace.segment)
    recorder.begin(trace)
    try:
        yield
    except SectorError as error:
        trace.ending, trace.why = Ending.LOST, str(error)
        raise
    finally:
        recorder.end(trace)


def note_results(
    trace: Trace,
    finished: Sequence[tuple[PlannedSegment, Result]],
    extents: Sequence[NewExtent],
    destinations: dict[int, SlaveInfo],
) -> None:
    """`finished` has one segment, or those of a batch. Only the last of them can have failed."""
    if not finished:
        return
    last = finished[-1][1]
    trace.count = len(finished)
    trace.ending = Ending.FAILED if last.failure else Ending.DONE
    trace.why = last.failure.partition("\n")[0]
    sizes = [(each.bytes_read, each.bytes_local, each.bytes_written) for _, each in finished]
    trace.bytes_read, trace.bytes_local, trace.bytes_written = (
        min(max(sum(column), 0), MOST_BYTES) for column in zip(*sizes, strict=True)
    )
    for extent in extents:
        for receipt in extent.receipts:
            if (slave := destinations.get(receipt.slave)) and not trace.node.has_disk(slave):
                trace.written_to[site_of(slave.location)] += min(max(extent.length, 0), MOST_BYTES)
    if (fetched := trace.bytes_read - trace.bytes_local) > 0:
        part_ranges = [each for segment, _ in finished for each in segment.ranges]
        held = _nearest_copies(trace, [span for each in part_ranges for span in each.spans])
        for site, size in held.items():
            trace.read_from[site] = fetched * size // held.total()


def _nearest_copies(trace: Trace, inputs: list[Span]) -> Counter[str]:
    """The bytes that the node lacks, by the site that it was told to ask first."""
    by_holders: Counter[tuple[int, ...]] = Counter()
    for each in slices_of(inputs):
        by_holders[each.slaves] += each.length
    slaves, held = slaves_of(inputs), Counter[str]()
    for holders, size in by_holders.items():
        for nearest in nearest_first(holders, slaves, trace.node)[:1]:
            if not trace.node.has_disk(slaves[nearest]):
                held[site_of(slaves[nearest].location)] += size
    return held
