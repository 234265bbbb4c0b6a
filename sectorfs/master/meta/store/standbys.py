"""What PostgreSQL's standbys mean for the master. No I/O happens here: see replication.py.

Any standby may be promoted, even one that is down now. So:

- No extent is deleted until every standby has the commit that released it.
- A standby that was seen once is remembered, until it is promoted or an admin forgets it.
- A change is acknowledged only if every connected standby is synchronous, unless the config
  accepts the risk.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from sectorfs.errors import quoted

STANDBYS_SETTING = "postgres_standbys"
ACCEPT_KEY = "accept_asynchronous_standbys"


class Standby(NamedTuple):
    name: str
    lsn: int | None  # how far it has the write-ahead log; None if the master's role may not see


@dataclass(frozen=True)
class StandbyReport:
    """What PostgreSQL says about its standbys at one moment."""

    timeline: str  # changes with each promotion
    lsn: int
    synchronous_names: str  # the server's synchronous_standby_names
    connected: list[Standby] = field(default_factory=list)
    idle_slots: list[Standby] = field(default_factory=list)
    asked: list[Standby] = field(
        default_factory=list
    )  # those in the URL, as they report themselves
    has_newcomers: bool = False  # connections that are too new to tell what they are


class KnownStandbys(msgspec.Struct, frozen=True):
    """The standbys that the master has seen, as it keeps them in a setting."""

    timeline: str = ""
    names: list[str] = []  # several standbys may have one name
    promoted: int = 0  # how many of them are standbys no more; PostgreSQL does not tell which
    # So that a change of these makes a commit, which brings earlier ones to the new standbys.
    synchronous_names: str = ""


def remember(before: KnownStandbys, seen: StandbyReport) -> KnownStandbys:
    connected = Counter(standby.name for standby in seen.connected)
    promoted = before.promoted + (before.timeline != seen.timeline)
    names = Counter(before.names) | connected
    if (names - connected).total() <= promoted:
        names, promoted = connected, 0
    return KnownStandbys(seen.timeline, sorted(names.elements()), promoted, seen.synchronous_names)


def absent(remembered: KnownStandbys, seen: StandbyReport) -> list[str]:
    return list((Counter(remembered.names) - Counter(s.name for s in seen.connected)).elements())


def asynchronous(seen: StandbyReport) -> list[str]:
    listed = _parse(seen.synchronous_names)[1]
    return [s.name for s in seen.connected if not {"*", s.name.lower()} & listed]


def obstacle(remembered: KnownStandbys, seen: StandbyReport, lsn: int) -> str:
    """Why some standby may lack what was committed by `lsn`, or "" if all have it."""
    if seen.has_newcomers:
        return "a standby of PostgreSQL is connecting"
    for name in absent(remembered, seen):
        return (
            f"PostgreSQL's standby {quoted(name)} is not connected. Start it, or run "
            "`sector forget-standbys` if it will never be promoted"
        )
    for slot in seen.idle_slots:
        if (slot.lsn or 0) < lsn:
            return (
                f"no standby uses PostgreSQL's replication slot {quoted(slot.name)}. Start it, or "
                "drop the slot"
            )
    for standby in (*seen.connected, *seen.asked):
        if standby.lsn is not None and standby.lsn < lsn:
            return f"PostgreSQL's standby {quoted(standby.name)} is behind"
    count = len(seen.connected)
    commits_wait_for_all = not asynchronous(seen) and _parse(seen.synchronous_names)[0] >= count
    all_are_seen = len(seen.asked) >= count or None not in (s.lsn for s in seen.connected)
    if not (all_are_seen or commits_wait_for_all):
        return (
            "the master cannot see how far PostgreSQL's standbys have come. Name each in its "
            "`database` URL, or grant its role pg_read_all_stats"
        )
    return ""


def _parse(setting: str) -> tuple[int, set[str]]:
    """How many standbys a commit waits for, and among which, from synchronous_standby_names."""
    counted = re.fullmatch(r"\s*(?:any|first)?\s*(\d+)\s*\((.*)\)\s*", setting.lower(), re.DOTALL)
    found = re.findall(r'"((?:[^"]|"")*)"|([^\s,]+)', counted[2] if counted else setting.lower())
    names = {plain or in_quotes.replace('""', '"') for in_quotes, plain in found}
    return int(counted[1]) if counted else min(len(names), 1), names
