"""What is kept of a job's attempts. It is bounded, however many there were.

It lies in attributes of NAME.log, so it has that file's readers and lifetime, and needs no write
or name of its own. Times are milliseconds since the job was submitted.
"""

import enum
import errno
import math
import zlib
from collections.abc import Mapping
from typing import Annotated, Self

import msgspec

from sectorfs.errors import SectorError

XATTR_PREFIX = b"user.sphere.attempts."
XATTR_BYTES = 60 << 10  # Linux reads no value over 64 KiB
MAX_RECORD = 4 << 20
STEPS_PER_DOUBLING = 16  # of the histograms of durations

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class Cause(enum.IntEnum):
    FIRST = 0
    DUPLICATE = 1  # the segment lagged
    RETRY = 2
    RECOMPUTE = 3  # its output was lost


class Ending(enum.IntEnum):
    DONE = 0
    RUNNING = 1
    STOPPED = 2  # another attempt won, or the job ended
    LOST = 3  # through trouble with a host, a slave or sphered
    FAILED = 4  # by its program's fault


class Bar(msgspec.Struct, array_like=True):
    """An attempt, or several short ones that followed each other on one SPE."""

    host: Count
    lane: Count
    stage: Count
    start: Count
    length: Count
    segment: Count
    cause: Cause = Cause.FIRST
    ending: Ending = Ending.DONE
    away: Count = 0  # how many of its attempts read most of their input from other nodes
    count: Count = 1

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def is_plain(self) -> bool:
        return self.cause is Cause.FIRST and self.ending is Ending.DONE


class Notable(msgspec.Struct, array_like=True):
    bar: Bar
    what: str
    why: str = ""


class AttemptTotals(msgspec.Struct, kw_only=True):
    name: str
    attempts: Count = 0  # that have ended
    done: Count = 0
    duplicates: Count = 0
    retries: Count = 0  # and recomputations
    failed: Count = 0  # or lost
    busy: Count = 0
    bytes_read: Count = 0
    bytes_local: Count = 0
    bytes_written: Count = 0


class HostTotals(AttemptTotals):
    location: str = ""
    slots: Count = 0


class StageTotals(AttemptTotals):
    """A stage's totals, with the spread of its attempts' durations."""

    start: Count = 0
    end: Count = 0
    durations: dict[Count, Count] = {}  # a histogram, of the attempts that were done
    slowest: list[Notable] = []  # the slowest first

    def note_duration(self, length: float, attempts: int = 1) -> None:
        step = round(math.log2(max(length, 1)) * STEPS_PER_DOUBLING)
        self.durations[step] = self.durations.get(step, 0) + attempts

    @property
    def median(self) -> float:
        """To within 3%."""
        remaining = self.done / 2
        for step, count in sorted(self.durations.items()):
            if (remaining := remaining - count) <= 0:
                return float(2 ** (step / STEPS_PER_DOUBLING))
        return 0.0


class Flow(msgspec.Struct, array_like=True):
    source: str  # a site
    target: str
    read: Count = 0
    written: Count = 0


class Record(msgspec.Struct):
    """The attempts of one job: exact totals, and a bounded sample of single attempts."""

    hosts: list[HostTotals] = []
    stages: list[StageTotals] = []
    bars: list[Bar] = []
    undrawn: Count = 0  # attempts on SPEs beyond those that have a lane
    flows: list[Flow] = []  # between nodes
    incidents: list[Notable] = []
    more_incidents: Count = 0
    take_overs: list[Count] = []

    def to_xattrs(self) -> dict[bytes, bytes]:
        if not self.hosts and not self.take_overs:
            return {}
        packed = zlib.compress(msgspec.msgpack.encode(self), 1)
        starts = enumerate(range(0, len(packed), XATTR_BYTES))
        return {b"%s%02d" % (XATTR_PREFIX, n): packed[at : at + XATTR_BYTES] for n, at in starts}

    @classmethod
    def from_xattrs(cls, xattrs: Mapping[bytes, bytes]) -> Self:
        """The log's owner can set them, so they are checked like any input."""
        packed = b"".join(xattrs[name] for name in sorted(xattrs) if name.startswith(XATTR_PREFIX))
        if not packed:
            return cls()
        try:
            plain = zlib.decompressobj().decompress(packed, MAX_RECORD)
            record = msgspec.msgpack.decode(plain, type=cls)
            if record._is_sound():
                return record
        except (zlib.error, ValueError, msgspec.DecodeError):
            pass
        raise SectorError(errno.EINVAL, "the record of its attempts is damaged: run the job again")

    def _is_sound(self) -> bool:
        notables = [*self.incidents, *(each for stage in self.stages for each in stage.slowest)]
        return all(step < 1024 for stage in self.stages for step in stage.durations) and all(
            bar.host < len(self.hosts)
            and bar.stage < len(self.stages)
            and bar.away <= bar.count > 0
            and bar.end < 1 << 48
            for bar in [*self.bars, *(each.bar for each in notables)]
        )
