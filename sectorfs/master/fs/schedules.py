"""The values of `user.sector.snapshots`: how many snapshots to keep for each period.

An inode stores a schedule as one integer, with a field for each period in the order of PERIODS.
"""

import errno
import re
import time

from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.snapshots import MAX_SNAPSHOTS_OF_USER

# Each with the format of the time in its snapshots' names. A new period must come last.
PERIODS = {
    "minutely": "%Y-%m-%d-%H%M",
    "hourly": "%Y-%m-%d-%H00",
    "daily": "%Y-%m-%d",
    "weekly": "%G-W%V",
    "monthly": "%Y-%m",
    "yearly": "%Y",
}
MOST_KEPT = MAX_SNAPSHOTS_OF_USER
_FIELD_BITS = 10


def parse_schedule(value: bytes) -> int:
    text = re.sub(r"\s*=\s*", "=", value.decode("utf-8-sig", errors="replace").lower())
    items = [re.fullmatch(r"([a-z]+)=([0-9]{1,9})", i) for i in re.findall(r"[^\s,;\0]+", text)]
    counts = {item[1]: int(item[2]) for item in items if item and item[1] in PERIODS}
    if not items or len(counts) < len(items):
        raise SectorError(
            errno.EINVAL,
            f"{quoted(value[:80])} is not a schedule: write it like hourly=24,daily=14, with each "
            f"of {', '.join(PERIODS)} at most once",
        )
    if sum(counts.values()) > MOST_KEPT:
        raise SectorError(errno.EINVAL, f"a schedule keeps at most {MOST_KEPT} snapshots")
    return sum(counts.get(period, 0) << _FIELD_BITS * at for at, period in enumerate(PERIODS))


def counts_of(schedule: int) -> dict[str, int]:
    fields = ((schedule >> _FIELD_BITS * at) % (1 << _FIELD_BITS) for at in range(len(PERIODS)))
    return {period: count for period, count in zip(PERIODS, fields, strict=True) if count}


def format_schedule(schedule: int) -> str:
    return ",".join(f"{period}={count}" for period, count in counts_of(schedule).items())


def scheduled_name(period: str, nanoseconds: int) -> bytes:
    """The name is the same all through one period, in UTC."""
    return time.strftime(f"{period}-{PERIODS[period]}", time.gmtime(nanoseconds // 10**9)).encode()
