"""Slowing down the guessing of passwords. No I/O happens here.

Failures count against an account at one address, against the address, and against the account.
The last count never delays an address that the account has logged in from, and its delay is
short, so strangers cannot lock anyone out. Counts fade with time.
"""

import errno
import ipaddress
import math
from typing import NamedTuple

from cachetools import LRUCache

from sectorfs.auth.rules import parse_host
from sectorfs.base.backoff import Backoff
from sectorfs.errors import SectorError

FADE_SECONDS = 300.0  # for one failure to be forgotten
MAX_TRACKED = 50_000

Key = tuple[str | None, str | None]  # account and source; None stands for all


class Limit(NamedTuple):
    """How many failures cost no wait, and the longest wait after that."""

    free_failures: int
    longest_wait: float


PAIR = Limit(3, 300.0)
SOURCE = Limit(20, 60.0)
ACCOUNT = Limit(30, 2.0)
_MOST_DOUBLINGS = 10


class _Failures(NamedTuple):
    failures: float
    at: float


class Throttle:
    """Counts failed logins, and refuses an attempt that comes too soon after them."""

    def __init__(self) -> None:
        self._counts: LRUCache[Key, _Failures] = LRUCache(MAX_TRACKED)
        self._known: LRUCache[Key, None] = LRUCache(MAX_TRACKED)  # pairs that have logged in

    def begin(self, name: str, host: str, now: float) -> None:
        """Counts an attempt as failed from its start, so that guessing in parallel gains nothing.

        Raises EAGAIN, and counts nothing, if the attempt comes too soon.
        """
        limits = self._limits(name, host)
        wait = max(self._free_at(key, limit) for key, limit in limits.items()) - now
        if wait > 0:
            raise SectorError(
                errno.EAGAIN, f"too many wrong passwords: try {name} again in {math.ceil(wait)} s"
            )
        for key, limit in limits.items():
            failures, at = self._counts.get(key, (0.0, now))
            failures = max(0.0, failures - (now - at) / FADE_SECONDS) + 1
            most = limit.free_failures + _MOST_DOUBLINGS
            self._counts[key] = _Failures(min(failures, most), now)

    def succeeded(self, name: str, host: str) -> None:
        for key in self._limits(name, host):
            if count := self._counts.get(key):
                self._counts[key] = count._replace(failures=count.failures - 1)
        pair = (name, _source(host))
        self._counts.pop(pair, None)
        self._known[pair] = None

    def _limits(self, name: str, host: str) -> dict[Key, Limit]:
        source = _source(host)
        limits: dict[Key, Limit] = {(name, source): PAIR}
        if (name, source) not in self._known:
            limits |= {(None, source): SOURCE, (name, None): ACCOUNT}
        return limits

    def _free_at(self, key: Key, limit: Limit) -> float:
        failures, at = self._counts.get(key, (0.0, 0.0))
        excess = math.ceil(failures) - limit.free_failures
        waits = Backoff(1.0, limit.longest_wait, factor=2)
        return at + waits.after(excess) if excess >= 0 else -math.inf


def _source(host: str) -> str:
    """One IPv6 host commonly has a whole /64 to pick from."""
    address = parse_host(host)
    if address.version == 4:
        return str(address)
    return str(ipaddress.IPv6Network((int(address), 64), strict=False))
