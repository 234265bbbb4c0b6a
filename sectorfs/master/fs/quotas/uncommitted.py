"""Limits what an account keeps on the slaves by writing extents and never committing them.

A writer commits an extent within moments. So each round lists what lies under the accounts' grants
that have been open since the round before. If the extents that two rounds in a row find
uncommitted do not fit in the account's quota, their grants are closed, which deletes them.

A job commits a segment's output only when the segment ends. So each user's jobs write under grants
of their own, which are listed likewise, and those jobs fail if they pass the user's allowance. A
trusted host writes through Sector's own programs, which commit or give up by themselves.
"""

import contextlib
import functools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NoReturn

import trio

from sectorfs.base.sizes import format_size
from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.quotas.enforcer import QuotaEnforcer
from sectorfs.master.fs.quotas.meter import QuotaMeter
from sectorfs.master.fs.quotas.table import QuotaKey, QuotaKind, QuotaTable
from sectorfs.master.meta.store.database import StoreFailed
from sectorfs.master.replicas.catalog import PAGE
from sectorfs.master.replicas.placement import DURABLE_COPIES
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.authority import Authority
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.cluster import ListExtents
from sectorfs.protocol.namespace import ROOT_INO
from sectorfs.protocol.security import Account, Event
from sectorfs.wire.identity import Role

log = logging.getLogger(__name__)

ROUND_SECONDS = 10.0
LISTING_SECONDS = 5.0
PAUSE_SECONDS = 0.002  # between two listings
IN_FLIGHT = 128 << 20  # that a writer on a slow link may have, even with no room left
MOST_PENDING = 1 << 18  # extents of one user


class UncommittedLimit:
    """Closes the grants of an account that holds too much under them, or fails its jobs."""

    def __init__(
        self,
        table: QuotaTable,
        meter: QuotaMeter,
        enforcer: QuotaEnforcer,
        replicas: Replicas,
        sessions: Sessions,
        authority: Authority,
    ) -> None:
        self.fail_jobs: Callable[[int, str], None] = lambda uid, reason: None
        self._table = table
        self._enforcer = enforcer
        self._meter = meter
        self._replicas = replicas
        self._state = replicas.state
        self._sessions = sessions
        self._authority = authority
        self._job_grants: dict[bytes, int] = {}  # with their jobs' owners
        self._seen: set[bytes] = set()  # the open grants and uncommitted extents of this round
        self._earlier: set[bytes] = set()  # and of the one before

    def note_job_grant(self, grant: bytes, uid: int) -> None:
        if uid in self._table.users:
            self._job_grants[grant] = uid

    async def run(self) -> NoReturn:
        while True:
            await trio.sleep(ROUND_SECONDS)
            self._earlier, self._seen = self._seen, set()
            for account, sessions in self._open_grants().items():
                if size := await self._excess(
                    list(sessions), functools.partial(self._room, account)
                ):
                    self._close(account, sessions, size)
            for uid, grants in self._open_job_grants().items():
                key = QuotaKind.JOBS, uid
                if await self._excess(grants, functools.partial(self._room_of, key)):
                    self.fail_jobs(uid, str(self._enforcer.refusal(key, by_size=True)))

    async def _excess(self, grants: list[bytes], room: Callable[[], float]) -> int:
        """The bytes that stay uncommitted under the grants, if that is too much, and else 0."""
        if room() == math.inf:
            return 0
        found = await self._list([grant for grant in grants if grant in self._earlier])
        self._seen.update(grants, found)
        if len(found) > MOST_PENDING:
            return found.total() // DURABLE_COPIES
        size = sum(size for id, size in found.items() if id in self._earlier) // DURABLE_COPIES
        return size if size > room() + IN_FLIGHT else 0

    def _open_job_grants(self) -> dict[int, list[bytes]]:
        for closed in self._state.grants.not_open(list(self._job_grants)):
            del self._job_grants[closed]
        found = defaultdict[int, list[bytes]](list)
        for grant, uid in self._job_grants.items():
            found[uid].append(grant)
        return found

    def _open_grants(self) -> dict[Account, dict[bytes, bytes]]:
        """Each account's grants, with their sessions."""
        found = defaultdict[Account, dict[bytes, bytes]](dict)
        if self._table and self._authority.has_policy:
            accounts = {account.name: account for account in self._authority.policy.accounts}
            for session in self._sessions.by_id.values():
                if session.peer.role is Role.ACCOUNT and session.peer.name in accounts:
                    for grant in self._state.grants.of_session(session.id):
                        found[accounts[session.peer.name]][grant] = session.id
        return found

    def _room(self, account: Account) -> float:
        """The most that the account could commit, by its own quota and those of its folders."""
        own = self._room_of((QuotaKind.USER, account.uid))
        return min(own, sum(map(self._room_in, account.write)))

    def _room_in(self, path: str) -> float:
        tree, ino = self._state.tree, ROOT_INO
        for name in filter(None, path.encode().split(b"/")):
            if not ((child := tree.child(ino, name)) and child.is_folder):
                break
            ino = child.ino
        keys = self._table.keys_for(tree.usage.path(ino), -1)
        return min(map(self._room_of, keys), default=math.inf)

    def _room_of(self, key: QuotaKey) -> float:
        return max(0, self._meter.room(key).size) if self._table.get(key).size else math.inf

    async def _list(self, grants: list[bytes]) -> Counter[bytes]:
        """The uncommitted extents under the grants, with the bytes of all their copies."""
        found: Counter[bytes] = Counter()
        for slave in list(self._state.registry.live()) if grants else ():
            with contextlib.suppress(trio.TooSlowError):  # a frozen slave is asked only once
                for grant in grants:
                    await self._list_on(slave.id, grant, found)
        return found

    async def _list_on(self, slave: int, grant: bytes, found: Counter[bytes]) -> None:
        after, state = b"", self._state
        while len(found) <= MOST_PENDING:
            await trio.sleep(PAUSE_SECONDS)
            try:
                with trio.fail_after(LISTING_SECONDS):
                    listing = ListExtents(after, grant, PAGE, True)
                    page = await self._replicas.slave_connection(slave).call(listing)
            except StoreFailed:
                raise
            except SectorError:
                return
            committed = state.catalog.find_all(page.extents)
            for id, length in zip(page.extents, page.lengths, strict=False):
                if id not in committed and not state.grants.has_tombstone(id):
                    found[id] += length
            if not (page.more and page.extents):
                return
            after = page.extents[-1]

    def _close(self, account: Account, sessions: dict[bytes, bytes], size: int) -> None:
        with self._state.store.transaction():
            for grant, session in sessions.items():
                self._replicas.close_grant(session, grant)
        what = (
            f"{format_size(size)} that it wrote and did not commit pass its quota, and are deleted"
        )
        log.warning("the account %s: %s", quoted(account.name), what)
        self._authority.audit(Event.REFUSAL, f"account {account.name}", what)
